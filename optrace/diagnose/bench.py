"""Timing kernels on cases, and weighting the times by how often each case was called.

A `Plan` holds the user's options for replay. A `Trial` holds one case with its kernel and its reference, and its
`monitor` tells the parent process what the worker is doing, so that a crash can be blamed on the right code. An
`Invocation` holds the arguments that were built for one call.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee
from time import perf_counter
from typing import Any, NamedTuple

from optrace.model.errors import CaseError, Unsupported
from optrace.model.protocols import Function
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.calling.invocation import Invocation, await_if_async
from optrace.replay.calling.observing import observe_tensor
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.monitor import Stage
from optrace.replay.plan import Plan
from optrace.replay.reference import ReferenceRefuses
from optrace.replay.second_opinion import SecondOpinions
from optrace.replay.trial import Trial, compile_function
from optrace.replay.workers.death import Death
from optrace.replay.workers.pool import Pool
from optrace.runtime import adapters
from optrace.runtime.flatten import ArgumentWalk
from optrace.store.case import Case

_WARM_UP_CALLS = 2  # These follow the call that is judged and the call that shows whether arguments are changed.
_FEWEST_TIMED_CALLS = 5
_MOST_TIMED_CALLS = 200


class Timing(NamedTuple):
    """The seconds that one call takes. `spread` is the distance between the quartiles."""

    median: float
    spread: float
    samples: int


@dataclass
class TimedCase:
    """The verdict on a case, the times that could be measured, and how often the recorded program made the call."""

    verdict: Verdict
    kernel: Timing | None = None
    reference: Timing | None = None
    calls: int = 1

    @property
    def total_seconds(self) -> float:
        """The time that the kernel would take for all the program's calls, or 0 if it was not timed."""
        return self.calls * self.kernel.median if self.kernel else 0.0


def time_cases(
    plan: Plan, cases: Iterable[Case], case_count: int, seconds: float, call_counts: Mapping[str, int]
) -> Iterator[TimedCase]:
    """Judge each case in a worker, and time it there for about `seconds`. `call_counts` is by case id."""
    to_run, to_review = tee(cases)
    with Pool(plan, reports_idle_deaths=True) as pool:
        # After a crash or an exception, this runs the case again in a new process, since an earlier case may be why.
        second_opinions = SecondOpinions(plan, pool)
        for result in pool.run_all(partial(_judge_and_time, seconds), to_run, case_count):
            case = next(to_review)
            if isinstance(result, Death):
                timed = TimedCase(second_opinions.review(case, result, revises_earlier=True))
            else:
                timed = replace(result, verdict=second_opinions.review(case, result.verdict, revises_earlier=True))
            timed.calls = call_counts.get(case.id) or 1
            yield timed


def _judge_and_time(seconds: float, executor: Executor, case: Case) -> TimedCase:
    """Judge the case, and then time it, unless the kernel raised, was skipped or overran a buffer."""
    verdict = executor.judge(case)
    if verdict.status in ("error", "skipped") or verdict.cause == "overrun":
        return TimedCase(verdict)
    try:
        trial = executor.trial(case)
        kernel = _time(trial, trial.kernel, Stage.RUNNING, seconds, compiles=trial.plan.compile)
        return TimedCase(verdict, kernel, _time_reference(trial, seconds))
    except FunctionRaised as error:
        return TimedCase(Verdict("error", f"on a repeated call: {error}").for_case(case))
    except (Unsupported, CaseError) as error:
        return TimedCase(executor.verdict_on_unjudged(case, error).for_case(case))


def _time_reference(trial: Trial, seconds: float) -> Timing | None:
    """Time the user's reference. Return None if there is no reference, or if it is a framework's built-in op."""
    implementation = trial.reference.implementation if trial.reference else None
    if implementation is None or implementation.is_builtin:
        return None
    try:
        return _time(trial, implementation, Stage.REFERENCE, seconds, compiles=False)
    except FunctionRaised as error:
        raise ReferenceRefuses(error) from error


def _time(trial: Trial, implementation: Implementation, stage: Stage, seconds: float, compiles: bool) -> Timing:
    """Call the kernel or the reference over and over for about `seconds`, and return the time of one call."""

    def build_arguments() -> Invocation:
        trial.monitor.enter(Stage.PREPARING)
        return Invocation(trial.case, implementation, trial.plan.device, trial.monitor)

    invocation = build_arguments()
    function = compile_function(implementation.function, invocation.frameworks) if compiles else implementation.function
    trial.monitor.enter(Stage.COMPILING if compiles else stage)
    needs_fresh_arguments = _call_alters_arguments(invocation, function)

    times: list[float] = []
    deadline = perf_counter() + seconds
    while _needs_more_calls(len(times) - _WARM_UP_CALLS, deadline):
        if needs_fresh_arguments:
            invocation = build_arguments()
        trial.monitor.enter(stage)
        times.append(_time_one_call(invocation, function))
    trial.monitor.enter(Stage.PREPARING)

    samples = times[_WARM_UP_CALLS:]
    lower_quartile, median, upper_quartile = statistics.quantiles(samples, method="inclusive")
    return Timing(median, upper_quartile - lower_quartile, len(samples))


def _needs_more_calls(timed_calls: int, deadline: float) -> bool:
    return timed_calls < (_MOST_TIMED_CALLS if perf_counter() < deadline else _FEWEST_TIMED_CALLS)


def _call_alters_arguments(invocation: Invocation, function: Function) -> bool:
    """Make one call, and return whether a second call would find other arguments than the first did."""
    structure_before = _summarise_arguments(invocation)
    changed = invocation.observe(function).changed
    for name, tensor in invocation.tensors.items():
        was_overwritten = tensor.role == "scratch" or (name in changed and tensor.role != "out")
        was_freed = observe_tensor(invocation.live[name]).why_missing is not None  # as when JAX donates a buffer
        if was_overwritten or was_freed:
            return True
    return _summarise_arguments(invocation) != structure_before


def _summarise_arguments(invocation: Invocation) -> object:
    """Return a summary of the arguments that can be compared. It has everything but the values of tensors."""
    return ArgumentWalk().keys([invocation.args, invocation.kwargs])


def _time_one_call(invocation: Invocation, function: Function) -> float:
    """Return the seconds from when the devices are idle until they are idle again."""
    one_tensor_per_device = {invocation.tensors[name].device: live for name, live in invocation.live.items()}
    one_tensor_per_device.pop("cpu", None)
    args, kwargs = invocation.args, invocation.kwargs
    with invocation.running():
        _wait_for_devices(invocation.live.values())
        start = perf_counter()
        result = await_if_async(function(*args, **kwargs))
        _wait_for_devices([result, *one_tensor_per_device.values()])
        return perf_counter() - start


def _wait_for_devices(values: Iterable[Any]) -> None:
    """Wait until the devices of all tensors in these nested values have finished their work."""
    walk = ArgumentWalk()
    walk.keys(values)  # This collects the tensors in `walk.tensors`.
    for tensor in walk.tensors:
        if adapter := adapters.adapter_of(type(tensor)):
            adapter.sync(tensor)


def total_seconds(cases: Iterable[TimedCase]) -> float:
    return sum(case.total_seconds for case in cases)


def speed_up(cases: Iterable[TimedCase]) -> float | None:
    """Return the reference's time over the kernel's, on the cases where both were timed and the kernel passed."""
    kernel_seconds = reference_seconds = 0.0
    for case in cases:
        if case.reference and case.verdict.passed:
            kernel_seconds += case.total_seconds
            reference_seconds += case.calls * case.reference.median
    return reference_seconds / kernel_seconds if kernel_seconds else None


def slowest_first(cases: Iterable[TimedCase]) -> list[TimedCase]:
    return sorted(cases, key=lambda case: -case.total_seconds)


def group_by_op(cases: Iterable[TimedCase]) -> dict[str, list[TimedCase]]:
    """Group the cases by op. The op that takes the most time in all comes first, as does its slowest case."""
    by_op: dict[str, list[TimedCase]] = defaultdict(list)
    for case in slowest_first(cases):
        by_op[case.verdict.op].append(case)
    ops = sorted(by_op, key=lambda op: -total_seconds(by_op[op]))
    return {op: by_op[op] for op in ops}
