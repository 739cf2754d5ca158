"""Judge one array against another."""

import numpy as np

from optrace.metrics.comparison import Comparison
from optrace.metrics.default.criterion import judge_default
from optrace.metrics.explicit import judge_explicit
from optrace.metrics.rounding import Array, dtype_of
from optrace.metrics.tiles import ArrayPair
from optrace.model.criteria import IMAGINARY, Criteria, parse_criteria

_COPY_LIMIT = 2**16  # bytes; up to here, comparing copies is faster than any NumPy call


def judge(
    actual: Array,
    expected: Array,
    criteria: Criteria | None = None,
    *,
    dtype: str | None = None,
    precise: Array | None = None,
) -> Comparison:
    """Compare by `criteria`, or by the default criterion if there are none.

    `dtype` is the precision to judge at: by default the coarser of the two arrays'. `precise` is the
    reference's result from float64 inputs, from which the default criterion learns how hard the op is.
    """
    if actual.shape != expected.shape:
        return Comparison(False, {}, f"shape is {list(actual.shape)}, expected {list(expected.shape)}")
    if not criteria and _plainly_identical(actual, expected, dtype):
        return Comparison(True, {"max_abs_error": 0.0, "bad_elements": 0.0})
    pair = ArrayPair(actual, expected, dtype)
    with np.errstate(all="ignore"):
        metrics, reason = _measure(pair, parse_criteria(criteria) if criteria else {}, precise)
        return Comparison(not reason, metrics, reason, _weakness(pair))


def _plainly_identical(actual: Array, expected: Array, dtype: str | None) -> bool:
    """Whether two small arrays have the same bits, and a glance shows that they are not weak."""
    if actual.dtype != expected.dtype or not 0 < actual.nbytes <= _COPY_LIMIT:
        return False
    if dtype not in (dtype_of(actual.dtype).name, None) or actual.tobytes() != expected.tobytes():
        return False
    return _telling(expected.item(0)) or _telling(expected.item(-1))


def _telling(value: complex) -> bool:
    return value != 0 and value == value


def _measure(pair: ArrayPair, criteria: Criteria, precise: Array | None) -> tuple[dict[str, float], str]:
    if any(not name.endswith(IMAGINARY) for name in criteria):
        return judge_explicit(pair, criteria)
    metrics, reason = judge_default(pair, pair.fitted(precise))
    if criteria and pair.complex:  # thresholds for imaginary parts alone must not leave the real ones unchecked
        more, complaint = judge_explicit(pair, criteria)
        return metrics | more, reason or complaint
    return metrics, reason


def _weakness(pair: ArrayPair) -> str:
    """Why a kernel that computes nothing could have passed."""
    if not pair.expected.size:
        return "the expected output is empty"
    first = pair.expected.item(0)
    if _telling(first) and pair.dtype.smallest_normal <= abs(first.real) <= pair.dtype.max:
        return ""
    found = set()
    for window in pair.windows():
        values = pair.read_expected(window).astype(pair.wide)
        zeros, nans = np.count_nonzero(values == 0), np.count_nonzero(np.isnan(values))
        if zeros + nans < values.size:
            return ""
        found |= {name for name, count in (("zeros", zeros), ("NaN", nans)) if count}
    return f"the expected values are all {' or '.join(sorted(found, reverse=True))}"
