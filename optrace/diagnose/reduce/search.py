"""A whole reduction: dimensions, then strides, then values."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from msgspec.structs import replace

from optrace.diagnose.reduce.oracle import Oracle, OutOfTime, kind_of
from optrace.diagnose.reduce.probe import Acceptance, Probe, Prober
from optrace.diagnose.reduce.shrink import Shrinker, lengths_below
from optrace.diagnose.reduce.simplify import simplify_layouts, simplify_values
from optrace.diagnose.variants.sizes import Axis
from optrace.diagnose.variants.ties import Tie, equal_sizes, holds, split, with_followers
from optrace.model.errors import UsageError
from optrace.replay.checking.verdict import FAILURES, Verdict
from optrace.replay.plan import Plan
from optrace.replay.trial import GUESSED
from optrace.replay.workers.pool import Pool
from optrace.runtime.generate import has_guessed_values
from optrace.store.case import Case, map_tensors

_HANG_SECONDS = 0.2  # what first counts as a hang, while searching


@dataclass
class Reduction:
    case: Case  # in memory
    verdict: Verdict
    needs: list[str]
    is_finished: bool  # or else the time ran out
    is_steady: bool  # or else a smaller case failed during the search, and not when it ran alone
    has_reference: bool
    runs: int


def reduce_case(case: Case, plan: Plan, budget: float) -> Reduction:
    """Raises `UsageError` for a case that does not fail."""
    deadline = time.monotonic() + budget
    with Pool(plan, executor=Prober) as pool:
        first = _survey(case, plan, pool)
        began = time.monotonic()
        oracle = Oracle(pool, case, first, deadline)
        _check_failure(case, oracle)
        if oracle.verdict.cause == "timeout":
            needs = _search_for_hang(oracle, plan.timeout)
        else:
            oracle.patience = min(plan.timeout, 1 + 4 * (time.monotonic() - began))  # a smaller input may hang
            needs = _search(oracle)
            oracle.patience = None
        is_steady = oracle.verdict.cause == "timeout" or _confirm(oracle, plan)
        smallest = _with_outcome(oracle, with_values=bool(plan.ref))
    found = needs if needs and is_steady else []
    return Reduction(smallest, oracle.verdict, found, needs is not None, is_steady, oracle.has_reference, oracle.runs)


def _survey(case: Case, plan: Plan, pool: Pool) -> Acceptance:
    # Recorded results are of no use for other shapes. Without them, a built-in op is its own reference.
    outputs = case.record.outputs
    record = map_tensors(case.record, lambda name, t: replace(t, values=None) if t is outputs.get(name) else t)
    probe = Probe(record, case.path, case.id, question="accepts")
    answer = pool.verdict(probe)
    if not isinstance(answer, Acceptance) and not (plan.ref or plan.impl):
        answer = pool.verdict(dataclasses.replace(probe, uses_reference=False))  # the built-in op is what crashes
    if not isinstance(answer, Acceptance) or answer.record is None:
        raise UsageError(f"cannot reduce {case}: {answer.reason}")
    if not answer.has_reference and any(map(has_guessed_values, answer.record.tensors.values())):
        raise UsageError(f"cannot reduce {case} without --ref: the kernel would run {GUESSED}")
    return answer


def _check_failure(case: Case, oracle: Oracle) -> None:
    if oracle.verdict.status == "ran" and not oracle.has_reference:
        raise UsageError(f"{case} runs to its end. To reduce a wrong result, pass a --ref that has {case.op}")
    if oracle.verdict.status not in FAILURES:
        outcome = ": ".join(filter(None, (oracle.verdict.status, oracle.verdict.reason)))
        raise UsageError(f"{case} does not fail, so there is nothing to reduce ({outcome})")


def _search_for_hang(oracle: Oracle, timeout: float) -> list[str] | None:
    """Waiting the whole timeout for each try would use up the budget, so only the result has to outlast it."""
    start, verdict, patience = oracle.best, oracle.verdict, _HANG_SECONDS
    while True:
        oracle.patience = patience if patience < timeout else None
        needs = _search(oracle)
        oracle.patience = None
        if kind_of(oracle.ask(oracle.best, "fails")) == kind_of(verdict):
            return needs
        oracle.best, patience = start, 4 * patience  # it was only slow


def _search(oracle: Oracle) -> list[str] | None:
    """What the failure needs, or None if time ran out."""
    with suppress(OutOfTime):
        ties = _shrink(oracle)
        while True:
            before = oracle.best
            needs = list(simplify_layouts(oracle))
            if oracle.best is before:
                needs += chain.from_iterable(_describe(tie, oracle) for tie in ties)
                return list(dict.fromkeys([*needs, *simplify_values(oracle)]))
            ties = _shrink(oracle, ties)
    return None


def _shrink(oracle: Oracle, known: list[Tie] | None = None) -> list[Tie]:
    """Equal sizes go together at first, since finding out which of them must is cheaper in a small case."""
    if known is None:
        known = [Tie(equals) for equals in equal_sizes(oracle.best)]
        for tie in known:
            if holds(tie, oracle):
                Shrinker(tie, oracle).quickly()
    while True:
        before, free, bound = oracle.best, list[Tie](), list[Tie]()
        for equals in [equals for tie in known for equals in equal_sizes(oracle.best, tie.members)]:
            for tie in map(Tie, split(equals, oracle)):
                (free if equal_sizes(oracle.best, tie.members) and holds(tie, oracle) else bound).append(tie)
        ties = _shrink_each(free, oracle)
        if oracle.best is before and oracle.has_reference:
            others = [tie.members for tie in (*bound, *free)]
            for equals in [equals for tie in bound for equals in equal_sizes(oracle.best, tie.members)]:
                ties += _shrink_each(with_followers(equals, others, oracle), oracle)
        if oracle.best is before:
            return ties + [tie for tie in bound if not any(tie.members[0] in other.members for other in ties)]
        known = free + bound


def _shrink_each(ties: list[Tie], oracle: Oracle) -> list[Tie]:
    for step in (Shrinker.quickly, Shrinker.thoroughly):
        for tie in ties:
            step(Shrinker(tie, oracle))
    return ties


def _describe(tie: Tie, oracle: Oracle) -> Iterator[str]:
    """Nothing is claimed of a size that is as small as the reference allows."""
    size = tie.size(oracle.best)
    smaller = (tie.cut(oracle.best, (range(n),)) for n in reversed(lengths_below(size)))
    valid = (cut and oracle.accepts(cut.reindexed(size, (range(tie.size(cut)),))) for cut in smaller)
    axes = [member for member in tie.members if isinstance(member, Axis)]
    if axes and holds(tie, oracle) and any(valid):
        tied = ", ".join(f"dim {dim} of {name}" for name, dim in axes[1:])
        yield f"needs dim {axes[0].dim} of at least {size:,} in {axes[0].tensor}" + (tied and f" (tied to {tied})")


def _confirm(oracle: Oracle, plan: Plan) -> bool:
    """Whether the best fails in a new process too: earlier tries may have spoilt the kernel's state or its heap.

    If not, the search is wound back, in ever longer steps, to a draft that does.
    """
    found, step = oracle.best, 1
    while True:
        with Pool(plan, executor=Prober) as fresh:
            verdict = fresh.verdict(oracle.probe(oracle.best, "fails"))
        if kind_of(verdict) == kind_of(oracle.verdict):
            oracle.verdict = verdict
            return oracle.best is found
        if not oracle.earlier:
            raise UsageError(f"the failure comes and goes, so it cannot be reduced ({oracle.verdict.reason})")
        oracle.best = oracle.earlier[-min(step, len(oracle.earlier))]
        del oracle.earlier[-step:]
        step *= 2


def _with_outcome(oracle: Oracle, with_values: bool) -> Case:
    probe = oracle.probe(oracle.best, "fails")
    answer = oracle.ask(oracle.best, "expects" if with_values else "accepts")
    outcome = answer.record.outcome if isinstance(answer, Acceptance) and answer.record else None
    return dataclasses.replace(
        probe, record=replace(probe.record, outcome=None if outcome and outcome.unfinished else outcome)
    )
