"""Stress-testing one op: sharing its time among its recorded calls and the families, and collecting what they find.

A *family* is one way to derive calls from a recorded one, such as changing its sizes. Each derived call is an *attempt*
(`VariantToTry`). It counts as a *try* if the *reference*, a trusted function, accepts it, so that the kernel is judged
on it. A *fault* is a wrong value, a write outside a buffer, a crash or a hang. A *limit* is a try on which the kernel
raises an exception.

Recorded calls are of one *kind* if they differ only in their sizes, numbers and values. A *task* runs one family on one
call of a kind. The task that has had the least work so far goes next. Work is counted in calls and elements, and not in
seconds, so that a seed always gives the same order. A task's `start` is the amount of work after which it begins.

A *job* is a function of one case. A `JobRunner` runs it in the process that has imported the kernel, and returns a
`WorkerDeath` if that process crashed or hung.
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
    investigate,
    is_fault,
    marked_as_caused_by_earlier_calls,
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


# `repeat` makes sequences of calls. It goes first, since a kernel that keeps state between calls would also fail in the
# other families, and they would name the wrong cause.
_FAMILIES = {
    "repeat": Family(repeat.attempts, share=1),
    "sizes": Family(sizes.attempts, share=4),
    "values": Family(values.attempts, share=2),
    "layout": Family(layout.attempts, share=1.5),
    "memory": Family(memory.attempts, share=1),
    "ignored": Family(ignored.attempts, share=2),
    "grad": Family(grad.attempts, share=1.5),
}
_WORK_BETWEEN_KINDS = 8  # Each kind of call starts later than the one before, by this much work.
# If each new shape has to be compiled, other shapes are tried only after this much work on the recorded ones.
_WORK_BEFORE_OTHER_SHAPES = 30
_ATTEMPTS_REMEMBERED = 16
_SHORTEST_HANG_SECONDS = 10
_HANG_FACTOR = 10  # A call hangs if it takes this many times as long as the recorded one did, compiling included.
_KEEPS_STATE_MESSAGE = "the kernel's results depend on earlier calls, so see the family repeat"


class _NothingMoreToLearn(Exception):
    """The signal to end an op's test, because a recorded call fails, or the kernel leaves its process hanging."""


@dataclass
class OpStressTest:
    """The stress test of one op. `cases` are the op's recorded calls, and `on_try` is called after each try."""

    cases: Sequence[Case]
    job_runner: JobRunner
    settings: StressSettings
    on_try: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        op = self.cases[0].op
        self._results = {name: FamilyResult(op, name) for name in FAMILY_NAMES if name in self.settings.families}
        self._budget = TimeBudget(self.settings.budget)
        self._tasks = TaskQueue(self._budget)
        self._unfinished_task_counts: Counter[str] = Counter()  # by family
        self._has_reference = False
        self._recent_attempts: deque[tuple[StressedCall, VariantToTry]] = deque(maxlen=_ATTEMPTS_REMEMBERED)

    def run(self) -> list[FamilyResult]:
        """Make tries until there are no more, or the time is up. Return the result of each family."""
        kinds = sort_into_kinds(self.cases)
        for number, (first, *others) in enumerate(kinds):
            self._add_kind(first, start=number * _WORK_BETWEEN_KINDS)
            after_all_kinds = (len(kinds) + number) * _WORK_BETWEEN_KINDS
            self._tasks.add(self._judge_others(others, after_all_kinds), start=number * _WORK_BETWEEN_KINDS + 1)
        try:
            with np.errstate(all="ignore"):  # Derived values overflow and underflow on purpose.
                while self._tasks.run_one_step():
                    self._report_late_failures()
        except OutOfTime:
            for name, result in self._results.items():
                result.is_finished = result.fault is not None or not self._unfinished_task_counts[name]
        except _NothingMoreToLearn:
            pass
        with suppress(_NothingMoreToLearn):
            self._report_late_failures()
        if any(result.fault for result in self._results.values()):
            self.job_runner.restart()  # The kernel may have damaged its process.
        return list(self._results.values())

    def _add_preparation(self, prepare: Callable[[], None], start: float) -> None:
        """Add a task that calls `prepare`, which adds the families' tasks. Until then, no family counts as finished."""

        def steps() -> Iterator[None]:
            prepare()
            self._unfinished_task_counts.subtract(self._results.keys())
            yield

        self._unfinished_task_counts.update(self._results.keys())
        self._tasks.add(steps(), start)

    def _add_kind(self, case: Case, start: float) -> None:
        """Add a task that begins the stress test of this case, as the example of its kind."""
        self._add_preparation(partial(self._begin_kind, case, start), start)

    def _begin_kind(self, case: Case, start: float) -> None:
        """Judge a recorded case. If it passes, add a task for each family."""
        verdict, seconds = self._judge_recorded(case)
        # The cause "random" means that the op draws random numbers, so that its values could not be compared.
        can_be_stressed = verdict.passed or verdict.cause == "random"
        try:
            runner = self._make_runner(self._with_all_rows(case), seconds) if can_be_stressed else None
        except Unsupported as reason:
            self._note_untried(Verdict("skipped", str(reason)))
            return
        if runner is None:
            self._note_untried(Verdict("skipped", "the reference refuses the call") if can_be_stressed else verdict)
        # A new shape is slow if it has to be compiled, so the recorded shapes are tried first.
        elif runner.compiles_for_each_shape and runner.has_reference:
            self._add_families(runner, start, with_sizes=False)
            later = start + _WORK_BEFORE_OTHER_SHAPES
            self._add_preparation(partial(self._add_families, runner, later), later)
        else:
            self._add_families(runner, start)

    def _with_all_rows(self, case: Case) -> Case:
        """Return a passing case in a form in which every tensor has values in all its rows.

        A case may store only the rows of a large tensor that the call touches. Such a tensor is cut down to about those
        rows. Raises `Unsupported` if that cannot be done, or if it changes the call's results.
        """
        whole = with_all_rows_stored(case)
        if whole is not case and self._replay(whole).verdict.fails_the_command():
            raise Unsupported("the call gives other results once the rows that it does not touch are cut away")
        return whole

    def _add_families(self, runner: VariantRunner, start: float, with_sizes: bool = True) -> None:
        """Add a task for each family on the runner's case. Without `with_sizes`, the tasks keep the recorded shapes."""
        try:
            # This asks the reference which sizes and values of the call may change.
            call = study_call(runner, self.cases, with_sizes)
        except (Unsupported, CaseError) as error:
            self._note_untried(Verdict("skipped", str(error), cause="unreadable"))
            return
        for number, (name, family) in enumerate(_FAMILIES.items()):
            if name in self._results and (with_sizes or name != "sizes"):
                attempts = family.attempts(call, np.random.default_rng([self.settings.seed, number]))
                self._unfinished_task_counts[name] += 1
                self._tasks.add(self._run_family(name, call, attempts), start, family.share)

    def _note_untried(self, why: Verdict) -> None:
        for result in self._results.values():
            # The user could remove the reason, so the run fails under `--strict`.
            result.note_untried(why, fails_strict_mode=True)

    def _judge_others(self, cases: list[Case], start: float) -> Iterator[None]:
        """Judge the remaining cases of a kind, one in each step.

        Without a reference, no other sizes can be derived. These cases then have the only other sizes, so each of them
        is stress-tested too.
        """
        for number, case in enumerate(cases):
            if self._has_reference:
                self._judge_recorded(case)
            else:
                self._add_kind(case, start + number * _WORK_BETWEEN_KINDS)
            yield

    def _judge_recorded(self, case: Case) -> tuple[Verdict, float]:
        """Return the verdict on a recorded case, and its seconds. Raises `_NothingMoreToLearn` if it fails."""
        if self._budget.seconds_left < 0:
            raise OutOfTime
        verdict, seconds = self._replay(case)
        self._budget.start()  # Starting the first worker does not count.
        self._budget.count_job(sum(tensor.cut_to_touched_rows.count for tensor in case.record.tensors.values()))
        if verdict.fails_the_command() and verdict.cause != "timeout" and self.job_runner.can_restart:
            verdict, seconds = self._replay_in_new_process(case, verdict)
        if verdict.fails_the_command():
            self._report_recorded_failure(case, verdict, seconds)
        if verdict.needs_user_action:
            self._note_untried(verdict)
        return verdict, seconds

    def _replay(self, case: Case) -> TimedVerdict:
        result = self.job_runner.run(JobRequest(judge_recorded, case, calls_kernel=True))
        return TimedVerdict(verdict_on_death(result)) if isinstance(result, WorkerDeath) else result

    def _replay_in_new_process(self, case: Case, failure: Verdict) -> TimedVerdict:
        """Replay a failed case in a new process.

        If it gave wrong values before and passes now, that is noted as a fault which earlier calls caused.
        """
        self.job_runner.restart()
        result = self._replay(case)
        if failure.status == "fail" and not result.verdict.fails_the_command():
            self._note_fault(
                self._result_for_faults_of_earlier_calls, marked_as_caused_by_earlier_calls(Fault(failure, case))
            )
        return result

    @property
    def _result_for_faults_of_earlier_calls(self) -> FamilyResult:
        """The result of the family `repeat`, or that of the first family if `repeat` does not run."""
        return self._results.get("repeat") or next(iter(self._results.values()))

    def _report_late_failures(self) -> None:
        """Report the crashes and hangs that a call of the kernel caused, but that happened only during a later job."""
        for failure in self.job_runner.take_late_failures():
            result, verdict = self._result_for_faults_of_earlier_calls, failure.verdict
            if not failure.is_confirmed or failure.case.op != result.op:
                result.note_warning(f"not confirmed: once, the kernel of {failure.case.op} {verdict.reason}")
                continue
            self._note_fault(result, marked_as_caused_by_earlier_calls(Fault(verdict, failure.case)))
            if verdict.cause == "timeout":  # Each further try might wait as long.
                for each_result in self._results.values():
                    each_result.stop(Verdict("ran", "the kernel leaves its process hanging, so no more was tried"))
                raise _NothingMoreToLearn

    def _report_recorded_failure(self, case: Case, verdict: Verdict, seconds: float) -> None:
        """Make a recorded case's failure the fault of each family that has none, and raise `_NothingMoreToLearn`."""
        fault = Fault(verdict, case)
        with suppress(OutOfTime, Unsupported, CaseError):
            can_be_reduced = is_fault(verdict) and verdict.cause != "timeout"
            if can_be_reduced and (runner := self._make_runner(with_all_rows_stored(case), seconds)):
                call = study_call(runner, self.cases)
                # The case can be made smaller only if it has `dimensions`, which are sets of sizes that can change.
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
        """Return an object that runs changed copies of the case, or None if the reference raises for that case."""
        options = self.job_runner.options
        # A case from a hand-written JSON suite has no values. They are in the golden folder, which has the suite's
        # saved inputs and expected outputs.
        if options.golden_folder and case.in_suite:
            case = with_golden(case, options.golden_folder)
        setup = self.job_runner.run(JobRequest(find_setup, case, calls_kernel=False))
        if setup is None or isinstance(setup, WorkerDeath):
            return None
        self._has_reference = setup.reference_result_form is not None
        time_limit = min(options.timeout, max(_SHORTEST_HANG_SECONDS, _HANG_FACTOR * seconds_of_recorded_call))
        return VariantRunner(case, setup, self.job_runner, self._budget, time_limit)

    def _run_family(self, name: str, call: StressedCall, attempts: Attempts) -> Iterator[None]:
        """Judge a family's attempts, one in each step. None among them means that the step gave no attempt."""
        result = self._results[name]
        try:
            while result.needs_more_tries:
                attempt = next(attempts)
                if attempt:
                    self._try(result, call, attempt)
                yield
        except StopIteration:
            pass
        except NothingToTry as reason:
            result.note_untried(Verdict("skipped", f"not tried: {reason}"), reason.fails_strict_mode)
        self._unfinished_task_counts[name] -= 1

    def _try(self, result: FamilyResult, call: StressedCall, attempt: VariantToTry) -> None:
        """Judge the kernel on one attempt, and note the verdict in the family's result."""
        verdict = call.judge(attempt)
        # An attempt that checks gradients leaves a wrong forward result to the other families, if any of them runs.
        is_forward_failure = attempt.checks_gradients and not verdict.is_in_backward and verdict.status == "fail"
        if verdict.status == "skipped" or (is_forward_failure and len(self._results) > 1):
            return
        # The attempt put a buffer beside protected memory, a *fence*. The kernel has already accepted the same call
        # without the fence, so the fence is the cause of the error.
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
        elif fault := investigate(call, attempt, self._recent_attempts):
            self._note_fault(result, fault)
        self._recent_attempts.append((call, attempt))

    def _note_limit(self, result: FamilyResult, call: StressedCall, attempt: VariantToTry, verdict: Verdict) -> None:
        description = attempt.what_is_unusual or describe_new_sizes(call, attempt.variant) or "the call"
        # One limit is kept for each line of code that raised an exception.
        result.limits.setdefault(verdict.crash_or_exception, f"{description}: {verdict.reason}")

    def _note_fault(self, result: FamilyResult, fault: Fault) -> None:
        """Store the fault in the family's result, and restart the kernel's process, which it may have damaged.

        A fault that earlier calls caused is stored in the result of the family `repeat`, which tests for such faults.
        """
        repeat_result = self._results.get("repeat", result)
        if fault.depends_on_earlier_calls and repeat_result is not result:
            result.stop(Verdict("ran", _KEEPS_STATE_MESSAGE))
            result = repeat_result
        if result.fault is None or not fault.depends_on_earlier_calls:
            result.fault = fault
        self.job_runner.restart()
