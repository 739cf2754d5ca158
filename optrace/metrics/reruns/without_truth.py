"""Reviewing a verdict when the op has no result in float64, as when there is no reference implementation.

The expected result is then the recorded one, which may be the noisier of the two. The kernel is *probed*: it runs on
changed inputs, which shows values that cancel inside it. A failure says whether rounding could still explain it.

A `Comparison` is true on a pass. A `pair` has the actual and the expected array. `pair.compute_precision` is the
result's dtype, or a less precise dtype in which the op may be computed.
"""

import math
from dataclasses import replace

from optrace.metrics.comparison import NOTE_DOUBTFUL, Comparison
from optrace.metrics.default.shared_faults import TRUNCATED
from optrace.metrics.default.simulation.runs import is_far_off
from optrace.metrics.default.tolerance import is_float32_or_wider
from optrace.metrics.judge import judge_pair
from optrace.metrics.reruns.mixed_precision import (
    at_precision_of_products,
    may_have_16_bit_products,
)
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.reruns.probing import can_be_probed, judge_by_probing_kernel, largest_computed_size
from optrace.metrics.tiles import ArrayPair

_NOTE_NOISE_UNCHECKED = (
    "it differs by more than one rounding, and only a result in float64 could show which is nearer the truth"
)

# A failure may be mere rounding if no error is above this many eps of the call's largest value.
EPS_OF_ROUNDING_IN_16_BITS = 8
_EPS_OF_ROUNDING_IN_WIDER_FLOATS = 2048


def review_without_truth(pair: ArrayPair, comparison: Comparison, context: OutputContext) -> Comparison:
    """Return the final verdict, given the `comparison` of the two arrays alone."""
    if not comparison and pair.arithmetic.autocast_dtype and may_have_16_bit_products(pair):
        pair = at_precision_of_products(pair)
        comparison = judge_pair(pair, None, None)
    if comparison.is_doubtful:
        return _review_doubtful_pass(pair, comparison, context)
    if comparison:
        needs_note = not is_float32_or_wider(pair.compute_precision)
        return replace(comparison, note=_NOTE_NOISE_UNCHECKED) if needs_note else comparison
    return _review_failure(pair, comparison, context)


def _review_doubtful_pass(pair: ArrayPair, passed: Comparison, context: OutputContext) -> Comparison:
    """Probe the kernel to see whether values do cancel in its tiny elements. Without probes, add a note."""
    if can_be_probed(pair.dtype, pair.actual.size):
        probed = judge_by_probing_kernel(pair, context.kernel_result, context.largest_output())
        if probed is not None:
            return replace(probed, metrics=probed.metrics or passed.metrics, could_be_rounding=not probed)
    return replace(passed, note=NOTE_DOUBTFUL)


def _review_failure(pair: ArrayPair, failure: Comparison, context: OutputContext) -> Comparison:
    """Return a pass if probing the kernel explains the errors. Otherwise mark whether rounding could explain them."""
    if not pair.dtype.is_float_or_complex:
        return failure
    if "error_ratio" not in failure.metrics:  # No element is wrong by itself.
        return replace(failure, could_be_rounding=_could_be_shared_rounding(pair, failure))
    # The call's other outputs count too. An output that is zero in theory may be a sum of values as large as they are.
    largest_output = context.largest_output()
    is_wide = is_float32_or_wider(pair.compute_precision)
    eps_count = _EPS_OF_ROUNDING_IN_WIDER_FLOATS if is_wide else EPS_OF_ROUNDING_IN_16_BITS
    could_be_rounding = failure.metrics["max_abs_error"] <= eps_count * pair.compute_precision.eps * largest_output
    if (could_be_rounding or _could_be_jumps(pair, failure)) and can_be_probed(pair.dtype, pair.actual.size):
        probed = judge_by_probing_kernel(pair, context.kernel_result, largest_output)
        if probed:
            return replace(probed, metrics=probed.metrics or {"max_abs_error": failure.metrics["max_abs_error"]})
        could_be_rounding |= probed is not None and probed.could_be_rounding
    if pair.arithmetic.product_dtype and may_have_16_bit_products(pair):
        # Either result may have been computed from values in 16 bits, although it is wider.
        error_of_16_bits = EPS_OF_ROUNDING_IN_16_BITS * pair.arithmetic.product_dtype.eps
        could_be_rounding |= failure.metrics["max_abs_error"] <= error_of_16_bits * largest_computed_size(pair.expected)
    return replace(failure, could_be_rounding=could_be_rounding)


def _could_be_shared_rounding(pair: ArrayPair, failure: Comparison) -> bool:
    """Return whether rounding could cause a pattern in the errors, such as a common factor."""
    if failure.reason.startswith(TRUNCATED):
        # Truncation changes half of the values. If fewer differ, the recording may have lost a tiny decay.
        return failure.metrics["bad_elements"] < pair.actual.size / 3
    # In float32, a common factor may come from a long sum or from a rounded constant.
    return "bias" in failure.metrics and is_float32_or_wider(pair.compute_precision)


def _could_be_jumps(pair: ArrayPair, failure: Comparison) -> bool:
    """Return whether large errors could come from a few 16-bit values that crossed a threshold, as at a ReLU."""
    if is_float32_or_wider(pair.compute_precision) or failure.metrics["max_abs_error"] == math.inf:
        return False
    return 2 * failure.metrics["bad_elements"] < pair.actual.size and not is_far_off(pair.actual, pair.expected)
