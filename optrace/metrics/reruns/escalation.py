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
run of steps 3 to 5 is changed.

A `Comparison` is true on a pass. A `pair` has the actual and the expected array. `pair.compute_precision` is the
result's dtype, or a less precise dtype in which the op may be computed.
"""

from functools import cache

import numpy as np

from optrace.metrics.arithmetic import Arithmetic
from optrace.metrics.comparison import Comparison
from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.default.probes import UNCHANGED_INPUTS, probe_nudges
from optrace.metrics.default.scale import spread_sample
from optrace.metrics.default.simulation.runs import simulation_nudges
from optrace.metrics.default.tolerance import is_float32_or_wider
from optrace.metrics.explicit import can_reject_large_errors
from optrace.metrics.judge import judge, judge_pair
from optrace.metrics.reruns.failure_reviews.choices import nudges_for_choices, review_choices
from optrace.metrics.reruns.failure_reviews.other_truths import OTHER_TRUTHS, review_by_other_truths
from optrace.metrics.reruns.failure_reviews.quantised import QUANTISED_PROBES, may_be_quantised, review_quantised
from optrace.metrics.reruns.failure_reviews.rounded_steps import nudges_for_rounded_steps, review_rounded_steps
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.reruns.probing import can_be_probed
from optrace.metrics.reruns.small_changes import TAIL_LENGTH, check_small_change
from optrace.metrics.reruns.small_faults import (
    check_for_leak,
    check_for_shrunk_values,
    leans_towards_zero,
    nudges_for_small_faults,
    sampled_ulps,
)
from optrace.metrics.reruns.untouched import without_untouched_elements
from optrace.metrics.reruns.with_truth import judge_with_truth, nudges_for_summand_sizes
from optrace.metrics.reruns.without_truth import review_without_truth
from optrace.metrics.tiles import ArrayPair
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_USUAL_DISTANCE = 0.2  # in eps: the mean distance between two results of 16 bits that were each rounded once or twice
_USUAL_FLOAT32_DISTANCE = 3  # in eps: the same for two good orders of a sum in float32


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
    if context.is_written_input and ulps is not None and not ulps.any():  # The sample has missed the written part.
        is_different = actual != expected
        ulps = sampled_ulps(actual[is_different], expected[is_different])
    is_clear_pass = comparison and not comparison.is_doubtful
    if not (is_clear_pass and _is_within_one_ulp(ulps) and _is_tail_within_one_ulp(actual, expected, ulps)):
        comparison = _look_closer(ArrayPair(actual, expected, dtype, context.arithmetic), comparison, context)
    may_have_16_bits = actual.itemsize == 2 or dtype is not None
    if comparison and may_have_16_bits and leans_towards_zero(actual, expected, ulps):
        return check_for_shrunk_values(ArrayPair(actual, expected, dtype, context.arithmetic), comparison, context)
    return comparison


def _is_within_one_ulp(ulps: Array | None) -> bool:
    return ulps is not None and np.abs(ulps).max() <= 1


def _is_tail_within_one_ulp(actual: Array, expected: Array, ulps: Array | None) -> bool:
    """Return whether the last elements, which the sample in `ulps` may have missed, are near the expected ones too."""
    if ulps is not None and ulps.size == actual.size:
        return True
    return _is_within_one_ulp(sampled_ulps(actual.flat[-TAIL_LENGTH:], expected.flat[-TAIL_LENGTH:]))


def _look_closer(pair: ArrayPair, comparison: Comparison, context: OutputContext) -> Comparison:
    """Return the verdict on a result that has failed step 1, or that is more than one ulp from the expected one."""
    context = context._replace(inputs_of_same_shape=cache(context.inputs_of_same_shape))  # Two checks read the inputs.
    has_shared_fault = not comparison and "error_ratio" not in comparison.metrics  # All elements together show it.
    if not has_shared_fault and (touched_only := without_untouched_elements(pair, context)):
        touched_pair, touched_context = touched_only
        comparison = _review(touched_pair, judge_pair(touched_pair, None, None), touched_context)
    else:
        comparison = _review(pair, comparison, context)
    if comparison:
        comparison = check_for_leak(pair, comparison, context)
    return check_small_change(pair, comparison, context) if comparison else comparison


def _review(pair: ArrayPair, comparison: Comparison, context: OutputContext) -> Comparison:
    """Return the verdict after steps 2 to 5, given the `comparison` of step 1. A clear pass needs none of them."""
    if comparison and not comparison.is_doubtful and not _could_hide_a_fault(pair):
        return comparison
    by_truth = judge_with_truth(pair, context)
    reviewed = review_without_truth(pair, comparison, context) if by_truth is None else by_truth
    if reviewed:
        return reviewed
    if may_be_quantised(pair.dtype):
        return review_quantised(pair, reviewed, context)
    if not pair.dtype.is_float_or_complex:
        return review_choices(pair, reviewed, context)
    reviewed = review_rounded_steps(pair, reviewed, context)
    return reviewed if reviewed or by_truth is None else review_by_other_truths(pair, reviewed, context)


def _could_hide_a_fault(pair: ArrayPair) -> bool:
    """Return whether a sample of the elements is further from the expected ones than two good results usually are."""
    if not pair.dtype.is_float_or_complex or pair.compute_precision.eps < DTYPES["float32"].eps:
        return False
    with np.errstate(all="ignore"):
        actual, expected = _sample_without_zeros(pair)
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


def _sample_without_zeros(pair: ArrayPair) -> tuple[Array, Array]:
    """Return a sample of the actual and of the expected values. If most are zeros, it is a sample of the others."""
    actual, expected = spread_sample(pair.actual), spread_sample(pair.expected)
    if 2 * np.count_nonzero(expected) < expected.size:
        is_nonzero = (pair.expected != 0) | (pair.actual != 0)
        actual, expected = spread_sample(pair.actual[is_nonzero]), spread_sample(pair.expected[is_nonzero])
    return actual.astype(pair.double_precision_type), expected.astype(pair.double_precision_type)


def nudges_for(dtype: DType, element_count: int, arithmetic: Arithmetic) -> tuple[InputNudge, ...]:
    """Return the nudges that `judge_with_escalation` may ask of a reference, for an output of this dtype and size."""
    nudges = [*nudges_for_summand_sizes(dtype, element_count), *nudges_for_small_faults(dtype, element_count)]
    if can_be_probed(dtype, element_count):
        arithmetics = [arithmetic]
        for each in (arithmetic, arithmetic._replace(autocast_dtype=None)):  # The op may turn autocast off.
            if each.product_dtype and each.product_dtype.eps > dtype.eps:
                arithmetics.append(each.with_16_bit_products())
        for each in arithmetics:
            nudges += probe_nudges(each.precision_of(dtype)) + simulation_nudges(dtype, each)
        nudges += OTHER_TRUTHS
    elif may_be_quantised(dtype):
        nudges += QUANTISED_PROBES
    nudges += nudges_for_choices(dtype, element_count, arithmetic)
    nudges += nudges_for_rounded_steps(dtype, element_count, arithmetic)
    return tuple(nudge for nudge in nudges if nudge != UNCHANGED_INPUTS)
