"""Finding a bias (a relative error in one direction) in a 16-bit result of very few values, such as a loss.

One value cannot show whether its error is a fault. A correct kernel may use a formula in which rounded values cancel,
as in `logsumexp(x) - x[label]`, and then be several ulps off. But that error is a new one for each input, and a fault
stays. So the kernel and the reference implementation both run again, on several inputs near the case's own.

The *truth* is the reference's result in float64. A *nudge* (`InputNudge`) describes how one run's inputs are changed.
"""

import math
from collections.abc import Callable

import numpy as np

from optrace.metrics.default.bias import least_squares_factor
from optrace.metrics.default.extra_results import ExtraResults
from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.default.tolerance import rounding_limits
from optrace.metrics.tiles import ArrayPair
from optrace.model.dtypes import DType
from optrace.model.elements import Array

_SEED_COUNT = 6
_STEP_IN_EPS = 3  # The inputs change by this much, so that each intermediate value is rounded afresh.
_CHANCE_DEVIATIONS = 5  # The mean bias counts only if it is this many standard deviations beyond its limit.
_TIMES_SIMULATED = 3  # Rounding explains this many times the root mean square of the simulated results' biases.


def repeat_nudges(dtype: DType) -> tuple[InputNudge, ...]:
    """Return the changes of the inputs with which a result of this dtype is repeated."""
    step = _STEP_IN_EPS * dtype.eps
    return tuple(InputNudge(seed, signed, "rounded scale") for seed in range(_SEED_COUNT) for signed in (step, -step))


def find_repeated_bias(
    pair: ArrayPair,
    extra_results: ExtraResults,
    run_kernel: Callable[[InputNudge], Array | None],
    run_reference: Callable[[InputNudge], Array | None],
) -> float:
    """Return the kernel's mean bias on the changed inputs if rounding cannot explain it, or else zero.

    `pair` has the actual and the expected array, and `extra_results` has the truth for the case's own inputs. Each of
    the two functions returns the result for a nudge, or None if there is none.
    """
    own_bias = _bias_of(pair.actual, extra_results.float64_result)
    limit = _largest_bias_of_correct_kernel(pair, extra_results)
    if not abs(own_bias) > limit:
        return 0.0
    biases = []
    for nudge in repeat_nudges(pair.dtype):
        actual = run_kernel(nudge)
        truth = None if actual is None else run_reference(nudge)
        if not (pair.has_same_shape_and_kind(actual) and pair.has_same_shape_and_kind(truth)):
            return 0.0
        biases.append(_bias_of(actual, truth))
    mean_bias = float(np.mean(biases))
    uncertainty = np.std(biases) / math.sqrt(len(biases) - 1)
    is_repeated = mean_bias * own_bias > 0 and abs(mean_bias) > limit + _CHANCE_DEVIATIONS * uncertainty
    return mean_bias if is_repeated else 0.0


def _largest_bias_of_correct_kernel(pair: ArrayPair, extra_results: ExtraResults) -> float:
    """Return the largest bias that a correct kernel could have on all nearby inputs.

    Rounded constants cause such a bias. So does a small value that is lost when it is added to a large one. A
    simulation of the op's rounding shows how large that loss can be. A plain sum of products has no such loss.
    """
    truth = extra_results.float64_result
    limit = max(rounding_limits(pair.dtype).bias, abs(_bias_of(pair.expected, truth)))
    if extra_results.simulation is None:
        return limit if extra_results.only_sums_products else math.inf
    simulated_biases = [_bias_of(result, truth) for result in extra_results.simulation.results]
    return max(limit, _TIMES_SIMULATED * math.sqrt(np.square(simulated_biases).mean()))


def _bias_of(result: Array, truth: Array) -> float:
    true_values = np.atleast_1d(truth)
    return least_squares_factor(true_values, np.atleast_1d(result).astype(np.float64) - true_values)
