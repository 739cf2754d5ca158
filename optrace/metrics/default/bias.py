"""Finding a bias: a relative error that the elements of a tile have in common, as when all are 1% too large.

Rounding moves elements both ways, so a bias can be found even if it is far smaller than the error that one element is
allowed. A *tile* is a cache-sized box of elements, and a *line* is its elements along one axis, such as a row.
"""

import math

import numpy as np

from optrace.metrics.default.tolerance import accumulates_in, limits_of
from optrace.model.dtypes import DType
from optrace.model.elements import Array

_SIGNIFICANCE = 4  # a bias counts only if it is this many standard deviations beyond its limit
_MIN_SAMPLES = 8  # this many elements, or lines, do not err in one direction by chance


def fit_bias(expected: Array, errors: Array) -> float:
    """Return the factor for which `factor * expected` is nearest to `errors`, by least squares."""
    sum_of_squares = _dot(expected, expected)
    if not sum_of_squares:
        return 0.0
    return _dot(expected, errors) / sum_of_squares


def unexplained_bias(expected: Array, errors: Array, trusted_bias: float, dtype: DType) -> float:
    """Return the bias of the errors if it is too large to come from rounding, or else zero.

    Both arrays have been multiplied by the same weights. Elements that are zero in both `expected` and `errors` play no
    part in the fit.

    If `expected` is the true result, computed in float64, the trusted result (a reference's, or the recorded one) may
    have a bias too. A bias as large as that `trusted_bias` is no worse than the trusted result, so the limit is counted
    from there.
    """
    count = int(np.count_nonzero(expected))
    bias = fit_bias(expected, errors)
    # `accumulates_in` is true of float32 and float64, in which kernels keep their running sums.
    if not bias or (count < _MIN_SAMPLES and accumulates_in(dtype)):
        return 0.0
    limit = _bias_limit(expected, errors, bias, count, dtype)
    return bias if abs(bias) - abs(trusted_bias) > limit else 0.0


def _bias_limit(expected: Array, errors: Array, bias: float, count: int, dtype: DType) -> float:
    """Return the largest bias that rounding and chance can give to `count` elements with errors like these."""
    # Rounding explains a bias of `limits.bias` in any elements, but only `limits.many_line_bias` across many lines.
    limits = limits_of(dtype)
    variance = max(_dot(errors, errors) / _dot(expected, expected) - bias * bias, 0.0)  # of the relative errors
    element_scatter = _SIGNIFICANCE * math.sqrt(variance)
    mean_scatter = element_scatter / math.sqrt(count)
    if count < _MIN_SAMPLES:
        # A few elements may all share four roundings, and an 8-bit result may also be the neighbouring value.
        last_step = dtype.eps if dtype.size < 2 else 0.0
        return 2 * limits.bias + element_scatter + last_step
    limit = limits.bias + mean_scatter
    has_many_lines = expected.size >= _MIN_SAMPLES * max(expected.shape)
    if not has_many_lines:
        return limit
    # One line may share the rounding error of its normaliser, but many lines do not share the same error. Long sums do
    # all err in one direction, as they lose small terms, but then by amounts that differ widely between elements.
    scatter = element_scatter if accumulates_in(dtype) else mean_scatter
    return min(limit, limits.many_line_bias + scatter)


def _dot(first: Array, second: Array) -> float:
    return float((first.conj() * second).real.sum())
