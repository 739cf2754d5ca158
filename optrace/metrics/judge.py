"""Judging an actual array against an expected one.

*Criteria* are metrics with thresholds, such as `diff1=3e-3`. The *default criterion* needs no thresholds: it allows the
error that rounding can explain. A *step* is the gap between neighbouring values of a dtype.
"""

import numpy as np

from optrace.metrics.arithmetic import PLAIN_ARITHMETIC, Arithmetic
from optrace.metrics.comparison import Comparison
from optrace.metrics.default.criterion import judge_default
from optrace.metrics.default.extra_results import ExtraResults
from optrace.metrics.default.probes import ProbeOutputs
from optrace.metrics.explicit import judge_explicit
from optrace.metrics.rounding import dtype_of
from optrace.metrics.tiles import ArrayPair
from optrace.model.criteria import IMAGINARY_SUFFIX, Criteria, parse_criteria
from optrace.model.elements import Array

_INTEGER_TYPE_OF_SAME_SIZE: dict[str, type[np.integer]] = {
    "float32": np.int32,
    "float16": np.int16,
    "bfloat16": np.int16,
}
# Values that were truncated, and not rounded, lie half a step nearer to zero on average.
_MAX_MEAN_STEPS_TOWARDS_ZERO = 0.125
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

    `dtype` is the precision to judge at. By default it is the less precise of the two arrays' dtypes. `precise` is the
    reference implementation's result from float64 inputs, from which the default criterion learns how much rounding
    error this op makes. `arithmetic` has any lower precision in which the op may be computed.
    """
    if actual.shape != expected.shape:
        return Comparison(False, {}, f"shape is {list(actual.shape)}, expected {list(expected.shape)}")
    max_error = None if criteria else _max_error_if_nearly_identical(actual, expected, dtype)
    if max_error is not None:
        return Comparison(True, {"max_abs_error": max_error, "bad_elements": 0.0})
    pair = ArrayPair(actual, expected, dtype, arithmetic)
    return judge_pair(pair, criteria, ExtraResults(precise) if pair.has_same_shape_and_kind(precise) else None)


def judge_pair(
    pair: ArrayPair, criteria: Criteria | None, extra_results: ExtraResults | None, probes: ProbeOutputs | None = None
) -> Comparison:
    """Compare the pair's `actual` array with its `expected` one.

    `extra_results` has other results of the op, such as one from float64 inputs. `probes` has the op's results on
    changed inputs. Only the default criterion uses those two.
    """
    with np.errstate(all="ignore"):
        metrics, reason = _apply_criteria(pair, parse_criteria(criteria) if criteria else {}, extra_results, probes)
        return Comparison(not reason, metrics, reason, why_pass_proves_little=_describe_trivial_expected_values(pair))


def _max_error_if_nearly_identical(actual: Array, expected: Array, dtype: str | None) -> float | None:
    """Return the largest error of a small array that has the expected bits, or those of neighbouring values.

    This is a shortcut for the most common passes. If it returns None, the full comparison must run.
    """
    if actual.dtype != expected.dtype or not 0 < actual.nbytes <= _MAX_COPIED_BYTES:
        return None
    own_dtype = dtype_of(actual.dtype)
    # Expected values that are all zeros or NaN need the full comparison, which reports that they prove little.
    may_be_trivial = not (is_nonzero_number(expected.item(0)) or is_nonzero_number(expected.item(-1)))
    if may_be_trivial or dtype not in (own_dtype.name, None):
        return None
    if actual.tobytes() == expected.tobytes():
        return 0.0
    integer_type = _INTEGER_TYPE_OF_SAME_SIZE.get(own_dtype.name)
    return _error_within_one_step(actual.ravel(), expected.ravel(), integer_type) if integer_type else None


def _error_within_one_step(actual: Array, expected: Array, integer_type: type[np.integer]) -> float | None:
    """Return the largest error if no float is over one step off and they were not truncated, or else None."""
    # A value that is nearer to zero than the expected one has a negative step.
    steps = actual.view(integer_type) - expected.view(integer_type)
    if steps.max() > 1 or steps.min() < -1:
        return None
    # Truncation is a fault only in 16 bits. In float32, tensor cores truncate as they sum.
    if actual.itemsize == 2 and steps.sum() < -_MAX_MEAN_STEPS_TOWARDS_ZERO * steps.size:
        return None
    with np.errstate(all="ignore"):
        max_error = float(np.abs(np.subtract(actual, expected, dtype=np.float32)).max())
    # An error of 1 or more needs the full comparison: whole numbers may have to be exact, and the neighbour of the
    # largest number is an infinity.
    return max_error if max_error < 1 else None


def is_nonzero_number(value: complex) -> bool:
    """Return whether the value is neither zero nor NaN."""
    return value != 0 and value == value  # only NaN differs from itself


def _apply_criteria(
    pair: ArrayPair, criteria: Criteria, extra_results: ExtraResults | None, probes: ProbeOutputs | None
) -> tuple[dict[str, float], str]:
    """Return the metrics, and the reason for failure, which is empty on a pass."""
    if any(not name.endswith(IMAGINARY_SUFFIX) for name in criteria):
        return judge_explicit(pair, criteria)
    # The criteria, if there are any, cover only imaginary parts. So the default criterion must check the real parts.
    metrics, reason = judge_default(pair, extra_results, probes)
    if criteria and pair.is_complex:
        imaginary_metrics, imaginary_reason = judge_explicit(pair, criteria)
        return metrics | imaginary_metrics, reason or imaginary_reason
    return metrics, reason


def _describe_trivial_expected_values(pair: ArrayPair) -> str:
    """Say why a kernel that computes nothing could match the expected values, or return an empty string.

    That is so if they are empty, or all zeros and NaN.
    """
    if not pair.expected.size:
        return "the expected output is empty"
    first = pair.expected.item(0)
    if is_nonzero_number(first) and pair.dtype.smallest_normal <= abs(first.real) <= pair.dtype.max:
        return ""  # This value stays a nonzero number when it is rounded to `pair.dtype`.
    zero_count = nan_count = 0
    for slices in pair.tile_slices():
        values = pair.read_expected(slices).astype(pair.double_precision_type)
        zeros, nans = int(np.count_nonzero(values == 0)), int(np.count_nonzero(np.isnan(values)))
        if zeros + nans < values.size:
            return ""
        zero_count += zeros
        nan_count += nans
    kinds = [kind for kind, count in (("zeros", zero_count), ("NaN", nan_count)) if count]
    return f"the expected values are all {' or '.join(kinds)}"
