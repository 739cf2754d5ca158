"""Finding a norm that divides its variance by n - 1 and not by n, in a 16-bit result.

In a row of 768 values, that fault changes a bfloat16 result by a twelfth of an eps. A rounded constant may change it
more, so no limit on the size of the errors can catch the fault. But its effect can be computed exactly, by running the
reference implementation with the fault. A kernel fails if its rows differ from the true result by just that effect.
"""

import math
from collections.abc import Callable

import numpy as np

from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.default.tolerance import rounding_limits
from optrace.metrics.tiles import ArrayPair
from optrace.model.dtypes import DType
from optrace.model.elements import Array

_FEWEST_ROWS = 8  # A correct kernel may round the variance of each row, and a few rows may all err alike by chance.
# These limit the share of the fault's effect that the kernel's rows have on average.
_MIN_UNCERTAINTY = 0.01  # as a standard deviation
_MAX_UNCERTAINTY = 0.1
_CHANCE_DEVIATIONS = 4
_MAX_DISTANCE_FROM_WHOLE_EFFECT = 0.15  # Errors of another size have another cause.


def variance_nudge(dtype: DType) -> InputNudge:
    """Return the request to run the reference with the fault, for a result of this 16-bit dtype."""
    return InputNudge(seed=0, step=dtype.eps, kind="variances")


def has_variance_over_one_fewer(
    pair: ArrayPair, truth: Array, run_reference: Callable[[InputNudge], Array | None]
) -> bool:
    """Return whether the pair's actual values differ from the `truth` as the fault would make them.

    The truth is the reference's result in float64. `run_reference` returns that result for a nudge, or else None.
    """
    if pair.actual.size < _FEWEST_ROWS * pair.actual.shape[-1]:
        return False
    faulty = run_reference(variance_nudge(pair.dtype))
    if not pair.has_same_shape_and_kind(faulty):
        return False
    shares = []
    with np.errstate(all="ignore"):
        for slices in pair.tile_slices():
            shares.append(_shares_of_effect(pair.actual[slices], truth[slices], faulty[slices], pair.dtype))
    distinct_shares = np.unique(np.concatenate(shares))  # Equal rows, such as padding, are rounded alike.
    if distinct_shares.size < _FEWEST_ROWS:
        return False
    uncertainty = distinct_shares.std() / math.sqrt(distinct_shares.size - 1)
    max_distance = min(_CHANCE_DEVIATIONS * max(uncertainty, _MIN_UNCERTAINTY), _MAX_DISTANCE_FROM_WHOLE_EFFECT)
    return bool(uncertainty < _MAX_UNCERTAINTY and abs(distinct_shares.mean() - 1) < max_distance)


def _shares_of_effect(actual: Array, truth: Array, faulty: Array, dtype: DType) -> Array:
    """Return how much of the fault's effect each row has: 0 if it is right, and 1 if it has the fault.

    Rows that the fault changes at few elements are left out. That happens if the reference rounds to 16 bits even in a
    run in float64. Any small factor would then move the same few elements by the same step.
    """
    # A rounding error grows with the size of its value, so large values get less weight.
    truth = truth.astype(np.float64)
    sizes = np.abs(truth)
    weights = 1 / (sizes + np.median(sizes, axis=-1, keepdims=True) + rounding_limits(dtype).subnormal_atol)
    errors, effects = (actual.astype(np.float64) - truth) * weights, (faulty - truth) * weights
    shares = (errors * effects).sum(-1) / np.square(effects).sum(-1)
    is_mostly_changed = 2 * np.count_nonzero(effects, axis=-1) > np.count_nonzero(truth, axis=-1)
    known_shares: Array = shares[np.isfinite(shares) & is_mostly_changed]
    return known_shares
