"""Judging a kernel on cases as `optrace replay` does, and then timing it and its trusted reference on them.

Timed calls get other values than the recorded ones, so that a kernel cannot return stored results. An `InputVariation`
says which inputs change. If the kernel or the reference refuses those values, a variation that changes less is tried.
The *referee* is the process that draws the values and judges the results. A `TimedWork` is a case, and says whether a
call includes the backward pass. A `TimedCase` is the verdict on a case, with the times that were measured.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from optrace.diagnose.bench.checking import CallChecker, KernelAtFault
from optrace.diagnose.bench.drawing import NO_VARIATION, InputVariation
from optrace.diagnose.bench.measurement import Measurement
from optrace.diagnose.bench.processes import BenchProcesses, open_processes
from optrace.diagnose.bench.referee import CaseSetup, Referee
from optrace.diagnose.bench.results import TimedCase, kernel_seconds_for_speed_up
from optrace.diagnose.bench.service import ChildDied
from optrace.diagnose.bench.timer import CallFailed
from optrace.diagnose.bench.workload import TimedWork
from optrace.model.errors import CaseError, Unsupported
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.options import ReplayOptions
from optrace.replay.second_opinion import CrashReviewer
from optrace.replay.workers.pool import WorkerPool
from optrace.store.case import Case


def judge_cases(options: ReplayOptions, cases: Sequence[Case]) -> Iterator[Verdict]:
    """Yield replay's verdict on each case. A case that needs several processes gets the verdict `skipped`.

    A verdict that was already yielded may still be changed, if a later case shows that it was wrong.
    """
    # The pool is the worker process in which the cases are judged.
    with WorkerPool(options, reports_idle_deaths=True) as pool:
        # After a crash or an exception, this runs the case again in a new process, since an earlier case may be the
        # cause.
        crash_reviewer = CrashReviewer(options, pool)
        for case, result in zip(cases, pool.run_all(Executor.judge, cases, len(cases)), strict=True):
            yield crash_reviewer.review(case, result, revises_earlier=True)


def time_cases(
    options: ReplayOptions,
    cases: Sequence[Case],
    verdicts: Sequence[Verdict],
    seconds: float,
    call_counts: Mapping[str, int],
) -> Iterator[TimedCase]:
    """Time each case for about `seconds`.

    `verdicts` are those of `judge_cases`. `call_counts` says how often the recorded program made each call, by case id.
    """
    with open_processes(options) as processes:
        for case, verdict in zip(cases, verdicts, strict=True):
            # "ran" means that the values could not be checked. An "overrun" is a write outside the kernel's tensors.
            can_run = verdict.status in ("pass", "ran", "fail") and verdict.cause != "overrun"
            timed = _time_case(processes, case, verdict, seconds) if can_run else TimedCase(verdict)
            timed.call_count = call_counts.get(case.id) or 1
            timed.record = case.record
            yield timed


def _time_case(processes: BenchProcesses, case: Case, verdict: Verdict, seconds: float) -> TimedCase:
    """Time one case, on which replay gave `verdict`.

    If a timed call goes wrong, the result has no times. It then has the verdict on that call, unless `verdict` was
    already a failure.
    """
    try:
        # `set_up_in_child` and `run_in_child` run a method in the referee's process. `setup` has the case as it is to
        # be run, and says what kind of reference it has.
        setup = processes.referee.set_up_in_child(case, partial(Referee.inspect, case=case))
        has_backward = processes.options.requires_gradients and verdict.passed
        timed_work = TimedWork(setup.case, processes.kernel_timer.find_gradients(setup.case) if has_backward else None)
        return _CaseTimer(processes, setup, timed_work, verdict, seconds).run()
    except KernelAtFault as fault:
        processes.kernel_timer.restart()
        new_verdict = fault.verdict
    except ChildDied as died:  # A child process crashed or hung.
        new_verdict = died.death.verdict()
    except (Unsupported, CaseError) as error:
        new_verdict = Verdict("skipped", f"it could not be timed: {error}", cause="undecided")
    return TimedCase(verdict if verdict.fails_the_command() else new_verdict.for_case(case))


@dataclass
class _CaseTimer:
    """Times one case, with other values in as many inputs as possible. It adds notes to replay's `verdict`."""

    processes: BenchProcesses
    setup: CaseSetup
    timed_work: TimedWork
    verdict: Verdict
    seconds: float

    @property
    def _judges_calls(self) -> bool:
        return self.verdict.passed and self._could_cheat

    @property
    def _could_cheat(self) -> bool:
        """Whether a function of the user's is timed. Unlike a framework's own op, it might skip its work."""
        return bool(self.processes.options.kernel_modules) or self.setup.has_users_reference

    def run(self) -> TimedCase:
        referee, case = self.processes.referee, self.setup.case
        referee.set_up_in_child(case, partial(Referee.begin_case, timed_work=self.timed_work))
        is_worth_varying = self._could_cheat and self.verdict.status != "fail"
        variations = referee.run_in_child(case, Referee.list_variations) if is_worth_varying else []
        refusal = "none of its inputs can be given other values"
        for variation in variations:
            try:
                timed = self._measure(variation)
            except (Unsupported, ChildDied) as error:
                refusal = str(error)
                continue
            if variation != variations[0]:
                self.verdict.notes.append(f"{refusal}, so it was timed with {variation}")
            return timed
        return self._measure_on_recorded_values(refusal)

    def _measure_on_recorded_values(self, refusal: str) -> TimedCase:
        """Time calls that all have the same values. `refusal` says why no others could be used."""
        timed = self._measure(NO_VARIATION)
        # Without inputs, a result is a constant, which a kernel may rightly store and return again.
        tensors = self.setup.case.record.tensors.values()
        # A call does not read a tensor whose role is "out" or "scratch".
        has_inputs = any(tensor.count and tensor.role not in ("out", "scratch") for tensor in tensors)
        if has_inputs and self._judges_calls:
            timed.were_timed_calls_right = False
            self.verdict.notes.append(f"{refusal}, so every call had the recorded ones, which earns no speed-up")
        return timed

    def _measure(self, variation: InputVariation) -> TimedCase:
        """Time the case with one variation. Raises `Unsupported` if the kernel or the reference refuses its values."""
        kernel, reference = self.processes.kernel_timer, self.processes.reference_timer
        declarations = kernel.begin_case(self.timed_work)  # what the kernel's `@optrace.implements` asks for
        times_reference = self.setup.has_users_reference
        has_other_framework = (
            times_reference and reference.begin_case(self.timed_work).wanted_framework != declarations.wanted_framework
        )
        checker = CallChecker(
            self.processes, self.timed_work, declarations, variation, self.setup.has_reference, has_other_framework
        )
        try:
            timings = Measurement(checker, self._judges_calls, times_reference).run(self.seconds)
        except CallFailed as failure:
            if not kernel.has_run_other_cases:
                raise checker.explain_failure(failure) from failure
            kernel.restart()  # An earlier case may have damaged the process.
            return self._measure(variation)
        # A kernel earns no speed-up if it passed only by error thresholds that it has declared for itself.
        timed = TimedCase(self.verdict, *timings, were_timed_calls_right=not checker.needs_own_criteria)
        if self._judges_calls:
            self.verdict.notes += _notes_on(timed, checker)
        return timed


def _notes_on(timed: TimedCase, checker: CallChecker) -> Iterator[str]:
    """Yield what the user should know about the timed calls of a kernel that passed. `checker` has judged them."""
    if checker.variation != NO_VARIATION and not checker.has_reference:
        yield "its timed calls had other values than the recorded ones, and were not judged; pass --ref"
    # Criteria are thresholds for errors. A kernel may declare its own.
    if checker.needs_own_criteria:
        yield "it passes only by its own criteria, which earns no speed-up; accept them with --criteria"
    if checker.wrong_calls:
        yield "a few of its timed calls differed from the reference, and their times were left out; try optrace stress"
    # The speed-up is usually computed from the kernel's median time, but from its mean if that is much larger.
    if (
        timed.kernel_timing
        and timed.reference_timing
        and kernel_seconds_for_speed_up(timed.kernel_timing, timed.reference_timing) != timed.kernel_timing.median
    ):
        yield "it does much of its work in a few slow calls, or between calls, so its speed-up comes from its mean time"
