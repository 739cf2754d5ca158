"""Finding out whose fault it is when a process dies, or a function raises, in a worker that has run other code before.

The code that runs at that moment need not be the cause. An earlier kernel may have corrupted the heap, leaked memory,
or left a thread behind. So the case is tried again in a new process: alone, and then after the cases that came before
it.

*Trouble* is such a death or exception. A verdict's `crash_or_exception` identifies it, by the exit code or by the
exception's class and line, and is empty if there was none. A `WorkerDeath` is what the pool returns for a case whose
worker died or hung. Its `stage` is what the worker was doing then. A *worker* is a child process that runs kernels,
and the *pool* keeps the workers. A *job* is a function that a worker runs on a case, with the `Executor` that has
imported the user's modules. The *reference* is the trusted function with which a kernel is compared.
"""

import time
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from optrace.metrics.default.nudges import LARGE_NUDGES, SMALL_NUDGES
from optrace.model.errors import CaseError, Unsupported
from optrace.replay.checking.verdict import FAILURES, Verdict
from optrace.replay.executor import Executor
from optrace.replay.monitor import ProcessStage
from optrace.replay.options import ReplayOptions
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.pool import WorkerPool
from optrace.replay.workers.worker import Job
from optrace.store.case import Case

_CASES_REMEMBERED = 2048
_SECONDS_FOR_THREADS = 0.2  # A thread that a kernel left behind gets this long to show a fault.


class _JudgedCase(NamedTuple):
    case: Case
    verdict: Verdict


class CrashReviewer:
    """Reviews the result of each case that `pool` has run, in the order of the cases."""

    def __init__(self, options: ReplayOptions, pool: WorkerPool) -> None:
        self._options = options
        self._pool = pool
        self._earlier_cases: deque[_JudgedCase] = deque(maxlen=_CASES_REMEMBERED)
        # The kinds of trouble that came again when a case ran alone. Each kind is confirmed only once.
        self._troubles_confirmed_alone: set[Hashable] = set()
        self._troubles_traced_to_earlier_case: set[str] = set()

    def review(self, case: Case, result: Verdict | WorkerDeath, revises_earlier: bool) -> Verdict:
        """Return the verdict on a case, given what came back from the worker.

        With `revises_earlier`, the verdict on an earlier case that proves to be at fault is changed in place. Without
        it, the fault is reported on this case, with the name of the earlier one.
        """
        verdict = _as_verdict(result)
        if verdict.crash_or_exception:
            verdict = self._review_trouble(case, result, revises_earlier)
        if not verdict.crash_or_exception and verdict.cause != "overrun":
            # A write out of bounds (an overrun) or a crash ends its worker, so such a case cannot harm later ones.
            self._earlier_cases.append(_JudgedCase(case, verdict))
        return verdict

    def _review_trouble(self, case: Case, result: Verdict | WorkerDeath, revises_earlier: bool) -> Verdict:
        """Return the verdict on a case that met trouble. If other cases ran before it, it is first run again alone."""
        verdict = _as_verdict(result)
        # An exception's line tells where it arose. An exit code does not, so deaths are also told apart by their op.
        kind_of_trouble = (
            (case.op, verdict.crash_or_exception, verdict.status)
            if isinstance(result, WorkerDeath)
            else (verdict.crash_or_exception, verdict.status)
        )
        # A worker that died while it was idle died between cases, so this case cannot be the cause.
        ran_in_used_worker = bool(self._earlier_cases) or (
            isinstance(result, WorkerDeath) and result.stage is ProcessStage.IDLE
        )
        if ran_in_used_worker and kind_of_trouble not in self._troubles_confirmed_alone:
            result_alone = self._in_new_process(partial(_judge_after, []), case)
            if _trouble_in(result_alone) != _trouble_in(result):
                self._pool.replace_workers()
                return self._trace_to_earlier_case(case, result, _as_verdict(result_alone), revises_earlier)
            self._troubles_confirmed_alone.add(kind_of_trouble)
        if isinstance(result, WorkerDeath) and result.is_in_reference:
            return self._review_death_in_reference(result)
        return verdict

    def _review_death_in_reference(self, death: WorkerDeath) -> Verdict:
        """Return the verdict on a process that died in the reference. The kernel ran first, so it may be the cause."""
        result_without_kernel = self._in_new_process(partial(_run_references, [], death.stage), death.case)
        if not isinstance(result_without_kernel, WorkerDeath):
            reason = f"{death.describe()} after it returned; the reference, which was running then, is sound without it"
            return _as_failure(death, reason)
        # The case can be judged without the reference in float64.
        if result_without_kernel.stage is ProcessStage.REFERENCE_IN_DOUBLE:
            with WorkerPool(replace(self._options, allows_float64_runs=False)) as pool:
                return _as_verdict(pool.run(Executor.judge, death.case))
        return death.verdict()

    def _trace_to_earlier_case(
        self, case: Case, result: Verdict | WorkerDeath, result_alone: Verdict, revises_earlier: bool
    ) -> Verdict:
        """Return the verdict on a case that met trouble after other cases, but not when it ran alone."""
        trouble = _trouble_in(result)
        # There is no need to search if the cause has been found before, or if this case also fails when alone.
        if trouble in self._troubles_traced_to_earlier_case or result_alone.status in FAILURES:
            return result_alone
        suspects = self._find_cases_that_cause(case, trouble)
        if not suspects:
            was_idle = isinstance(result, WorkerDeath) and result.stage is ProcessStage.IDLE
            how = "but only after other cases, or by chance: it does not when it runs alone"
            return result_alone if was_idle else _as_failure(result, f"{_describe(result)}, {how}").for_case(case)

        earlier_cases = [judged.case for judged in suspects]
        # If the references bring the trouble back without any kernel, no kernel is to blame.
        if self._reproduces(trouble, partial(_run_references, earlier_cases, ProcessStage.RUNNING_REFERENCE), case):
            result_alone.notes.append(
                f"the reference of {suspects[-1].case.op} damages its process, so later cases ran again"
            )
            return result_alone
        self._troubles_traced_to_earlier_case.add(trouble)
        culprit = suspects[-1]
        # If both cases are of one op, a failure of this case already blames the right op.
        if culprit.case.op == case.op or not revises_earlier:
            how = f"but only after other cases, the last of which is {culprit.case}"
            return _as_failure(result, f"{_describe(result)}, {how}").for_case(case)
        reason = f"it damages its process: after it, {case}, which is sound alone, {_describe(result)}"
        _overwrite(culprit.verdict, _as_failure(result, reason))
        self._earlier_cases = deque(
            (judged for judged in self._earlier_cases if judged is not culprit), _CASES_REMEMBERED
        )
        return result_alone

    def _find_cases_that_cause(self, case: Case, trouble: str) -> list[_JudgedCase]:
        """Return earlier cases that bring the trouble back if they run before `case`, or [] if there are none.

        The last case in the list is needed for that: without it, the trouble does not come.
        """

        def trouble_comes_after(earlier: list[_JudgedCase]) -> bool:
            return self._reproduces(trouble, partial(_judge_after, [judged.case for judged in earlier]), case)

        all_earlier = list(self._earlier_cases)
        # Go back through more and more of the latest cases, until the trouble comes.
        length = 1
        while not trouble_comes_after(all_earlier[-length:]):
            if length >= len(all_earlier):
                return []
            length *= 4
        suspects = all_earlier[-length:]
        # Then find, by bisection, how many of those cases must run, counted from the first.
        too_few, enough = 0, len(suspects)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if trouble_comes_after(suspects[:middle]):
                enough = middle
            else:
                too_few = middle
        return suspects[:enough]

    def _reproduces(self, trouble: str, job: Job[Verdict], case: Case) -> bool:
        """Return whether running the job in a new process gives this same trouble."""
        return _trouble_in(self._in_new_process(job, case)) == trouble

    def _in_new_process(self, job: Job[Verdict], case: Case) -> Verdict | WorkerDeath:
        with WorkerPool(self._options) as pool:
            return pool.run(job, case)


def _judge_after(earlier_cases: list[Case], executor: Executor, case: Case) -> Verdict:
    """Run the earlier cases in this process, and then return the verdict on `case`."""
    for earlier in earlier_cases:
        executor.judge(earlier)
    verdict = executor.judge(case)
    if not verdict.crash_or_exception:
        time.sleep(_SECONDS_FOR_THREADS)
    return verdict


def _run_references(earlier_cases: list[Case], last_stage: ProcessStage, executor: Executor, case: Case) -> Verdict:
    """Run the references of the cases, and none of their kernels.

    They also run in float64 if `last_stage`, the last stage of judging to repeat, is `REFERENCE_IN_DOUBLE`.
    """
    verdict = Verdict("ran")
    for each_case in (*earlier_cases, case):
        try:
            trial = executor.set_up_trial(each_case)  # the case with its kernel and its reference; nothing has run yet
            reference = trial.reference
            if reference:
                reference.run()
            trial.run_reference_backward(in_double=last_stage is ProcessStage.REFERENCE_IN_DOUBLE)
            verdict = Verdict("ran")
        except (Unsupported, CaseError) as error:
            verdict = executor.verdict_on_unjudged(each_case, error)
            continue
        reference = reference or trial.float64_only_reference
        if reference and last_stage is ProcessStage.REFERENCE_IN_DOUBLE:
            with suppress(Unsupported):
                # Judging a case runs the reference on the unchanged inputs, and on randomly changed (nudged) copies.
                for nudge in (None, *SMALL_NUDGES, *LARGE_NUDGES):
                    reference.run_in_double(nudge)
    return verdict


def _as_verdict(result: Verdict | WorkerDeath) -> Verdict:
    return result.verdict() if isinstance(result, WorkerDeath) else result


def _trouble_in(result: Verdict | WorkerDeath) -> str:
    """Return a text that is equal for the same trouble. All deaths count as one: a bad heap can cause any signal."""
    if isinstance(result, WorkerDeath) and result.exit_code is not None:  # A worker that only hung has no exit code.
        return "death"
    return _as_verdict(result).crash_or_exception


def _describe(result: Verdict | WorkerDeath) -> str:
    return result.describe() if isinstance(result, WorkerDeath) else f"met an error ({result.reason})"


def _as_failure(result: Verdict | WorkerDeath, reason: str) -> Verdict:
    """Return a verdict that fails a kernel for this trouble, whatever was running when it came."""
    if isinstance(result, WorkerDeath):
        return replace(replace(result, stage=ProcessStage.RUNNING_KERNEL).verdict(), reason=reason)
    return Verdict("error", reason, crash_or_exception=result.crash_or_exception)


def _overwrite(verdict: Verdict, failure: Verdict) -> None:
    """Change a verdict in place, so that it reports this failure."""
    verdict.status = failure.status
    verdict.reason = failure.reason
    verdict.cause = failure.cause
    verdict.crash_or_exception = failure.crash_or_exception
    verdict.notes = []
