"""Running an op again, in more and more ways, until it is clear whether rounding can explain a kernel's errors.

This is how the *default criterion* judges, which applies if the user gives no thresholds. The *expected* result is a
reference implementation's or, without a reference, the recorded result. Each step is taken only if it could change the
verdict:

1. The kernel's result is compared with the expected one.
2. The reference runs in float64. That shows how much error each of the two results has.
3. The reference runs on changed inputs. An output element then moves in proportion to the size of its summands.
4. The reference is *simulated*: it runs with a random rounding error in every intermediate value.
5. The reference is *probed*: it runs on inputs that were changed more, which shows values that cancel inside the op.

A result that passes may still be checked for two small faults: rounding towards zero in 16 bits, and too much error in
float32.

Without a reference, the kernel is probed in place of the last four steps. A *nudge* (`InputNudge`) describes how one
run of steps 3 to 5 is changed. `ExtraResults` holds the results of steps 2 to 4, and the recorded result.

A `Comparison` is true on a pass. A `pair` has the actual and the expected array. `pair.compute_precision` is the
result's dtype, or a less precise dtype in which the op may be computed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from optrace.metrics.arithmetic import PLAIN_ARITHMETIC, Arithmetic
from optrace.metrics.comparison import Comparison
from optrace.metrics.default.extra_results import ExtraResults
from optrace.metrics.default.last_rounding import FEWEST_ROUNDED_DOWN, is_exactly_truncated
from optrace.metrics.default.nudges import LARGE_NUDGES, SMALL_NUDGES, InputNudge, NudgedResults, is_sum_of_products
from optrace.metrics.default.probes import UNCHANGED_INPUTS, probe_nudges
from optrace.metrics.default.scale import spread_sample
from optrace.metrics.default.shared_faults import TRUNCATED
from optrace.metrics.default.simulation.float32 import FLOAT32_NUDGES, excessive_error_ratio
from optrace.metrics.default.simulation.runs import is_far_off, simulate, simulation_nudges
from optrace.metrics.default.tolerance import is_float32_or_wider
from optrace.metrics.explicit import can_reject_large_errors
from optrace.metrics.judge import judge, judge_pair
from optrace.metrics.probing import RunOnChangedInputs, judge_by_probing_kernel, judge_by_probing_reference
from optrace.metrics.rounding import dtype_of
from optrace.metrics.tiles import ArrayPair
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_NOTE_NOISIER = "it has clearly more rounding error than the trusted result"
_NOTE_NOISE_UNCHECKED = (
    "it differs by more than one rounding, and only a result in float64 could show which is nearer the truth"
)

# The metric `noise_ratio` is the kernel's error divided by the error of the expected or the recorded result.
_NOISE_RATIO_FOR_NOTE = 2  # Above this, a pass gets a note.
_NOISE_RATIO_FOR_NUDGES = 1.3  # Above this, a pass below float32 goes on to step 3.

_USUAL_DISTANCE = 0.2  # in eps: the mean distance between two results of 16 bits that were each rounded once or twice
_USUAL_FLOAT32_DISTANCE = 3  # in eps: the same for two good orders of a sum in float32
_MAX_NUDGED_ELEMENTS = 2**24  # Six results of this size in float64 take 800 MB.
_MAX_PROBED_ELEMENTS = 2**23  # Eight more take 500 MB.

# A failure may be mere rounding if no error is above this many eps of the call's largest value.
_EPS_OF_ROUNDING_IN_16_BITS = 8
_EPS_OF_ROUNDING_IN_WIDER_FLOATS = 2048

# Such a function returns the reference's result in float64, with this nudge or with none. It returns None if the
# reference cannot give that result.
RunInFloat64: TypeAlias = Callable[[InputNudge | None], Array | None]


class OutputContext(NamedTuple):
    """What can be learnt about one output, besides its expected values. The functions are called only if needed."""

    run_in_float64: RunInFloat64 = lambda nudge: None  # the reference's result in float64
    recorded_result: Callable[[], Array | None] = lambda: None  # It gives None if there is no reference.
    arithmetic: Arithmetic = PLAIN_ARITHMETIC  # any lower precision in which the op may be computed
    kernel_result: RunOnChangedInputs = lambda nudge: None  # the kernel's own result, from changed inputs
    largest_output: Callable[[], float] = lambda: 0.0  # the largest expected value among all outputs of the call


def judge_with_escalation(
    actual: Array, expected: Array, criteria: Criteria | None, context: OutputContext, dtype: str | None = None
) -> Comparison:
    """Compare two arrays by `criteria`, or else by the default criterion, which runs the op again if in doubt.

    `dtype` names the dtype to judge them as. By default it is the less precise of the two arrays' dtypes.
    """
    comparison = judge(actual, expected, criteria, dtype=dtype, arithmetic=context.arithmetic)
    # If the user's criteria would pass even values that are far off, the default criterion must pass too.
    if comparison and criteria and not can_reject_large_errors(criteria, comparison.metrics):
        by_default = judge_with_escalation(actual, expected, None, context, dtype)
        return comparison if by_default else by_default
    if criteria or not comparison.metrics.get("max_abs_error"):
        return comparison
    if comparison and (ulps_plus_one := _sampled_ulps_plus_one(actual, expected)) is not None:
        highest = ulps_plus_one.max()
        if highest == 2:  # This is the usual pass: the values are equal or neighbours, and some are larger.
            return comparison
        if highest < 2:
            has_many_smaller = np.count_nonzero(ulps_plus_one == 0) >= FEWEST_ROUNDED_DOWN
            return _check_for_truncation(actual, expected, comparison, context) if has_many_smaller else comparison
    pair = ArrayPair(actual, expected, dtype, context.arithmetic)
    if comparison and not _could_hide_a_fault(pair):
        return comparison
    with_extra_results = _judge_with_extra_results(pair, context)
    if with_extra_results is not None:
        return with_extra_results
    if comparison:
        needs_note = not is_float32_or_wider(pair.compute_precision)
        return replace(comparison, note=_NOTE_NOISE_UNCHECKED) if needs_note else comparison
    return _review_failure_without_float64(pair, comparison, context)


def _review_failure_without_float64(pair: ArrayPair, failure: Comparison, context: OutputContext) -> Comparison:
    """Return a pass if probing the kernel explains the errors. Otherwise mark whether rounding could explain them."""
    has_wrong_element = "error_ratio" in failure.metrics
    if not pair.dtype.is_float_or_complex or not has_wrong_element:
        return failure
    # The call's other outputs count too. An output that is zero in theory may be a sum of values as large as they are.
    largest_output = context.largest_output()
    is_wide = is_float32_or_wider(pair.compute_precision)
    eps_count = _EPS_OF_ROUNDING_IN_WIDER_FLOATS if is_wide else _EPS_OF_ROUNDING_IN_16_BITS
    could_be_rounding = failure.metrics["max_abs_error"] <= eps_count * pair.compute_precision.eps * largest_output
    if (could_be_rounding or _could_be_jumps(pair, failure)) and _can_be_probed(pair.dtype, pair.actual.size):
        probed = judge_by_probing_kernel(pair, context.kernel_result, largest_output)
        if probed:
            return replace(probed, metrics=probed.metrics or {"max_abs_error": failure.metrics["max_abs_error"]})
        could_be_rounding |= probed is not None and probed.could_be_rounding
    return replace(failure, could_be_rounding=could_be_rounding)


def _could_be_jumps(pair: ArrayPair, failure: Comparison) -> bool:
    """Return whether large errors could come from a few 16-bit values that crossed a threshold, as at a ReLU."""
    if is_float32_or_wider(pair.compute_precision) or failure.metrics["max_abs_error"] == math.inf:
        return False
    return 2 * failure.metrics["bad_elements"] < pair.actual.size and not is_far_off(pair.actual, pair.expected)


def _sampled_ulps_plus_one(actual: Array, expected: Array) -> Array | None:
    """Return, for a sample of the elements, how many ulps each is above its expected magnitude, plus one.

    An equal value gives 1. Its neighbour towards zero gives 0, and its other neighbour 2. All other values give more.
    Returns None if the two dtypes differ, or have over 32 bits.
    """
    if actual.dtype != expected.dtype or actual.itemsize > 4:
        return None
    bits = f"u{actual.itemsize}"
    ulps_plus_one: Array = spread_sample(actual).view(bits) - spread_sample(expected).view(bits) + 1
    return ulps_plus_one


def _check_for_truncation(actual: Array, expected: Array, passed: Comparison, context: OutputContext) -> Comparison:
    """Return a failure if the float64 result shows that a 16-bit result was rounded towards zero, or else `passed`."""
    dtype = dtype_of(actual.dtype)
    if dtype.kind != "float" or dtype.size != 2 or context.arithmetic.compute_dtype:
        return passed
    float64_result = context.run_in_float64(None)
    if float64_result is None or float64_result.shape != actual.shape:
        return passed
    if not is_exactly_truncated(spread_sample(actual).astype(np.float64), spread_sample(float64_result), dtype):
        return passed
    return _as_failure(passed, TRUNCATED, actual, expected)


def _as_failure(passed: Comparison, reason: str, actual: Array, expected: Array) -> Comparison:
    """Turn a pass into a failure whose cause is no single element. Every unequal element counts as bad."""
    return Comparison(False, passed.metrics | {"bad_elements": float(np.count_nonzero(actual != expected))}, reason)


def _could_hide_a_fault(pair: ArrayPair) -> bool:
    """Return whether a sample of the elements is further from the expected ones than two good results usually are."""
    if not pair.dtype.is_float_or_complex or pair.compute_precision.eps < DTYPES["float32"].eps:
        return False
    with np.errstate(all="ignore"):
        actual = spread_sample(pair.actual).astype(pair.double_precision_type)
        expected = spread_sample(pair.expected).astype(pair.double_precision_type)
        sizes = np.maximum(np.abs(expected), pair.dtype.smallest_normal)
        errors = np.abs(actual - expected) / pair.compute_precision.eps
        if not (errors > sizes).any():
            return False  # Each element is at most about one value of the dtype away from the expected one.
        # NumPy's `nanmedian` and `nanmean` would take longer than all the rest of judging a small result.
        ordered = np.sort(sizes[sizes == sizes])  # Only NaN differs from itself.
        median = (ordered[(ordered.size - 1) // 2] + ordered[ordered.size // 2]) / 2
        relative_errors = errors / np.maximum(sizes, median)
        usual_distance = _USUAL_FLOAT32_DISTANCE if is_float32_or_wider(pair.compute_precision) else _USUAL_DISTANCE
        return bool(relative_errors[relative_errors == relative_errors].mean() > usual_distance)


def _judge_with_extra_results(pair: ArrayPair, context: OutputContext) -> Comparison | None:
    """Return the comparison after steps 2 to 5, or None if there is no float64 result."""
    nudges = _nudges_for_summand_sizes(pair.dtype, pair.actual.size)
    if not pair.dtype.is_float_or_complex and not nudges:
        return None
    float64_result = context.run_in_float64(None)
    if float64_result is None and pair.has_far_wider_expected_dtype:
        float64_result = pair.expected.reshape(pair.shape)
    if not pair.has_same_shape_and_kind(float64_result):
        return None
    recorded = context.recorded_result()
    extra_results = ExtraResults(float64_result, recorded if pair.has_same_shape_and_kind(recorded) else None)
    comparison = judge_pair(pair, None, extra_results)
    if _could_nudges_change_verdict(comparison, pair) and (nudged := _nudged_results(pair, context, nudges)):
        extra_results = replace(extra_results, nudged=nudged)
        if _is_worth_simulating(pair, extra_results):
            simulation = simulate(pair.dtype, float64_result, context.run_in_float64)
            extra_results = replace(extra_results, simulation=simulation)
        comparison = judge_pair(pair, None, extra_results)
        if not comparison and _can_be_probed(pair.dtype, pair.actual.size):
            comparison = judge_by_probing_reference(pair, extra_results, context.run_in_float64) or comparison
    if comparison and (failure := _find_small_fault_in_float32(pair, comparison, extra_results, context)) is not None:
        return failure
    if comparison and _is_noisier(comparison, pair, extra_results):
        return replace(comparison, note=_NOTE_NOISIER)
    return comparison


def _find_small_fault_in_float32(
    pair: ArrayPair, passed: Comparison, extra_results: ExtraResults, context: OutputContext
) -> Comparison | None:
    """Return a failure if a float32 result that has passed has far more error than simulated correct kernels."""
    is_all_float32 = pair.compute_precision == pair.widest_input_dtype == DTYPES["float32"]
    if not (is_all_float32 and _can_be_probed(pair.dtype, pair.actual.size)):
        return None
    trusted = [pair.expected] if extra_results.recorded is None else [pair.expected, extra_results.recorded]
    with np.errstate(all="ignore"):
        times = excessive_error_ratio(pair.actual, trusted, extra_results.float64_result, context.run_in_float64)
    if times is None:
        return None
    reason = f"the error is {times:.2g} times that of plain loops in float32, which rounding cannot explain"
    return _as_failure(passed, reason, pair.actual, pair.expected)


def _is_worth_simulating(pair: ArrayPair, extra_results: ExtraResults) -> bool:
    """Return whether the op has intermediate values whose rounding to the result's dtype could explain its errors."""
    allows_lower_precision = pair.compute_precision != pair.dtype or pair.may_sum_in_16_bits
    if allows_lower_precision or not _can_be_probed(pair.dtype, pair.actual.size):
        return False
    return not is_sum_of_products(extra_results.nudged) and not is_far_off(pair.actual, extra_results.float64_result)


def _is_noisier(comparison: Comparison, pair: ArrayPair, extra_results: ExtraResults) -> bool:
    """Return whether the kernel has clearly more error than a trusted result of the same precision.

    That is the recorded result, if it is known and differs from the kernel's. With no recorded result, it is the
    expected one.
    """
    if comparison.metrics.get("noise_ratio", 0) <= _NOISE_RATIO_FOR_NOTE:
        return False
    if extra_results.recorded is None:
        return not pair.has_far_wider_expected_dtype
    return not np.array_equal(spread_sample(np.atleast_1d(extra_results.recorded)), spread_sample(pair.actual))


def _could_nudges_change_verdict(comparison: Comparison, pair: ArrayPair) -> bool:
    """Return whether nudged results could excuse a failure, or show a fault in a pass with much error."""
    if not comparison:
        return comparison.metrics["max_abs_error"] < math.inf
    if is_float32_or_wider(pair.compute_precision):
        return False
    return comparison.metrics.get("noise_ratio", 0) > _NOISE_RATIO_FOR_NUDGES


def _nudged_results(pair: ArrayPair, context: OutputContext, nudges: tuple[InputNudge, ...]) -> NudgedResults:
    """Return the float64 result of each nudge that has one, or no results if one of `SMALL_NUDGES` has none."""
    results = {}
    for nudge in nudges:
        result = context.run_in_float64(nudge)
        if pair.has_same_shape_and_kind(result):
            results[nudge] = result
        elif nudge in SMALL_NUDGES:
            return {}
    return results


def nudges_for(dtype: DType, element_count: int) -> tuple[InputNudge, ...]:
    """Return the nudges that `judge_with_escalation` may ask of a reference, for an output of this dtype and size."""
    probes = probe_nudges(dtype) + simulation_nudges(dtype) if _can_be_probed(dtype, element_count) else ()
    if probes and dtype == DTYPES["float32"]:
        probes += FLOAT32_NUDGES
    probes = tuple(nudge for nudge in probes if nudge != UNCHANGED_INPUTS)
    return _nudges_for_summand_sizes(dtype, element_count) + probes


def _can_be_probed(dtype: DType, element_count: int) -> bool:
    """Return whether an output is a float of at least 16 bits, and small enough to compute several more times."""
    return dtype.is_float_or_complex and dtype.size >= 2 and element_count <= _MAX_PROBED_ELEMENTS


def _nudges_for_summand_sizes(dtype: DType, element_count: int) -> tuple[InputNudge, ...]:
    """Return the nudges of step 3 for an output. Booleans, 64-bit integers and huge outputs get none."""
    is_index_or_flag = not dtype.is_float_or_complex and (dtype.kind == "bool" or dtype.size == 8)
    if is_index_or_flag or element_count > _MAX_NUDGED_ELEMENTS:
        return ()
    return SMALL_NUDGES + LARGE_NUDGES if dtype.is_float_or_complex else SMALL_NUDGES
