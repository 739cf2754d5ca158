"""Stressing one op: sharing its time among its kinds of call and the families, and collecting what they find.

A *family* is a source of attempts, and a `VariantToTry` is a derived call. A `StressedCall` is one recorded call with
what is known about it. A *fault* is a wrong value, an overrun, a crash or a hang. A *limit* is a valid call on which
the kernel raises. A `WorkerDeath` stands in place of the result of a job whose process crashed or hung.

A *task* is one family on one subject. The task that has had the least work so far goes next. Work is counted in calls
and elements, and not in seconds, so that a seed always gives the same order.

Calls of one *kind* differ only in their sizes, numbers and values. A `VariantRunner` runs changed copies of one call. A
`JobRunner` runs a *job*, which is a function of one case, in the process that has the kernel. A `FamilyResult` counts
one family's tries, and holds what they found.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from optrace.diagnose.reduce.state import OutOfTime
from optrace.diagnose.stress.attempt import Attempts, NothingToTry, VariantToTry
from optrace.diagnose.stress.families import grad, ignored, layout, memory, repeat, sizes, values
from optrace.diagnose.stress.faults import (
    Fault,
    describe_new_sizes,
    fault_of_earlier_calls,
    investigate,
    is_fault,
    reduce_failure,
)
from optrace.diagnose.stress.jobs.asking import find_setup
from optrace.diagnose.stress.jobs.damage import JobRequest, verdict_on_death
from optrace.diagnose.stress.jobs.judging import TimedVerdict, judge_recorded
from optrace.diagnose.stress.jobs.runner import JobRunner
from optrace.diagnose.stress.kinds import sort_into_kinds
from optrace.diagnose.stress.results import FamilyResult
from optrace.diagnose.stress.scheduling import TaskQueue, TimeBudget
from optrace.diagnose.stress.settings import FAMILY_NAMES, StressSettings
from optrace.diagnose.stress.stressed_call import StressedCall
from optrace.diagnose.stress.study.inputs import study_call
from optrace.diagnose.stress.variant_runner import VariantRunner
from optrace.diagnose.variants.pools import with_all_rows_stored
from optrace.formats.golden import with_golden
from optrace.model.errors import CaseError, Unsupported
from optrace.replay.checking.verdict import Verdict
from optrace.replay.workers.death import WorkerDeath
from optrace.store.case import Case


class Family(NamedTuple):
    """A source of attempts. Its `share` of the work is relative to the other families' shares."""

    attempts: Callable[[StressedCall, Generator], Attempts]
    share: float


# `repeat` goes first, since a kernel that keeps state would fail in the other families for no reason of theirs.
_FAMILIES = {
    "repeat": Family(repeat.attempts, 1),
    "sizes": Family(sizes.attempts, 4),
    "values": Family(values.attempts, 2),
    "layout": Family(layout.attempts, 1.5),
    "memory": Family(memory.attempts, 1),
    "ignored": Family(ignored.attempts, 2),
    "grad": Family(grad.attempts, 1.5),
}
_HEAD_START = 8  # the work, at a share of 1, by which each kind of call starts later than the one before
_HEAD_START_OF_RECORDED_SHAPES = 30  # where each new shape has to be compiled
_ATTEMPTS_REMEMBERED = 16
_SHORTEST_HANG_SECONDS = 10
_HANG_FACTOR = 10  # A call hangs if it takes this many times as long as the recorded one did, compiling included.
_KEEPS_STATE = "the kernel's results depend on earlier calls, so see the family repeat"


class _NothingMoreToLearn(Exception):
    """Ends the test of an op whose recorded call fails, or whose kernel leaves later jobs hanging."""


@dataclass
class OpStressTest:
    """The stress test of one op, whose cases these are."""

    cases: Sequence[Case]
    job_runner: JobRunner
    settings: StressSettings
    on_try: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        op = self.cases[0].op
        self._results = {name: FamilyResult(op, name) for name in FAMILY_NAMES if name in self.settings.families}
        self._budget = TimeBudget(self.settings.budget)
        self._tasks = TaskQueue(self._budget)
        self._open_tasks: Counter[str] = Counter()  # by family
        self._has_reference = False
        self._recent: deque[tuple[StressedCall, VariantToTry]] = deque(maxlen=_ATTEMPTS_REMEMBERED)

    def run(self) -> list[FamilyResult]:
        """Make tries until there are no more, or the time is up. Return the result of each family."""
        kinds = sort_into_kinds(self.cases)
        for number, (first, *others) in enumerate(kinds):
            self._add_kind(first, start=number * _HEAD_START)
            after_all_kinds = (len(kinds) + number) * _HEAD_START
            self._tasks.add(self._judge_others(others, after_all_kinds), start=number * _HEAD_START + 1)
        try:
            with np.errstate(all="ignore"):  # Derived values overflow and underflow on purpose.
                while self._tasks.run_one_step():
                    self._report_late_failures()
        except OutOfTime:
            for name, result in self._results.items():
                result.is_finished = result.fault is not None or not self._open_tasks[name]
        except _NothingMoreToLearn:
            pass
        with suppress(_NothingMoreToLearn):
            self._report_late_failures()
        if any(result.fault for result in self._results.values()):
            self.job_runner.restart()  # The kernel may have damaged its process.
        return list(self._results.values())

    def _add_preparation(self, prepare: Callable[[], None], start: float) -> None:
        """Add a task that adds the families' tasks. No family is finished until it has run."""

        def steps() -> Iterator[None]:
            prepare()
            self._open_tasks.subtract(self._results.keys())
            yield

        self._open_tasks.update(self._results.keys())
        self._tasks.add(steps(), start)

    def _add_kind(self, case: Case, start: float) -> None:
        self._add_preparation(partial(self._begin_kind, case, start), start)

    def _begin_kind(self, case: Case, start: float) -> None:
        """Judge a recorded case. If it passes, add a task for each family."""
        verdict, seconds = self._judge_recorded(case)
        is_sound = verdict.passed or verdict.cause == "random"
        try:
            runner = self._make_runner(self._with_whole_tensors(case), seconds) if is_sound else None
        except Unsupported as reason:
            self._note_untried(Verdict("skipped", str(reason)))
            return
        if runner is None:
            self._note_untried(Verdict("skipped", "the reference refuses the call") if is_sound else verdict)
        # A new shape is slow if it has to be compiled, so the recorded shapes are tried first.
        elif runner.compiles_for_each_shape and runner.has_reference:
            self._add_families(runner, start, with_sizes=False)
            later = start + _HEAD_START_OF_RECORDED_SHAPES
            self._add_preparation(partial(self._add_families, runner, later), later)
        else:
            self._add_families(runner, start)

    def _with_whole_tensors(self, case: Case) -> Case:
        """Return a case that passes, made small and whole if it keeps only some rows of a tensor.

        Raises `Unsupported` if that cannot be done, or if it changes the call's results.
        """
        whole = with_all_rows_stored(case)
        if whole is not case and self._replay(whole).verdict.fails_the_run():
            raise Unsupported("the call gives other results once the rows that it does not touch are cut away")
        return whole

    def _add_families(self, runner: VariantRunner, start: float, with_sizes: bool = True) -> None:
        try:
            # This asks the reference which sizes and values of the call may change.
            call = study_call(runner, self.cases, with_sizes)
        except (Unsupported, CaseError) as error:
            self._note_untried(Verdict("skipped", str(error), cause="unreadable"))
            return
        for number, (name, family) in enumerate(_FAMILIES.items()):
            if name in self._results and (with_sizes or name != "sizes"):
                attempts = family.attempts(call, np.random.default_rng([self.settings.seed, number]))
                self._open_tasks[name] += 1
                self._tasks.add(self._run_family(name, call, attempts), start, family.share)

    def _note_untried(self, why: Verdict) -> None:
        for result in self._results.values():
            # `fails_strict_mode` says that the user could have had this tried, so that `--strict` fails it.
            result.note_untried(why, fails_strict_mode=True)

    def _judge_others(self, cases: list[Case], start: float) -> Iterator[None]:
        """Judge the other cases of a kind. Without a reference, they are the only other sizes, so they are stressed."""
        for number, case in enumerate(cases):
            if self._has_reference:
                self._judge_recorded(case)
            else:
                self._add_kind(case, start + number * _HEAD_START)
            yield

    def _judge_recorded(self, case: Case) -> tuple[Verdict, float]:
        """Return the verdict on a recorded case, and its seconds. Raises `_NothingMoreToLearn` if it fails."""
        if self._budget.seconds_left < 0:
            raise OutOfTime
        verdict, seconds = self._replay(case)
        self._budget.start()  # Starting the first worker does not count.
        self._budget.count_job(sum(tensor.cut_to_touched_rows.count for tensor in case.record.tensors.values()))
        if verdict.fails_the_run() and verdict.cause != "timeout" and self.job_runner.can_restart:
            verdict, seconds = self._replay_in_new_process(case, verdict)
        if verdict.fails_the_run():
            self._report_recorded_failure(case, verdict, seconds)
        # A verdict is blocked if the kernel could not be judged, for a reason that the user has to remove.
        if verdict.needs_user_action:
            self._note_untried(verdict)
        return verdict, seconds

    def _replay(self, case: Case) -> TimedVerdict:
        result = self.job_runner.run(JobRequest(judge_recorded, case, calls_kernel=True))
        return TimedVerdict(verdict_on_death(result)) if isinstance(result, WorkerDeath) else result

    def _replay_in_new_process(self, case: Case, failure: Verdict) -> TimedVerdict:
        """Replay a case that has failed. If it passes alone, wrong values were still a fault, of earlier calls."""
        self.job_runner.restart()
        result = self._replay(case)
        if failure.status == "fail" and not result.verdict.fails_the_run():
            self._note_fault(self._result_for_sequences, fault_of_earlier_calls(Fault(failure, case)))
        return result

    @property
    def _result_for_sequences(self) -> FamilyResult:
        """The result that gets the faults which need earlier calls: that of `repeat`, or else of the first family."""
        return self._results.get("repeat") or next(iter(self._results.values()))

    def _report_late_failures(self) -> None:
        """Report the crashes and hangs that came in later jobs than the calls of the kernel that caused them."""
        for failure in self.job_runner.take_late_failures():
            result, verdict = self._result_for_sequences, failure.verdict
            if not failure.is_confirmed or failure.case.op != result.op:
                result.note_warning(f"not confirmed: once, the kernel of {failure.case.op} {verdict.reason}")
                continue
            self._note_fault(result, fault_of_earlier_calls(Fault(verdict, failure.case)))
            if verdict.cause == "timeout":  # Each further try might wait as long.
                for each_result in self._results.values():
                    each_result.stop(Verdict("ran", "the kernel leaves its process hanging, so no more was tried"))
                raise _NothingMoreToLearn

    def _report_recorded_failure(self, case: Case, verdict: Verdict, seconds: float) -> None:
        """Give the failure to each family that has found none, and raise `_NothingMoreToLearn`."""
        fault = Fault(verdict, case)
        with suppress(OutOfTime, Unsupported, CaseError):
            can_be_reduced = is_fault(verdict) and verdict.cause != "timeout"
            if can_be_reduced and (runner := self._make_runner(with_all_rows_stored(case), seconds)):
                call = study_call(runner, self.cases)
                # `valid_inputs.recorded_call` is the call as it was recorded. `dimensions` are its sets of sizes that
                # can change.
                attempt = VariantToTry(call.valid_inputs.recorded_call)
                if call.dimensions and is_fault(derived_verdict := call.judge(attempt)):
                    fault = reduce_failure(call, attempt, derived_verdict)
        fault.verdict.reason = f"a recorded call fails too: {fault.verdict.reason}"
        for result in self._results.values():
            if result.fault is None:
                result.tries += 1
                result.fault = fault
        raise _NothingMoreToLearn

    def _make_runner(self, case: Case, seconds_of_recorded_call: float) -> VariantRunner | None:
        """Return the means to run variants of a case that has been judged, or None if its reference refuses it."""
        options = self.job_runner.options
        # A case from a JSON suite has no values of its own. Its golden has them.
        if options.golden_folder and case.in_suite:
            case = with_golden(case, options.golden_folder)
        setup = self.job_runner.run(JobRequest(find_setup, case, calls_kernel=False))
        if setup is None or isinstance(setup, WorkerDeath):
            return None
        # `form` describes the reference's answer, so there is one only if there is a reference.
        self._has_reference = setup.reference_result_form is not None
        time_limit = min(options.timeout, max(_SHORTEST_HANG_SECONDS, _HANG_FACTOR * seconds_of_recorded_call))
        return VariantRunner(case, setup, self.job_runner, self._budget, time_limit)

    def _run_family(self, name: str, call: StressedCall, attempts: Attempts) -> Iterator[None]:
        result = self._results[name]
        try:
            while result.is_open:
                attempt = next(attempts)
                if attempt:
                    self._try(result, call, attempt)
                yield
        except StopIteration:
            pass
        except NothingToTry as reason:
            result.note_untried(Verdict("skipped", f"not tried: {reason}"), reason.fails_strict_mode)
        self._open_tasks[name] -= 1

    def _try(self, result: FamilyResult, call: StressedCall, attempt: VariantToTry) -> None:
        verdict = call.judge(attempt)
        # Another family reports a wrong result of the forward pass, if another one runs.
        is_forward_failure = attempt.checks_gradients and not verdict.is_in_backward and verdict.status == "fail"
        if verdict.status == "skipped" or (is_forward_failure and len(self._results) > 1):
            return
        # A fenced attempt puts a buffer beside protected memory. The kernel has already taken the same call without
        # that, so the fence is the cause of any error.
        if attempt.uses_protected_memory and verdict.status == "error":
            result.note_warning(f"not tried: a fenced call, because the fence caused an error: {verdict.reason}")
            return
        result.tries += 1
        self.on_try()
        if verdict.passed:
            result.passes += 1
        elif verdict.status == "ran":  # The kernel returned, but its values could not be compared.
            result.note_untried(verdict)
        elif verdict.status == "error":
            self._note_limit(result, call, attempt, verdict)
        # `investigate` confirms the failure in a new process, and makes its case smaller.
        elif fault := investigate(call, attempt, self._recent):
            self._note_fault(result, fault)
        self._recent.append((call, attempt))

    def _note_limit(self, result: FamilyResult, call: StressedCall, attempt: VariantToTry, verdict: Verdict) -> None:
        # `description` is words for what is special about the attempt, such as "x transposed".
        description = attempt.description or describe_new_sizes(call, attempt.variant) or "the call"
        # One limit is kept for each line that raised (`origin`).
        result.limits.setdefault(verdict.crash_or_exception, f"{description}: {verdict.reason}")

    def _note_fault(self, result: FamilyResult, fault: Fault) -> None:
        repeat_result = self._results.get("repeat", result)
        if fault.depends_on_earlier_calls and repeat_result is not result:
            result.stop(Verdict("ran", _KEEPS_STATE))
            result = repeat_result
        if result.fault is None or not fault.depends_on_earlier_calls:
            result.fault = fault
        self.job_runner.restart()
