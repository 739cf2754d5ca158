"""How far rounding may move a float: the limits of each dtype, and the allowed errors that follow from them.

An element's allowed error is a share of its own size (absolute value), or a share of its *typical size*, whichever is
larger. The typical size is the upper quartile of all the sizes, scaled by how large the element's row and column are.
A *bias* is a relative error that many elements have in common.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from optrace.metrics.default.scale import typical_sizes_by_row_and_column
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_MAX_LOGIT_RANGE = 16.0  # A wider range of logits adds no more to the allowed error of probabilities.
# A running sum of 500 values in 16 bits has this many times the error of its last rounding.
ERROR_FACTOR_OF_16_BIT_SUMS = 4


class RoundingLimits(NamedTuple):
    """The errors that correct arithmetic in one dtype stays within."""

    value_rtol: float  # an element's error, as a share of its own size
    typical_rtol: float  # an element's error, as a share of the typical size
    noise: float  # the standard deviation of an element's error, as a share of its size
    bias: float  # the bias of any set of elements, as from a rounded constant or divisor
    many_line_bias: float  # the bias that many separate rows or columns may all have
    subnormal_atol: float  # an absolute error, since the spacing of subnormal numbers does not shrink with them


@cache
def rounding_limits(dtype: DType) -> RoundingLimits:
    """Return the limits for a result of this dtype."""
    return _limits_of_wide_float(dtype) if is_float32_or_wider(dtype) else _limits_of_narrow_float(dtype)


def is_float32_or_wider(dtype: DType) -> bool:
    """Return whether the dtype is at least as precise as float32.

    Kernels keep their running sums in such a dtype, so the order of a sum shows in the result.
    """
    return dtype.eps <= DTYPES["float32"].eps


def _limits_of_wide_float(dtype: DType) -> RoundingLimits:
    """Return the limits of float32 or float64, where most error comes from the order of long sums."""
    # Adding n values in turn errs by about 0.15 eps sqrt(n) of a typical result, so 256 eps is over six standard
    # deviations at n = 65,536. A faulty cast to float16 and back errs by 4,096 eps, and so is still found. The limit of
    # float64 is looser, since it has digits to spare.
    eps_count = 256 if dtype.eps == DTYPES["float32"].eps else 16384
    sum_error = eps_count * dtype.eps
    return RoundingLimits(
        value_rtol=2 * sum_error,
        typical_rtol=sum_error,
        noise=sum_error / 8,
        bias=sum_error / 2,
        many_line_bias=sum_error / 8,
        subnormal_atol=sum_error * dtype.smallest_normal,
    )


def _limits_of_narrow_float(dtype: DType) -> RoundingLimits:
    """Return the limits of a dtype of 16 bits or fewer, where sums run in float32 and error comes from storing."""
    # Intermediate values may be stored in 16 bits, each erring by up to eps / 2. Seven such errors are allowed. That is
    # still under the 4 eps of a faulty cast from float16 to bfloat16 and back.
    stored_eps = dtype.eps if dtype.size >= 2 else DTYPES["bfloat16"].eps
    value_rtol = 3.5 * stored_eps
    if dtype.size < 2:
        # Nothing is computed in 8 bits or fewer. Such a result is a 16-bit one that was rounded again.
        value_rtol += dtype.eps
    return RoundingLimits(
        value_rtol=value_rtol,
        typical_rtol=4 * stored_eps,
        noise=0.21 * dtype.eps,
        bias=stored_eps,  # All elements may share two roundings, of a constant or a divisor.
        many_line_bias=stored_eps * (0.5 if dtype.size == 2 else 0.8),  # one rounded constant, in 16 bits
        subnormal_atol=value_rtol * dtype.smallest_normal,
    )


def allowed_errors_of(expected: Array, sizes: Array, dtype: DType) -> Array:
    """Return the allowed error of each finite expected value.

    `sizes` has their absolute values, with zero for the huge values of an attention mask.
    """
    limits = rounding_limits(dtype)
    typical = typical_sizes_by_row_and_column(sizes)
    # Probabilities are exponentials: a relative error e in a logit t gives its probability a relative error of t * e.
    value_rtol = limits.value_rtol + dtype.eps * _logit_range(expected, typical, dtype)
    by_own_size = np.abs(value_rtol * expected)
    by_typical_size = limits.typical_rtol * typical + _absolute_tolerance(sizes, dtype)
    allowed_errors: Array = np.maximum(by_own_size, by_typical_size)
    return allowed_errors


def upper_bound_of_allowed_errors(sizes: Array, largest: float, dtype: DType) -> Array:
    """Return, for values of these sizes, an error that is larger than any that they could be allowed.

    `largest` is the largest size among the values that are judged together. Other rules can allow more, but only if
    few values are wrong, or if the op's result in float64 is known. The bound does not cover those cases.
    """
    limits = rounding_limits(dtype)
    by_own_size = (limits.value_rtol + dtype.eps * _MAX_LOGIT_RANGE) * sizes
    bound: Array = np.maximum(by_own_size, 2 * limits.typical_rtol * largest + dtype.smallest_normal)
    return bound


def _logit_range(expected: Array, typical: Array, dtype: DType) -> float:
    """Return how far the largest logit is above a typical one if the values could be probabilities, or else zero."""
    if dtype.size < 2 or expected.dtype.kind == "c" or expected.min() < 0 or not 0 < expected.max() <= 1:
        return 0.0
    logit_range = math.log(expected.max()) - float(np.log(typical).mean())
    return min(max(logit_range, 0.0), _MAX_LOGIT_RANGE)


def _absolute_tolerance(sizes: Array, dtype: DType) -> float:
    """Return the error that is allowed however small the values are.

    Hardware may flush subnormal numbers to zero. That is not allowed in a dtype with a smaller range than float32's,
    or if the whole result is subnormal.
    """
    subnormal_atol = rounding_limits(dtype).subnormal_atol
    if dtype.smallest_normal > DTYPES["float32"].smallest_normal:
        return subnormal_atol
    flush_error = min(dtype.smallest_normal, dtype.eps * float(sizes.max()))
    return max(subnormal_atol, flush_error)
