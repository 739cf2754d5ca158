"""`optrace.check` and `optrace.compare`, for tests that users write themselves."""

from collections.abc import Mapping
from typing import Any

from optrace.model.criteria import parse_criteria
from optrace.model.errors import CaseError, UsageError
from optrace.replay.binding.lookup import Single
from optrace.replay.checking import observation
from optrace.replay.checking.matching import Mismatch, check_shape, match_results
from optrace.replay.checking.observation import Observed
from optrace.replay.checking.values import Judge
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.plan import Plan
from optrace.store.case import Case


def check(
    case: Case,
    impl: Any = None,
    *,
    ref: Any = None,
    criteria: str | Mapping[str, float] | None = None,
    device: str | None = None,
    compile: bool = False,
) -> Verdict:
    """Replay one case on the function `impl`, in this process. An ATen case needs no `impl`."""
    if not isinstance(case, Case):
        raise UsageError(f"check needs a case from optrace.load, not a {type(case).__name__}")
    plan = Plan(device=device and str(device), compile=compile, criteria=parse_criteria(criteria))
    libraries = (None if function is None else Single(function) for function in (impl, ref))
    verdict = Executor(plan, lambda _: None, *libraries).verdict(case)
    if verdict.cause == "unreadable":
        raise CaseError(verdict.reason)
    return verdict


def compare(actual: Any, expected: Any, criteria: str | Mapping[str, float] | None = None) -> Verdict:
    """Judge tensors of any framework, numbers, or trees of them. `expected` may have a wider dtype."""
    judge = Judge(parse_criteria(criteria))
    ours, theirs = (Observed(observation.of_value(value)) for value in (actual, expected))
    try:
        matches = match_results(ours, theirs)
        for match in matches:
            check_shape(match)
    except Mismatch as mismatch:
        return mismatch.verdict
    return judge.verdict(matches)
