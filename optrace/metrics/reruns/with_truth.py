"""Judging a result by the *truth*, which is the reference implementation's result from float64 inputs.

These are steps 2 to 5 of `escalation`. A *nudge* (`InputNudge`) describes how one further run of the reference is
changed. `ExtraResults` holds the truth, the results of those runs, and the recorded result.

A `Comparison` is true on a pass. A `pair` has the actual and the expected array. `pair.compute_precision` is the
result's dtype, or a less precise dtype in which the op may be computed.
"""

import math
from dataclasses import replace

import numpy as np

from optrace.metrics.comparison import NOTE_DOUBTFUL, Comparison
from optrace.metrics.default.extra_results import ExtraResults
from optrace.metrics.default.nudges import LARGE_NUDGES, SMALL_NUDGES, InputNudge, NudgedResults
from optrace.metrics.default.scale import spread_sample
from optrace.metrics.default.simulation.float32 import simulate_float32
from optrace.metrics.default.simulation.runs import is_far_off, relative_distance, simulate
from optrace.metrics.default.tolerance import is_float32_or_wider, rounding_limits
from optrace.metrics.judge import judge_pair
from optrace.metrics.reruns.mixed_precision import at_precision_of_reference
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.reruns.probing import can_be_probed, judge_by_probing_reference
from optrace.metrics.reruns.small_faults import check_against_float64_result
from optrace.metrics.tiles import ArrayPair
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_NOTE_NOISIER = "it has clearly more rounding error than the trusted result"
_NOTE_FAR_FROM_TRUTH = "it is far from the result in float64; rounding can explain that, but a fault could too"

# The metric `noise_ratio` is the kernel's error divided by the error of the expected or the recorded result.
_NOISE_RATIO_FOR_NOTE = 2  # Above this, a pass gets a note.
_NOISE_RATIO_FOR_NUDGES = 1.3  # Above this, a pass below float32 goes on to step 3.
_FACTOR_FOR_FAR_NOTE = 2  # times the relative error that one element may usually have
_MAX_SHARED_ERROR = 1e-3  # A larger relative error in float32 has another cause, such as random numbers.
_MAX_NUDGED_ELEMENTS = 2**24  # Seven results of this size in float64 take 900 MB.


def judge_with_truth(pair: ArrayPair, context: OutputContext) -> Comparison | None:
    """Return the comparison after steps 2 to 5, or None if there is no float64 result."""
    nudges = nudges_for_summand_sizes(pair.dtype, pair.actual.size)
    if not pair.dtype.is_float_or_complex and not nudges:
        return None
    float64_result = context.run_in_float64(None)
    if float64_result is None and pair.has_far_wider_expected_dtype:
        float64_result = pair.expected.reshape(pair.shape)
    if not pair.has_same_shape_and_kind(float64_result):
        return None
    recorded = context.recorded_result()
    extra_results = ExtraResults(float64_result, recorded if pair.has_same_shape_and_kind(recorded) else None)
    pair = at_precision_of_reference(pair, float64_result, extra_results.recorded, context.run_in_float64)
    comparison = judge_pair(pair, None, extra_results)
    if _could_nudges_change_verdict(comparison, pair) and (nudged := _nudged_results(pair, context, nudges)):
        extra_results = replace(extra_results, nudged=nudged)
        if _is_worth_simulating(pair, extra_results):
            simulation = simulate(pair, float64_result, context.run_in_float64)
            extra_results = replace(extra_results, simulation=simulation)
        comparison = judge_pair(pair, None, extra_results)
        if (not comparison or comparison.is_doubtful) and can_be_probed(pair.dtype, pair.actual.size):
            probed = judge_by_probing_reference(pair, extra_results, context.run_in_float64)
            # The probes decide. But if both judgements name wrong elements, the first one's reason is kept.
            has_wrong_elements = "error_ratio" in comparison.metrics
            if probed is not None and (probed.passed or not has_wrong_elements):
                comparison = probed
        if not comparison and _shares_error_of_recording(pair, extra_results):
            comparison = _judge_by_plain_float32_kernels(pair, extra_results, context) or comparison
    if comparison:
        comparison = check_against_float64_result(pair, comparison, extra_results, context)
    if comparison.is_doubtful:
        return replace(comparison, note=NOTE_DOUBTFUL)
    if comparison and _is_far_from_truth(pair, float64_result):
        return replace(comparison, note=_NOTE_FAR_FROM_TRUTH)
    if comparison and _is_noisier(comparison, pair, extra_results):
        return replace(comparison, note=_NOTE_NOISIER)
    return comparison


def _is_worth_simulating(pair: ArrayPair, extra_results: ExtraResults) -> bool:
    """Return whether the op has intermediate values whose rounding to the result's dtype could explain its errors."""
    if not can_be_probed(pair.dtype, pair.actual.size):
        return False
    # A plain sum of products has no intermediate values, unless its factors are rounded to a dtype below its own.
    has_intermediate_values = not extra_results.only_sums_products or pair.arithmetic.is_at_precision_of_products
    return has_intermediate_values and not is_far_off(pair.actual, extra_results.float64_result)


def _shares_error_of_recording(pair: ArrayPair, extra_results: ExtraResults) -> bool:
    """Return whether a float32 result is nearer to the recorded result than that is to the truth."""
    recorded = extra_results.recorded
    if recorded is None or pair.compute_precision != DTYPES["float32"] or not can_be_probed(pair.dtype, recorded.size):
        return False
    recorded_error = relative_distance(recorded, extra_results.float64_result)
    return relative_distance(pair.actual, recorded) < recorded_error < _MAX_SHARED_ERROR


def _judge_by_plain_float32_kernels(
    pair: ArrayPair, extra_results: ExtraResults, context: OutputContext
) -> Comparison | None:
    """Judge again, and allow the errors of simulated float32 kernels. Return None if there is no such simulation.

    The recorded result cannot show that its own errors come from rounding, but a simulation can.
    """
    simulation = simulate_float32(extra_results.float64_result, context.run_in_float64)
    return judge_pair(pair, None, replace(extra_results, simulation=simulation)) if simulation else None


def _is_far_from_truth(pair: ArrayPair, truth: Array) -> bool:
    """Return whether the result as a whole has a larger relative error than a single element usually may have."""
    precision = pair.compute_precision
    if not precision.is_float_or_complex or precision.size < 2:
        return False
    return relative_distance(pair.actual, truth) > _FACTOR_FOR_FAR_NOTE * rounding_limits(precision).value_rtol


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
    if comparison.is_doubtful:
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


def nudges_for_summand_sizes(dtype: DType, element_count: int) -> tuple[InputNudge, ...]:
    """Return the nudges of step 3 for an output. Booleans, 64-bit integers and huge outputs get none."""
    is_index_or_flag = not dtype.is_float_or_complex and (dtype.kind == "bool" or dtype.size == 8)
    if is_index_or_flag or element_count > _MAX_NUDGED_ELEMENTS:
        return ()
    return SMALL_NUDGES + LARGE_NUDGES if dtype.is_float_or_complex else SMALL_NUDGES
