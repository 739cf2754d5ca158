"""Errors that all lean one way. Rounding does not, so a bias shows well below one element's allowance."""

import math

import numpy as np

from optrace.metrics.default.tolerance import limits_of, sums_in_itself
from optrace.metrics.rounding import Array
from optrace.model.dtypes import DType

SIGNIFICANCE = 4  # standard deviations
MANY = 8  # so many elements, or lines, do not lean together by chance


def slope(values: Array, errors: Array) -> float:
    """The relative error that the elements have in common, by least squares."""
    energy = _dot(values, values)
    return energy and _dot(values, errors) / energy


def unexplained_bias(values: Array, errors: Array, steps: Array, truth: float, dtype: DType) -> float:
    """The slope of the errors if it is too steep to be rounding, else zero.

    `steps` is the spacing of the dtype at each value. The reference may be the biased one: `truth` is the
    slope that would correct it, and any slope that is no further from that will do.
    """
    count, lean, limits = np.count_nonzero(values), slope(values, errors), limits_of(dtype)
    if count < MANY or not lean:
        return 0.0
    scatter = SIGNIFICANCE * math.sqrt(max(_dot(errors, errors) / _dot(values, values) - lean * lean, 0.0))
    chance = scatter / math.sqrt(count)
    limit = limits.shared + chance
    if values.size >= MANY * max(values.shape):
        # A line may share the error of its own normaliser, but many lines do not share the same one. Long
        # sums do lean together, as they all lose small terms, but then by amounts that scatter widely.
        limit = min(limit, limits.uniform + (scatter if sums_in_itself(dtype) else chance))
    one_step = min(slope(np.abs(values), steps), limits.shared)  # every element may be that far off
    return lean if abs(lean - truth) - abs(truth) > max(limit, 1.001 * one_step) else 0.0


def _dot(first: Array, second: Array) -> float:
    return float((first.conj() * second).real.sum())
