"""The steps by which the default criterion allows an ill-conditioned op more error. Each is taken only if needed.

1. The result is compared with the reference's.
2. The reference runs in double precision, which shows how much rounding error it has itself.
3. For a result of only a few elements, it runs on nudged (slightly changed) inputs, which shows how much a sum cancels.
"""

from collections.abc import Callable
from typing import TypeAlias

from optrace.metrics.comparison import Comparison
from optrace.metrics.default.cancellation import NUDGES, Nudge, is_cancellation
from optrace.metrics.default.scale import LONG_LINE_LENGTH
from optrace.metrics.explicit import limits_the_error
from optrace.metrics.judge import judge
from optrace.metrics.rounding import dtype_of
from optrace.model.criteria import Criteria
from optrace.model.dtypes import dtype_named
from optrace.model.elements import Array

# Returns the reference's result in double precision, from inputs with this nudge or none. None if it cannot be had.
PreciseResult: TypeAlias = Callable[[Nudge | None], Array | None]


def judge_with_escalation(
    actual: Array, expected: Array, criteria: Criteria | None, precise_result: PreciseResult, dtype: str | None = None
) -> Comparison:
    """Compare as `judge` does, but ask for more precise results before the default criterion fails anything."""
    comparison = judge(actual, expected, criteria, dtype=dtype)
    if comparison and criteria and not limits_the_error(criteria, comparison.metrics):
        by_default = judge_with_escalation(actual, expected, None, precise_result, dtype)
        return comparison if by_default else by_default
    if comparison or criteria:
        return comparison
    precise = precise_result(None)
    if precise is None:
        return comparison
    comparison = judge(actual, expected, dtype=dtype, precise=precise)
    judged_dtype = dtype_named(dtype) if dtype else dtype_of(actual.dtype)
    if not comparison and is_cancellation(actual, judged_dtype, precise_result):
        return Comparison(True, {"max_abs_error": comparison.metrics["max_abs_error"]})
    return comparison


def nudges_for(element_count: int) -> tuple[Nudge, ...]:
    """Return the nudges that `judge_with_escalation` may ask for, on a result of this many elements."""
    return NUDGES if element_count < LONG_LINE_LENGTH else ()
