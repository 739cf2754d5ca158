"""Running an op again, in more and more ways, until it is clear whether rounding can explain a kernel's errors.

This is how the *default criterion* judges, which applies if the user gives no thresholds. The *expected* result is a
reference implementation's or, without a reference, the recorded result. Each step is taken only if it could change the
verdict:

1. The kernel's result is compared with the expected one.
2. The reference runs in float64. That shows how much error each of the two results has.
3. The reference runs on changed inputs. An output element then moves in proportion to the size of its summands.
4. The reference is *simulated*: it runs with a random rounding error in every intermediate value.
5. The reference is *probed*: it runs on inputs that were changed more, which shows values that cancel inside the op.

A result that passes may still be checked for the faults in `small_faults`, such as rounding towards zero.

Without a reference, the kernel is probed in place of the last four steps. A *nudge* (`InputNudge`) describes how one
run of steps 3 to 5 is changed. `ExtraResults` holds the results of steps 2 to 4, and the recorded result.

A `Comparison` is true on a pass. A `pair` has the actual and the expected array. `pair.compute_precision` is the
result's dtype, or a less precise dtype in which the op may be computed.
"""

import math
from dataclasses import replace

import numpy as np

from optrace.metrics.comparison import Comparison
from optrace.metrics.default.extra_results import ExtraResults
from optrace.metrics.default.nudges import LARGE_NUDGES, SMALL_NUDGES, InputNudge, NudgedResults
from optrace.metrics.default.probes import UNCHANGED_INPUTS, probe_nudges
from optrace.metrics.default.scale import spread_sample
from optrace.metrics.default.simulation.runs import is_far_off, simulate, simulation_nudges
from optrace.metrics.default.tolerance import is_float32_or_wider
from optrace.metrics.explicit import can_reject_large_errors
from optrace.metrics.judge import judge, judge_pair
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.reruns.probing import can_be_probed, judge_by_probing_kernel, judge_by_probing_reference
from optrace.metrics.reruns.small_changes import check_small_change
from optrace.metrics.reruns.small_faults import (
    check_against_float64_result,
    check_for_leak,
    check_for_shrunk_values,
    leans_towards_zero,
    nudges_for_small_faults,
    sampled_ulps,
)
from optrace.metrics.tiles import ArrayPair
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_NOTE_NOISIER = "it has clearly more rounding error than the trusted result"
_NOTE_NOISE_UNCHECKED = (
    "it differs by more than one rounding, and only a result in float64 could show which is nearer the truth"
)
_NOTE_DOUBTFUL = "some tiny values are far off, which is right only if they are what is left when large values cancel"

# The metric `noise_ratio` is the kernel's error divided by the error of the expected or the recorded result.
_NOISE_RATIO_FOR_NOTE = 2  # Above this, a pass gets a note.
_NOISE_RATIO_FOR_NUDGES = 1.3  # Above this, a pass below float32 goes on to step 3.

_USUAL_DISTANCE = 0.2  # in eps: the mean distance between two results of 16 bits that were each rounded once or twice
_USUAL_FLOAT32_DISTANCE = 3  # in eps: the same for two good orders of a sum in float32
_MAX_NUDGED_ELEMENTS = 2**24  # Seven results of this size in float64 take 900 MB.

# A failure may be mere rounding if no error is above this many eps of the call's largest value.
_EPS_OF_ROUNDING_IN_16_BITS = 8
_EPS_OF_ROUNDING_IN_WIDER_FLOATS = 2048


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
    ulps = sampled_ulps(actual, expected)
    is_clear_pass = comparison and not _is_doubtful(comparison)
    if not (is_clear_pass and ulps is not None and np.abs(ulps).max() <= 1):
        pair = ArrayPair(actual, expected, dtype, context.arithmetic)
        comparison = _review(pair, comparison, context)
        if comparison:
            comparison = check_for_leak(pair, comparison, context)
        if comparison:
            comparison = check_small_change(pair, comparison, context)
    may_have_16_bits = actual.itemsize == 2 or dtype is not None
    if comparison and may_have_16_bits and leans_towards_zero(actual, expected, ulps):
        return check_for_shrunk_values(ArrayPair(actual, expected, dtype, context.arithmetic), comparison, context)
    return comparison


def _review(pair: ArrayPair, comparison: Comparison, context: OutputContext) -> Comparison:
    """Return the verdict after steps 2 to 5, given the `comparison` of step 1. A clear pass needs none of them."""
    if comparison and not _is_doubtful(comparison) and not _could_hide_a_fault(pair):
        return comparison
    with_extra_results = _judge_with_extra_results(pair, context)
    if with_extra_results is not None:
        return with_extra_results
    if _is_doubtful(comparison):
        return _review_doubtful_pass_without_float64(pair, comparison, context)
    if comparison:
        needs_note = not is_float32_or_wider(pair.compute_precision)
        return replace(comparison, note=_NOTE_NOISE_UNCHECKED) if needs_note else comparison
    return _review_failure_without_float64(pair, comparison, context)


def _is_doubtful(comparison: Comparison) -> bool:
    """Return whether some tiny elements passed only on the guess that large values cancelled to give them."""
    return comparison.passed and "doubtful_elements" in comparison.metrics


def _review_doubtful_pass_without_float64(pair: ArrayPair, passed: Comparison, context: OutputContext) -> Comparison:
    """Probe the kernel to see whether values do cancel in its tiny elements. Without probes, add a note."""
    if can_be_probed(pair.dtype, pair.actual.size):
        probed = judge_by_probing_kernel(pair, context.kernel_result, context.largest_output())
        if probed is not None:
            return replace(probed, metrics=probed.metrics or passed.metrics, could_be_rounding=not probed)
    return replace(passed, note=_NOTE_DOUBTFUL)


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
    if (could_be_rounding or _could_be_jumps(pair, failure)) and can_be_probed(pair.dtype, pair.actual.size):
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
        if (not comparison or _is_doubtful(comparison)) and can_be_probed(pair.dtype, pair.actual.size):
            probed = judge_by_probing_reference(pair, extra_results, context.run_in_float64)
            # The probes decide. But if both judgements name wrong elements, the first one's reason is kept.
            has_wrong_elements = "error_ratio" in comparison.metrics
            if probed is not None and (probed.passed or not has_wrong_elements):
                comparison = probed
    if comparison:
        comparison = check_against_float64_result(pair, comparison, extra_results, context)
    if _is_doubtful(comparison):
        return replace(comparison, note=_NOTE_DOUBTFUL)
    if comparison and _is_noisier(comparison, pair, extra_results):
        return replace(comparison, note=_NOTE_NOISIER)
    return comparison


def _is_worth_simulating(pair: ArrayPair, extra_results: ExtraResults) -> bool:
    """Return whether the op has intermediate values whose rounding to the result's dtype could explain its errors."""
    allows_lower_precision = pair.compute_precision != pair.dtype or pair.may_sum_in_16_bits
    if allows_lower_precision or not can_be_probed(pair.dtype, pair.actual.size):
        return False
    return not extra_results.only_sums_products and not is_far_off(pair.actual, extra_results.float64_result)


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
    if _is_doubtful(comparison):
        return True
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
    probes = probe_nudges(dtype) + simulation_nudges(dtype) if can_be_probed(dtype, element_count) else ()
    probes = tuple(nudge for nudge in probes if nudge != UNCHANGED_INPUTS)
    return _nudges_for_summand_sizes(dtype, element_count) + probes + nudges_for_small_faults(dtype, element_count)


def _nudges_for_summand_sizes(dtype: DType, element_count: int) -> tuple[InputNudge, ...]:
    """Return the nudges of step 3 for an output. Booleans, 64-bit integers and huge outputs get none."""
    is_index_or_flag = not dtype.is_float_or_complex and (dtype.kind == "bool" or dtype.size == 8)
    if is_index_or_flag or element_count > _MAX_NUDGED_ELEMENTS:
        return ()
    return SMALL_NUDGES + LARGE_NUDGES if dtype.is_float_or_complex else SMALL_NUDGES
