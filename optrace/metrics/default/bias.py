"""Finding a bias: a relative error that many elements have in common, as when all are 1% too large.

Rounding moves some elements up and others down. So a bias can be found even if it is far smaller than the error that a
single element is allowed.
"""

import math

import numpy as np

from optrace.metrics.default.tolerance import is_float32_or_wider, rounding_limits
from optrace.model.dtypes import DType
from optrace.model.elements import Array

_CHANCE_DEVIATIONS = 4  # A bias counts only if it is this many standard deviations beyond its limit.
_MIN_SAMPLES = 8  # This many elements, or rows, do not all err in one direction by chance.


def least_squares_factor(basis: Array, target: Array) -> float:
    """Return the factor for which `factor * basis` is nearest to `target`."""
    sum_of_squares = _dot(basis, basis)
    if not sum_of_squares:
        return 0.0
    return _dot(basis, target) / sum_of_squares


def unexplained_bias(expected: Array, errors: Array, trusted_bias: float, dtype: DType) -> float:
    """Return the bias of the errors if it is too large to come from rounding, or else zero.

    The caller has multiplied both arrays by the same weights, so that large and small elements count alike. Elements
    that are zero in both arrays are ignored.

    `trusted_bias` is the bias of a result that is known to be correct, such as a reference's, against the same
    `expected` values. The bias may exceed it by as much as rounding explains.
    """
    count = int(np.count_nonzero(expected))
    bias = least_squares_factor(expected, errors)
    # In float32 and wider dtypes, a few long sums may have large errors that go in one direction by chance.
    if not bias or (count < _MIN_SAMPLES and is_float32_or_wider(dtype)):
        return 0.0
    limit = _bias_limit(expected, errors, bias, count, dtype)
    return bias if abs(bias) - abs(trusted_bias) > limit else 0.0


def _bias_limit(expected: Array, errors: Array, bias: float, count: int, dtype: DType) -> float:
    """Return the largest bias that rounding and chance can give to `count` elements with errors like these."""
    # Rounding explains a bias of `limits.bias` in any set of elements. If they lie in many separate rows or columns, it
    # explains only the smaller `limits.many_line_bias`.
    limits = rounding_limits(dtype)
    # This is the variance of the relative errors.
    variance = max(_dot(errors, errors) / _dot(expected, expected) - bias * bias, 0.0)
    element_scatter = _CHANCE_DEVIATIONS * math.sqrt(variance)
    mean_scatter = element_scatter / math.sqrt(count)
    if count < _MIN_SAMPLES:
        # `limits.bias` allows for two roundings. It is doubled, since so few elements may have four in common. A result
        # of 8 bits may also have been rounded to the neighbouring value.
        last_step = dtype.eps if dtype.size < 2 else 0.0
        return 2 * limits.bias + element_scatter + last_step
    limit = limits.bias + mean_scatter
    has_many_rows = expected.size >= _MIN_SAMPLES * max(expected.shape)
    if not has_many_rows:
        return limit
    # The elements of one row may share a rounding error, as from the divisor of a softmax, but many rows do not. Long
    # sums in float32 do all err in one direction, since they lose their small summands. But those errors differ widely
    # between elements, so the scatter of single elements covers them.
    scatter = element_scatter if is_float32_or_wider(dtype) else mean_scatter
    return min(limit, limits.many_line_bias + scatter)


def _dot(first: Array, second: Array) -> float:
    return float((first.conj() * second).real.sum())
