"""Reviewing a failure of a float32 result that is computed from 16-bit inputs.

Examples are the scales of a quantiser, the statistics of a norm, and the gradient of its weight. One kernel may round a
step or two to 16 bits, and another may not. Their results then differ by that rounding, although both are stored in
float32. Such errors are small, are in many elements, and go both ways. The errors of a fault usually lean to one side.

A *nudge* (`InputNudge`) describes how the inputs of one further run are changed.
"""

import math
from dataclasses import replace

import numpy as np

from optrace.metrics.arithmetic import Arithmetic
from optrace.metrics.comparison import Comparison
from optrace.metrics.default.last_rounding import find_narrower_dtype_used
from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.default.scale import MIN_ELEMENTS_FOR_STATISTICS, sizes_ignoring_masks, spread_sample
from optrace.metrics.default.tolerance import rounding_limits
from optrace.metrics.judge import judge_pair
from optrace.metrics.reruns.mixed_precision import at_precision_of_products
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.reruns.repeated_bias import repeat_nudges
from optrace.metrics.tiles import ArrayPair
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_FLOAT32 = DTYPES["float32"]
_MAX_MEAN_ERROR = 0.4  # in eps of the 16-bit dtype. One rounding gives 0.18, and sums in 16 bits give far more.
_MIN_DIFFERING_SHARE = 1 / 16  # Rounding moves at least this share of the elements.
_CHANCE_DEVIATIONS = 4

_NOTE_ROUNDED_STEPS = "a float32 result differs as it does if one side rounds a step to the 16 bits of the inputs"


def nudges_for_rounded_steps(dtype: DType, element_count: int, arithmetic: Arithmetic) -> tuple[InputNudge, ...]:
    """Return the nudges that `review_rounded_steps` may ask for. Only a result of very few values needs any."""
    if dtype != _FLOAT32 or not arithmetic.half_input_dtype or element_count >= MIN_ELEMENTS_FOR_STATISTICS:
        return ()
    return repeat_nudges(DTYPES[arithmetic.half_input_dtype])


def review_rounded_steps(pair: ArrayPair, failure: Comparison, context: OutputContext) -> Comparison:
    """Return a pass if a step or two in 16 bits explain the errors of a float32 result. Otherwise return `failure`."""
    half_name = pair.arithmetic.half_input_dtype
    if pair.dtype != _FLOAT32 or half_name is None or not context.has_mostly_16_bit_inputs():
        return failure
    at_16_bits = judge_pair(at_precision_of_products(pair), None, None)
    if not at_16_bits or at_16_bits.is_doubtful:
        return failure
    with np.errstate(all="ignore"):
        if _has_far_off_small_value(pair, DTYPES[half_name]):
            return failure
        values = _values_to_compare(pair, context)
        if values is None or not _look_like_rounding(*values, DTYPES[half_name]):
            return failure
    return replace(at_16_bits, note=_NOTE_ROUNDED_STEPS)


def _has_far_off_small_value(pair: ArrayPair, half: DType) -> bool:
    """Return whether the values have one sign, and one of them errs by more than its own size allows.

    Among log-probabilities, the small values are the ones that matter.
    """
    has_both_signs = (pair.expected < 0).any() and (pair.expected > 0).any()
    allowed_errors = rounding_limits(half).value_rtol * np.abs(pair.expected)
    return not has_both_signs and bool((np.abs(pair.actual - pair.expected) > allowed_errors).any())


def _values_to_compare(pair: ArrayPair, context: OutputContext) -> tuple[Array, Array] | None:
    """Return a sample of the kernel's values and of the right ones, or None if there are too few.

    A few values cannot show whether errors lean to one side. The kernel and the reference then run on nearby inputs.
    """
    nudges = nudges_for_rounded_steps(pair.dtype, pair.actual.size, pair.arithmetic)
    if not nudges:
        return spread_sample(pair.actual).astype(np.float64), spread_sample(pair.expected).astype(np.float64)
    actual_results, true_results = [], []
    for nudge in nudges:
        truth = context.run_in_float64(nudge)
        actual = None if truth is None else context.kernel_result(nudge)
        if not (pair.has_same_shape_and_kind(truth) and pair.has_same_shape_and_kind(actual)):
            return None
        actual_results.append(actual)
        true_results.append(truth)
    return np.array(actual_results, np.float64).ravel(), np.array(true_results, np.float64).ravel()


def _look_like_rounding(actual: Array, expected: Array, half: DType) -> bool:
    """Return whether the relative errors are small on average, are in many elements, and lean to neither side."""
    is_computed = np.isfinite(actual - expected) & (sizes_ignoring_masks(np.nan_to_num(expected), _FLOAT32) > 0)
    actual, expected = actual[is_computed], expected[is_computed]
    if not actual.size or find_narrower_dtype_used(actual, expected, _FLOAT32):
        return False
    # If values have both signs, a small one may be what is left of larger ones that cancelled.
    least_size = np.median(np.abs(expected)) if expected.min() < 0 < expected.max() else 0
    errors = (np.abs(actual) - np.abs(expected)) / np.maximum(np.abs(expected), least_size)
    is_small = np.abs(errors).mean() <= _MAX_MEAN_ERROR * half.eps
    is_widespread = (np.abs(errors) > rounding_limits(_FLOAT32).noise).mean() >= _MIN_DIFFERING_SHARE
    return bool(is_small and is_widespread and _is_balanced(errors) and _is_balanced(np.sign(errors)))


def _is_balanced(errors: Array) -> bool:
    """Return whether the mean is as near to zero as chance explains."""
    return bool(abs(errors.mean()) <= _CHANCE_DEVIATIONS * errors.std() / math.sqrt(errors.size))
