"""How far rounding may move a float: the limits of the default criterion."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from optrace.metrics.default.scale import QUANTILE, magnitudes, typical
from optrace.metrics.rounding import Array
from optrace.model.dtypes import DTYPES, DType

LOGIT_RANGE = 16.0  # the widest spread of logits, in nats, that earns probabilities more room
TAIL = 16  # the largest error of a chain of roundings, in upper quartiles of its errors
MILD = 1 / 5  # the root mean square of noise that may be honest, in allowances: five deviations fit in one


class Limits(NamedTuple):
    """Relative errors that honest arithmetic stays within."""

    own: float  # for an element, as a share of its own size
    nearby: float  # for an element, as a share of the typical size around it
    shared: float  # for a factor common to all elements, such as a rounded constant or normaliser
    uniform: float  # for a factor that many separate lines agree on
    floor: float  # not relative: the spacing of subnormal numbers does not shrink with them


@cache
def limits_of(dtype: DType) -> Limits:
    if sums_in_itself(dtype):
        # Adding n terms in turn errs by about 0.15 eps sqrt(n) of a typical result, so 256 eps is over six
        # deviations at n = 65,536. A pass through float16 errs by 4,096 eps. Double has digits to spare.
        nearby = (256 if dtype.eps == DTYPES["float32"].eps else 16384) * dtype.eps
        return Limits(2 * nearby, nearby, nearby / 2, nearby / 8, nearby * dtype.smallest_normal)
    # Sums run in float32, but intermediates may be stored in 16 bits, each erring by up to eps / 2. Seven
    # of those stay under the 4 eps of a pass from float16 through bfloat16. Nothing is computed in 8 bits
    # or fewer: such a result is a 16-bit one, rounded once more.
    stored = min(dtype.eps, DTYPES["bfloat16"].eps)
    own = 3.5 * stored + (dtype.eps if dtype.size < 2 else 0)
    # All elements may share two such roundings, of a constant or a normaliser.
    return Limits(own, 4 * stored, stored, 0.8 * stored, own * dtype.smallest_normal)


def sums_in_itself(dtype: DType) -> bool:
    """Whether kernels accumulate in this type, so that the order of a sum shows in the result."""
    return dtype.eps <= DTYPES["float32"].eps


def allowance(expected: Array, dtype: DType) -> tuple[Array, Array]:
    """The error allowed at each element of a finite tile, and which elements are neither zero nor masks."""
    limits, sizes = limits_of(dtype), magnitudes(expected, dtype)
    scale = typical(sizes)
    own = limits.own + dtype.eps * _logit_range(expected, scale, dtype)
    return np.maximum(np.abs(own * expected), limits.nearby * scale + _floor(sizes, dtype)), sizes > 0


def tail_room(ratios: Array) -> float:
    """A factor on the allowance where mild noise is everywhere, as when many intermediates were rounded.

    Such noise has a long tail. An error that stands alone gets no room, and nor does noise that is loud.
    """
    if ratios.size < 256 or not np.square(ratios).sum() < MILD**2 * ratios.size:
        return 1.0
    rank = int(QUANTILE * ratios.size)
    return max(1.0, TAIL * float(np.partition(ratios, rank)[rank]))


def _logit_range(expected: Array, scale: Array, dtype: DType) -> float:
    """Probabilities are exponentials: rounding a logit t changes one by t roundings, not by one."""
    if dtype.size < 2 or expected.dtype.kind == "c" or expected.min() < 0 or not 0 < expected.max() <= 1:
        return 0.0
    return min(max(math.log(expected.max()) - float(np.log(scale).mean()), 0.0), LOGIT_RANGE)


def _floor(sizes: Array, dtype: DType) -> float:
    """Hardware may flush subnormals to zero, but not float16's, and not if they are the whole answer."""
    floor = limits_of(dtype).floor
    if dtype.smallest_normal > DTYPES["float32"].smallest_normal:
        return floor
    return max(floor, min(dtype.smallest_normal, dtype.eps * float(sizes.max())))
