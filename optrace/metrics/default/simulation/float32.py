"""Finding a small fault in a float32 result, such as a wrong eps in a norm.

The usual limits of float32 leave room for sums of 65,536 terms. Most ops have far shorter sums. So a result that passes
with much more error than the expected one is also compared with simulated results. Those come from the reference, run
as the least accurate kernel that is still correct. The *truth* is the reference's result from float64 inputs.
"""

import math
from collections.abc import Callable

import numpy as np

from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.default.scale import QUANTILE, size_quantile, spread_sample, unmasked_sizes
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array

_FLOAT32 = DTYPES["float32"]
FLOAT32_NUDGES = tuple(InputNudge(seed, _FLOAT32.eps, "rounding") for seed in range(2))

# A kernel fails only if its error is above all three of these limits.
_LEAST_ERROR = 6 * _FLOAT32.eps  # A GPU's approximations of exp, log and rsqrt have a quarter of this each.
_TIMES_TRUSTED = 8
_TIMES_SIMULATED = 5  # A kernel may use another formula, in which some terms cancel.
_CHANCE = 2  # The error of n elements may exceed its limit by this share, divided by the root of n.


def times_simulated_error(
    actual: Array, trusted: list[Array], truth: Array, result_of: Callable[[InputNudge], Array | None]
) -> float | None:
    """Return the kernel's error as a multiple of the simulated one, if it is too large. Otherwise return None.

    `trusted` has the expected and any recorded result. `result_of` runs the reference with simulated errors.
    """
    true_values = np.nan_to_num(_sample_of(truth), posinf=0, neginf=0)
    sizes = unmasked_sizes(true_values, _FLOAT32)
    # Only the largest quarter of the values count, since small ones may be what cancellation has left.
    is_large = sizes >= max(size_quantile(sizes, QUANTILE), _FLOAT32.smallest_normal / _FLOAT32.eps)
    if not is_large.any():
        return None

    def mean_error(result: Array) -> float:
        return float((np.abs(_sample_of(result) - true_values)[is_large] / sizes[is_large]).mean())

    chance = 1 + _CHANCE / math.sqrt(np.unique(sizes[is_large]).size)
    error = mean_error(actual)
    if not error > chance * max(_LEAST_ERROR, _TIMES_TRUSTED * max(map(mean_error, trusted))):
        return None
    simulated_error = 0.0
    for nudge in FLOAT32_NUDGES:
        result = result_of(nudge)
        if result is None or result.shape != truth.shape or np.array_equal(result, truth, equal_nan=True):
            return None  # The reference's framework cannot simulate.
        simulated_error = float(np.maximum(simulated_error, mean_error(result)))  # This keeps a NaN.
    if not error > chance * _TIMES_SIMULATED * simulated_error:
        return None
    return error / max(simulated_error, _FLOAT32.eps / 4)


def _sample_of(values: Array) -> Array:
    return spread_sample(np.atleast_1d(values)).astype(np.float64)
