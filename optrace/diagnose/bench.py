"""Timing cases in a worker process, and weighting the times by how often each case was called."""

import inspect
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from optrace.model.errors import CaseError, Unsupported
from optrace.model.protocols import Function
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.invocation import Invocation, Raised
from optrace.replay.checking import observation
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.plan import Plan
from optrace.replay.trial import Stage, Trial
from optrace.runtime import adapters
from optrace.runtime.flatten import ArgumentWalk
from optrace.store.case import Case

_WARM_UP = 2  # calls, after the two that judge the result and look for changed inputs
_FEWEST, _MOST = 5, 200  # timed calls


class Timing(NamedTuple):
    """Seconds for one call. `spread` is the distance between the quartiles."""

    median: float
    spread: float
    samples: int


@dataclass(repr=False)
class Timed(Verdict):
    """A verdict, with the times of an implementation that ran to its end."""

    ours: Timing | None = None
    theirs: Timing | None = None


class Bencher(Executor):
    """Judges each case first, since the speed of a wrong kernel is of no use."""

    def __init__(self, plan: Plan, enter: Callable[[Stage], None], seconds: float) -> None:
        super().__init__(plan, enter)
        self._seconds = seconds

    def verdict(self, case: Case) -> Verdict:
        verdict = super().verdict(case)
        if verdict.status in ("error", "skipped") or verdict.cause == "overrun":
            return verdict
        timed = Timed(verdict.status, verdict.reason, verdict.metrics, verdict.cause)
        try:
            timed.ours, timed.theirs = _TimeTrial(**vars(self.trial(case))).timings(self._seconds)
        except Raised as error:
            return Verdict("error", f"on a repeated call: {error}").of(case)
        except (Unsupported, CaseError) as error:
            return Verdict("skipped", str(error)).of(case)
        return timed.of(case)


class _TimeTrial(Trial):
    def timings(self, seconds: float) -> tuple[Timing, Timing | None]:
        ours = self._timing(self.implementation, Stage.RUNNING, seconds, self.plan.compile)
        if self.reference is None or self.reference.is_builtin:
            return ours, None
        try:
            return ours, self._timing(self.reference, Stage.REFERENCE, seconds, False)
        except Raised as error:
            raise Unsupported(f"the reference refuses the input: {error}") from error

    def _timing(self, implementation: Implementation, stage: Stage, seconds: float, compiles: bool) -> Timing:
        invocation = self._fresh(implementation)
        function = self._compiled(invocation) if compiles else implementation.function
        self.enter(Stage.COMPILING if compiles else stage)
        is_spoilt = _spoils_arguments(invocation, function)
        times, deadline = list[float](), perf_counter() + seconds
        while len(times) < _WARM_UP + (_MOST if perf_counter() < deadline else _FEWEST):
            invocation = self._fresh(implementation) if is_spoilt else invocation
            self.enter(stage)
            times.append(_seconds(invocation, function))
        self.enter(Stage.PREPARING)
        low, median, high = statistics.quantiles(times[_WARM_UP:], method="inclusive")
        return Timing(median, high - low, len(times) - _WARM_UP)

    def _fresh(self, implementation: Implementation) -> Invocation:
        self.enter(Stage.PREPARING)
        return Invocation(self.case, implementation, self.plan.device)


def _spoils_arguments(invocation: Invocation, function: Function) -> bool:
    """Makes one call, and tells whether a second would find its arguments otherwise: changed, or donated."""
    before = ArgumentWalk().keys([invocation.args, invocation.kwargs])
    changed = invocation.observe(function).changed
    return (
        any(t.role == "scratch" or (name in changed and t.role != "out") for name, t in invocation.tensors.items())
        or any(observation.of_tensor(live, False).missing for live in invocation.live.values())
        or ArgumentWalk().keys([invocation.args, invocation.kwargs]) != before
    )


def _seconds(invocation: Invocation, function: Function) -> float:
    """From an idle device to an idle device."""
    args, kwargs, tensors = invocation.args, invocation.kwargs, invocation.tensors
    on_devices = {tensors[name].device: live for name, live in invocation.live.items() if tensors[name].device != "cpu"}
    with invocation.running():
        _wait(invocation.live.values())
        start = perf_counter()
        result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            import asyncio  # slow to import

            result = asyncio.run(result)
        _wait([result, *on_devices.values()])
        return perf_counter() - start


def _wait(values: Iterable[Any]) -> None:
    walk = ArgumentWalk()
    walk.keys(values)
    for tensor in walk.tensors:
        if adapter := adapters.adapter_of(type(tensor)):
            adapter.sync(tensor)


@dataclass
class Cost:
    """What one case costs the recorded program."""

    verdict: Verdict
    calls: int

    @property
    def ours(self) -> Timing | None:
        return self.verdict.ours if isinstance(self.verdict, Timed) else None

    @property
    def theirs(self) -> Timing | None:
        return self.verdict.theirs if isinstance(self.verdict, Timed) else None


def total(costs: Iterable[Cost]) -> float:
    return sum(cost.calls * cost.ours.median for cost in costs if cost.ours)


def speed_up(costs: Iterable[Cost]) -> float | None:
    """Over the cases that both sides ran and that did not fail, so that like is set against like."""
    both = [cost for cost in costs if cost.verdict.status != "fail" and cost.theirs]
    return sum(cost.calls * cost.theirs.median for cost in both if cost.theirs) / total(both) if both else None


def by_op(costs: Iterable[Cost]) -> dict[str, list[Cost]]:
    """The dearest op first, and within each op the dearest case."""
    ops = defaultdict[str, list[Cost]](list)
    for cost in sorted(costs, key=lambda cost: -total([cost])):
        ops[cost.verdict.op].append(cost)
    return dict(sorted(ops.items(), key=lambda item: -total(item[1])))
