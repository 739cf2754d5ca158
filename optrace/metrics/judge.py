"""Judging an actual array against an expected one.

*Criteria* are metrics with thresholds, such as `diff1=3e-3`. The *default criterion* needs none: it allows the error
that rounding can explain. `ExtraResults` holds other results of the op, such as one from float64 inputs.
`ProbeOutputs` holds its results on changed inputs.

Expected values are *weak* if a kernel that computes nothing could match them: they are empty, or all zeros and NaN.
A *step* is the distance between neighbouring values of a dtype. A `Comparison` is true on a pass.
"""

import numpy as np

from optrace.metrics.arithmetic import PLAIN_ARITHMETIC, Arithmetic
from optrace.metrics.comparison import Comparison
from optrace.metrics.default.criterion import judge_default
from optrace.metrics.default.evidence import ExtraResults
from optrace.metrics.default.probes import ProbeOutputs
from optrace.metrics.explicit import judge_explicit
from optrace.metrics.rounding import dtype_of
from optrace.metrics.tiles import ArrayPair
from optrace.model.criteria import IMAGINARY, Criteria, parse_criteria
from optrace.model.elements import Array

_BITS_OF_FLOATS: dict[str, type[np.integer]] = {"float32": np.int32, "float16": np.int16, "bfloat16": np.int16}
_MOST_MEAN_LOSS = 0.125  # in steps; values that were truncated, and not rounded, lose half a step on average
_MAX_COPIED_BYTES = 2**18  # Up to this size, whole copies of an array stay in the cache, and tiles gain nothing.


def judge(
    actual: Array,
    expected: Array,
    criteria: Criteria | None = None,
    *,
    dtype: str | None = None,
    precise: Array | None = None,
    arithmetic: Arithmetic = PLAIN_ARITHMETIC,
) -> Comparison:
    """Compare two arrays by `criteria`, or by the default criterion if there are none.

    `dtype` is the precision to judge at: by default the coarser of the two arrays'. `precise` is the reference's result
    from float64 inputs, from which the default criterion learns how much rounding error this op makes. `arithmetic`
    has any lower precision in which the op may be computed.
    """
    if actual.shape != expected.shape:
        return Comparison(False, {}, f"shape is {list(actual.shape)}, expected {list(expected.shape)}")
    max_error = None if criteria else _error_of_plain_pass(actual, expected, dtype)
    if max_error is not None:
        return Comparison(True, {"max_abs_error": max_error, "bad_elements": 0.0})
    pair = ArrayPair(actual, expected, dtype, arithmetic)
    # A `precise` that is None, or has another shape or kind, is not used.
    return judge_pair(pair, criteria, ExtraResults(precise) if pair.fits(precise) else None)


def judge_pair(
    pair: ArrayPair, criteria: Criteria | None, evidence: ExtraResults | None, probes: ProbeOutputs | None = None
) -> Comparison:
    """Compare the pair's `actual` array with its `expected` one. Only the default criterion uses evidence or probes."""
    with np.errstate(all="ignore"):
        metrics, reason = _apply_criteria(pair, parse_criteria(criteria) if criteria else {}, evidence, probes)
        return Comparison(not reason, metrics, reason, _describe_weakness(pair))


def _error_of_plain_pass(actual: Array, expected: Array, dtype: str | None) -> float | None:
    """Return the largest error of a small array that has the expected bits, or those of neighbouring values.

    This is a shortcut for the most common passes. None decides nothing.
    """
    if actual.dtype != expected.dtype or not 0 < actual.nbytes <= _MAX_COPIED_BYTES:
        return None
    own_dtype = dtype_of(actual.dtype)
    is_weak = not (is_nonzero_number(expected.item(0)) or is_nonzero_number(expected.item(-1)))
    if is_weak or dtype not in (own_dtype.name, None):
        return None
    if actual.tobytes() == expected.tobytes():
        return 0.0
    bits = _BITS_OF_FLOATS.get(own_dtype.name)
    return _error_within_one_step(actual.ravel(), expected.ravel(), bits) if bits else None


def _error_within_one_step(actual: Array, expected: Array, bits: type[np.integer]) -> float | None:
    """Return the largest error if each float is the expected one or its neighbour, and that shows no fault."""
    steps = actual.view(bits) - expected.view(bits)  # A value that is nearer to zero has a negative step.
    if steps.max() > 1 or steps.min() < -1 or steps.sum() < -_MOST_MEAN_LOSS * steps.size:
        return None
    with np.errstate(all="ignore"):
        max_error = float(np.abs(np.subtract(actual, expected, dtype=np.float32)).max())
    # Whole numbers may have to be exact, and the neighbour of the largest number is an infinity.
    return max_error if max_error < 1 else None


def is_nonzero_number(value: complex) -> bool:
    """Return whether the value is neither zero nor NaN."""
    return value != 0 and value == value  # only NaN differs from itself


def _apply_criteria(
    pair: ArrayPair, criteria: Criteria, evidence: ExtraResults | None, probes: ProbeOutputs | None
) -> tuple[dict[str, float], str]:
    """Return the metrics, and the reason for failure, which is empty on a pass."""
    if any(not name.endswith(IMAGINARY) for name in criteria):
        return judge_explicit(pair, criteria)
    # Any criteria are for imaginary parts alone. The real parts must not go unchecked, so the default applies too.
    metrics, reason = judge_default(pair, evidence, probes)
    if criteria and pair.is_complex:
        imaginary_metrics, imaginary_reason = judge_explicit(pair, criteria)
        return metrics | imaginary_metrics, reason or imaginary_reason
    return metrics, reason


def _describe_weakness(pair: ArrayPair) -> str:
    """Say why the expected values are weak. Return an empty string if they are not."""
    if not pair.expected.size:
        return "the expected output is empty"
    first = pair.expected.item(0)
    if is_nonzero_number(first) and pair.dtype.smallest_normal <= abs(first.real) <= pair.dtype.max:
        return ""  # this value stays a nonzero number when it is rounded to the judged dtype
    zero_count = nan_count = 0
    for window in pair.windows():  # Each is the tuple of slices that selects one piece of the arrays.
        values = pair.read_expected(window).astype(pair.double_type)
        zeros, nans = int(np.count_nonzero(values == 0)), int(np.count_nonzero(np.isnan(values)))
        if zeros + nans < values.size:
            return ""
        zero_count += zeros
        nan_count += nans
    kinds = [kind for kind, count in (("zeros", zero_count), ("NaN", nan_count)) if count]
    return f"the expected values are all {' or '.join(kinds)}"
