"""Getting results from simulated correct kernels, which round every intermediate value to 16 bits.

The *truth* is the reference implementation's result from float64 inputs. A *simulated* result is computed in the same
way, but with a random rounding error added to every intermediate value. A *nudge* (`InputNudge`) is a request to run
the reference in float64 with such errors, or with changed inputs.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optrace.metrics.arithmetic import Arithmetic
from optrace.metrics.default.nudges import InputNudge, NudgeKind
from optrace.metrics.default.scale import sizes_ignoring_masks, spread_sample
from optrace.metrics.tiles import ArrayPair
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_RUN_COUNT = 8
# A kernel may make more products of matrices than the reference does, as when it computes a recurrence in chunks.
_FACTOR_FOR_OTHER_PRODUCTS = 1.5
# This multiplies every input element by `1 + step`.
_LARGER_INPUTS = InputNudge(seed=0, step=2.0**-12, kind="common factor")
# This adds large errors to only the values that the op compares or rounds, to show whether the op has thresholds.
_NOISY_THRESHOLDS = InputNudge(seed=0, step=DTYPES["bfloat16"].eps, kind="thresholds")
# A result has jumped if it moves by over this share of its largest value. Float32 inside the reference moves it less.
_SMALLEST_JUMP = 1e-4
_MAX_RELATIVE_ERROR = 0.5  # A result that is further off as a whole says nothing about the true values.


class Simulation(NamedTuple):
    """The simulated results of one output."""

    results: tuple[Array, ...]
    slopes: Array  # how far the truth moves when all inputs grow by the same share, as a multiple of that share
    has_thresholds: bool  # whether a small error inside the op can make its result jump, as at a ReLU


def simulation_nudges(dtype: DType, arithmetic: Arithmetic) -> tuple[InputNudge, ...]:
    """Return the nudges from whose results a `Simulation` of an output of this dtype is made.

    There are none unless the op rounds its intermediate values to 16 bits, and keeps its sums in float32.
    """
    precision = arithmetic.precision_of(dtype)
    product_dtype = arithmetic.product_dtype
    kind: NudgeKind
    if not dtype.is_float_or_complex or arithmetic.may_sum_in_16_bits(dtype):
        return ()
    if arithmetic.autocast_dtype and product_dtype and precision.eps == product_dtype.eps:
        kind = "autocast"
    elif arithmetic.is_at_precision_of_products:
        kind = "products"
    elif dtype.size == 2 and precision == dtype:
        kind = "rounding"
    else:
        return ()
    return (*(InputNudge(seed, precision.eps, kind) for seed in range(_RUN_COUNT)), _LARGER_INPUTS, _NOISY_THRESHOLDS)


def simulate(pair: ArrayPair, truth: Array, run_reference: Callable[[InputNudge], Array | None]) -> Simulation | None:
    """Return the simulated results for the output in `pair`, given a function that runs the reference for one nudge.

    Return None if the reference's framework cannot simulate rounding, or if rounding changes the result completely.
    """
    results = []
    for nudge in simulation_nudges(pair.dtype, pair.arithmetic)[:_RUN_COUNT]:
        result = run_reference(nudge)
        if result is None or result.shape != truth.shape or np.array_equal(result, truth, equal_nan=True):
            return None
        if nudge.kind == "products":
            with np.errstate(all="ignore"):
                result = truth + _FACTOR_FOR_OTHER_PRODUCTS * (result - truth)
        results.append(result)
    if all(is_far_off(result, truth) for result in results):
        return None
    with_larger_inputs = run_reference(_LARGER_INPUTS)
    if with_larger_inputs is None or with_larger_inputs.shape != truth.shape:
        return None
    with np.errstate(all="ignore"):
        slopes = (with_larger_inputs - truth) / _LARGER_INPUTS.step
        return Simulation(tuple(results), slopes, _has_jumped(run_reference(_NOISY_THRESHOLDS), truth))


def _has_jumped(result: Array | None, truth: Array) -> bool:
    """Return whether a result differs from the truth by more than noise. Without a result, a jump is assumed."""
    if result is None or result.shape != truth.shape:
        return True
    largest = sizes_ignoring_masks(np.nan_to_num(np.atleast_1d(truth), posinf=0, neginf=0), DTYPES["float64"]).max()
    return not np.allclose(result, truth, 0, _SMALLEST_JUMP * largest, equal_nan=True)


def is_far_off(result: Array, truth: Array) -> bool:
    """Return whether a sample of the result is too far from the truth for any rounding to excuse it."""
    return relative_distance(result, truth) > _MAX_RELATIVE_ERROR


def relative_distance(result: Array, truth: Array) -> float:
    """Return the norm of a result's errors over the norm of the truth, in a sample. It is NaN if either has a NaN."""
    sampled_truth = spread_sample(np.atleast_1d(truth)).astype(np.complex128)
    with np.errstate(all="ignore"):
        errors = spread_sample(np.atleast_1d(result)).astype(np.complex128) - sampled_truth
        return float(np.linalg.norm(errors) / np.linalg.norm(sampled_truth))
