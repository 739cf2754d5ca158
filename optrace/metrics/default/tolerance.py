"""How far rounding may move a float: the limits of each dtype, and the allowances that follow from them.

An element's *allowance* is the largest error that it may have. It is a share of the element's own size, or a share of
the *typical size* of the values in its row and column, whichever is larger. A *bias* is a relative error that the
elements have in common.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from optrace.metrics.default.scale import typical_sizes
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_MAX_LOGIT_RANGE = 16.0  # the widest spread of logits, in nats, that adds to the allowance of probabilities
COARSE_SUM_FACTOR = 4  # a running sum in 16 bits of 500 terms has this many times the error of its last rounding


class RoundingLimits(NamedTuple):
    """The errors that correct arithmetic in one dtype stays within."""

    value_rtol: float  # an element's error, as a share of its own size
    typical_rtol: float  # an element's error, as a share of the typical size
    noise: float  # the standard deviation of an element's error, as a share of its size
    bias: float  # the bias of any elements, as from a rounded constant or normaliser
    many_line_bias: float  # the bias that many separate rows or columns agree on
    subnormal_atol: float  # an absolute error, since the spacing of subnormal numbers does not shrink with them


@cache
def limits_of(dtype: DType) -> RoundingLimits:
    """Return the limits for a result of this dtype."""
    return _accumulator_limits(dtype) if accumulates_in(dtype) else _storage_limits(dtype)


def accumulates_in(dtype: DType) -> bool:
    """Return whether kernels keep their sums in this dtype, so that the order of a sum shows in the result."""
    return dtype.eps <= DTYPES["float32"].eps


def _accumulator_limits(dtype: DType) -> RoundingLimits:
    """Return the limits of float32 or float64, where most error comes from the order of long sums."""
    # Adding n terms in turn errs by about 0.15 eps sqrt(n) of a typical result, so 256 eps is over six standard
    # deviations at n = 65,536. A pass through float16 errs by 4,096 eps. Double has digits to spare.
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


def _storage_limits(dtype: DType) -> RoundingLimits:
    """Return the limits of a dtype of 16 bits or fewer, where sums run in float32 and error comes from storing."""
    # Intermediate values may be stored in 16 bits, each erring by up to eps / 2. Seven of those stay under the 4 eps
    # of a pass from float16 through bfloat16.
    stored_eps = dtype.eps if dtype.size >= 2 else DTYPES["bfloat16"].eps
    value_rtol = 3.5 * stored_eps
    if dtype.size < 2:
        value_rtol += dtype.eps  # nothing is computed in 8 bits or fewer: such a result is a 16-bit one, rounded again
    return RoundingLimits(
        value_rtol=value_rtol,
        typical_rtol=4 * stored_eps,
        noise=0.21 * dtype.eps,
        bias=stored_eps,  # all elements may share two roundings, of a constant or a normaliser
        many_line_bias=stored_eps * (0.5 if dtype.size == 2 else 0.8),  # one rounded constant, in 16 bits
        subnormal_atol=value_rtol * dtype.smallest_normal,
    )


def element_allowances(expected: Array, sizes: Array, dtype: DType) -> Array:
    """Return the allowance of each finite expected value.

    `sizes` has their absolute values, with zero for the huge values of an attention mask.
    """
    limits = limits_of(dtype)
    typical = typical_sizes(sizes)
    # Probabilities are exponentials: rounding a logit t changes its probability by t roundings, and not by one.
    value_rtol = limits.value_rtol + dtype.eps * _logit_range(expected, typical, dtype)
    by_own_size = np.abs(value_rtol * expected)
    by_typical_size = limits.typical_rtol * typical + _absolute_allowance(sizes, dtype)
    allowances: Array = np.maximum(by_own_size, by_typical_size)
    return allowances


def most_allowance(sizes: Array, largest: float, dtype: DType) -> Array:
    """Return more than any rule allows to values of these sizes, if most are wrong and there is no float64 result.

    `largest` is the largest size among the values that are judged together.
    """
    limits = limits_of(dtype)
    by_own_size = (limits.value_rtol + dtype.eps * _MAX_LOGIT_RANGE) * sizes
    most: Array = np.maximum(by_own_size, 2 * limits.typical_rtol * largest + dtype.smallest_normal)
    return most


def _logit_range(expected: Array, typical: Array, dtype: DType) -> float:
    """Return how far the largest logit is above a typical one if the values could be probabilities, or else zero."""
    if dtype.size < 2 or expected.dtype.kind == "c" or expected.min() < 0 or not 0 < expected.max() <= 1:
        return 0.0
    logit_range = math.log(expected.max()) - float(np.log(typical).mean())
    return min(max(logit_range, 0.0), _MAX_LOGIT_RANGE)


def _absolute_allowance(sizes: Array, dtype: DType) -> float:
    """Return the error that is allowed however small the values are.

    Hardware may flush subnormal numbers to zero. That is not allowed for float16's, nor if they are the whole result.
    """
    subnormal_atol = limits_of(dtype).subnormal_atol
    if dtype.smallest_normal > DTYPES["float32"].smallest_normal:
        return subnormal_atol
    flush_error = min(dtype.smallest_normal, dtype.eps * float(sizes.max()))
    return max(subnormal_atol, flush_error)
