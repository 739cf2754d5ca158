"""Finding a small fault in a float32 result, such as a wrong `eps` argument in a layer norm.

The usual error limits of float32 are wide enough for sums of 65,536 values, and most sums are far shorter. So a result
that passes with much more error than the expected result is also compared with *simulated* results. For those, the
reference implementation runs with the errors of the least accurate kernel that is still correct.
"""

import math
from collections.abc import Callable

import numpy as np

from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.default.scale import UPPER_QUARTILE, quantile_of_nonzero, sizes_ignoring_masks, spread_sample
from optrace.metrics.default.simulation.runs import Simulation
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array

_FLOAT32 = DTYPES["float32"]
# Each of these *nudges* is a request to run the reference with simulated float32 rounding.
FLOAT32_NUDGES = tuple(InputNudge(seed, _FLOAT32.eps, "rounding") for seed in range(2))

# A kernel fails only if its mean relative error is above all three of these limits.
_MIN_FAILING_ERROR = 6 * _FLOAT32.eps  # A GPU's approximations of exp, log and rsqrt each err by a quarter of this.
_TIMES_TRUSTED = 8  # times the error of a result that is known to be correct
_TIMES_SIMULATED = 5  # times the simulated error; a kernel may use another formula, in which some values cancel

_CHANCE_MARGIN = 2  # The error of n elements may exceed its limit by this share, divided by the square root of n.


def excessive_error_ratio(
    actual: Array, trusted: list[Array], truth: Array, run_reference: Callable[[InputNudge], Array | None]
) -> float | None:
    """Return the kernel's error divided by the simulated error if the kernel's is too large, or else None.

    `trusted` has results that are known to be correct: the expected one, and any recorded one. Errors are measured from
    `truth`, which is the reference's result from float64 inputs. `run_reference` returns the simulated result for one
    of the `FLOAT32_NUDGES`, or None if there is none.
    """
    true_values = np.nan_to_num(_sample_of(truth), posinf=0, neginf=0)
    sizes = sizes_ignoring_masks(true_values, _FLOAT32)
    # Only the largest quarter of the values count, since small ones may be what cancellation has left.
    is_large = sizes >= max(quantile_of_nonzero(sizes, UPPER_QUARTILE), _FLOAT32.smallest_normal / _FLOAT32.eps)
    if not is_large.any():
        return None

    def mean_error(result: Array) -> float:
        return float((np.abs(_sample_of(result) - true_values)[is_large] / sizes[is_large]).mean())

    chance_factor = 1 + _CHANCE_MARGIN / math.sqrt(np.unique(sizes[is_large]).size)
    error = mean_error(actual)
    if not error > chance_factor * max(_MIN_FAILING_ERROR, _TIMES_TRUSTED * max(map(mean_error, trusted))):
        return None
    simulation = simulate_float32(truth, run_reference)
    if simulation is None:
        return None
    simulated_error = float(np.max([mean_error(result) for result in simulation.results]))  # This keeps a NaN.
    if not error > chance_factor * _TIMES_SIMULATED * simulated_error:
        return None
    return error / max(simulated_error, _FLOAT32.eps / 4)


def simulate_float32(truth: Array, run_reference: Callable[[InputNudge], Array | None]) -> Simulation | None:
    """Return the results of simulated float32 kernels, or None if the reference cannot be simulated."""
    results = []
    for nudge in FLOAT32_NUDGES:
        result = run_reference(nudge)
        if result is None or not _was_simulated(result, truth):
            return None
        results.append(result)
    return Simulation(tuple(results), slopes=np.zeros(truth.shape), has_thresholds=False)


def _was_simulated(result: Array, truth: Array) -> bool:
    """Return whether the result has errors, and was rounded to float32.

    Only PyTorch's ops can be simulated, so a reference that uses another library fails this test.
    """
    if result.shape != truth.shape or np.array_equal(result, truth, equal_nan=True):
        return False
    sample = _sample_of(result)
    return np.array_equal(sample.astype(np.float32), sample, equal_nan=True)


def _sample_of(values: Array) -> Array:
    return spread_sample(np.atleast_1d(values)).astype(np.float64)
