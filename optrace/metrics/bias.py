"""Errors that all lean one way. Rounding does not, so a bias shows well below one element's allowance."""

import math

import numpy as np

from optrace.metrics.rounding import Array
from optrace.metrics.tolerance import Limits

SIGNIFICANCE = 4  # standard deviations
MANY = 8  # so many elements, or lines, do not lean together by chance


def slope(values: Array, errors: Array) -> float:
    """The relative error that the elements have in common, by least squares."""
    energy = _dot(values, values)
    return energy and _dot(values, errors) / energy


def unexplained_bias(values: Array, errors: Array, truth: float, limits: Limits) -> float:
    """The slope of the errors if it is too steep to be rounding, else zero.

    The reference may be the biased one: `truth` is the slope that would correct it, and any slope that is
    no further from that will do.
    """
    count, lean = np.count_nonzero(values), slope(values, errors)
    if count < MANY or not lean:
        return 0.0
    scatter = SIGNIFICANCE * math.sqrt(max(_dot(errors, errors) / _dot(values, values) - lean * lean, 0.0))
    limit = limits.shared + scatter / math.sqrt(count)
    if values.size >= MANY * max(values.shape):
        # Each line may share the error of its own long sum, but many lines do not share the same one.
        limit = min(limit, limits.uniform + scatter)
    return lean if abs(lean - truth) - abs(truth) > limit * (1 + 1e-9) else 0.0  # at the limit is within it


def _dot(first: Array, second: Array) -> float:
    return float((first.conj() * second).real.sum())
