"""Reviewing a failure of the float32 scales that a quantiser returns beside its 8-bit values.

A scale follows from the largest value in a row or a group. If the op computes those values from 16-bit inputs, as a
fused norm and quantiser does, one kernel may round them to 16 bits and another may not. Their scales then differ by
that rounding, although both are stored in float32.
"""

import math

import numpy as np

from optrace.metrics.comparison import Comparison
from optrace.metrics.default.last_rounding import find_narrower_dtype_used
from optrace.metrics.default.scale import MIN_ELEMENTS_FOR_STATISTICS
from optrace.metrics.default.tolerance import rounding_limits
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.reruns.probing import can_be_probed
from optrace.metrics.tiles import ArrayPair
from optrace.model.elements import Array

_MAX_ERROR = 2  # in eps of the 16-bit dtype: two roundings in each of the two results
_MIN_DIFFERING_SHARE = 1 / 16  # Rounding moves at least this share of the scales.
_CHANCE_DEVIATIONS = 4

_NOTE_SCALES = "its scales differ as they do if the values are rounded to 16 bits before they are quantised"


def review_scales(pair: ArrayPair, failure: Comparison, context: OutputContext) -> Comparison:
    """Return a pass if the output is a quantiser's scales, and rounding to 16 bits explains their errors."""
    half = pair.arithmetic.product_dtype
    if half is None or pair.dtype.name != "float32" or not can_be_probed(pair.dtype, pair.actual.size):
        return failure
    if not context.has_8_bit_output() or not (pair.expected >= 0).all():
        return failure
    actual, expected = pair.actual.astype(np.float64).ravel(), pair.expected.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        relative_errors = np.where(actual == expected, 0, actual / expected - 1)
        is_small = np.abs(relative_errors).max() <= _MAX_ERROR * half.eps
    if not is_small or find_narrower_dtype_used(actual, expected, pair.dtype):
        return failure
    is_different = np.abs(relative_errors) > rounding_limits(pair.dtype).noise
    if is_different.mean() < _MIN_DIFFERING_SHARE or _have_common_factor(relative_errors):
        return failure
    return Comparison(True, {"max_abs_error": failure.metrics["max_abs_error"], "bad_elements": 0.0}, note=_NOTE_SCALES)


def _have_common_factor(relative_errors: Array) -> bool:
    """Return whether the errors lean to one side by more than chance explains."""
    if relative_errors.size < MIN_ELEMENTS_FOR_STATISTICS:
        return False
    by_chance = _CHANCE_DEVIATIONS * relative_errors.std() / math.sqrt(relative_errors.size)
    return bool(abs(relative_errors.mean()) > by_chance)
