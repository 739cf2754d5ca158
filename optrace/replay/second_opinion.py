"""Finding out whose fault it is when a process dies, or a function raises, in a worker that has run other code before.

What runs at that moment need not be the cause. An earlier kernel may have corrupted the heap, leaked memory, or left a
thread behind. So the case is tried again in a new process: alone, and then after the cases that came before it.

*Trouble* is such a death or exception. A verdict's `crash_or_exception` identifies it, by the exit code or by the
exception's class and line, and is empty if there was none. A `WorkerDeath` is what the pool returns for a case whose
worker died or hung. Its `stage` is what the worker was doing then. A *job* is a function that a worker runs on a case,
with the `Executor` that has imported the user's modules.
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
    """Reviews the result of each case that `pool` has run, in the order of the cases.

    `options` has the user's options.
    """

    def __init__(self, options: ReplayOptions, pool: WorkerPool) -> None:
        self._options = options
        self._pool = pool
        self._earlier: deque[_JudgedCase] = deque(maxlen=_CASES_REMEMBERED)
        self._happens_alone: set[Hashable] = set()  # Each kind of trouble is confirmed only once.
        self._traced_troubles: set[str] = set()  # the kinds of trouble for which an earlier case was found at fault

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
            self._earlier.append(_JudgedCase(case, verdict))
        return verdict

    def _review_trouble(self, case: Case, result: Verdict | WorkerDeath, revises_earlier: bool) -> Verdict:
        """Return the verdict on a case that met trouble. If other cases ran before it, it is first run again alone."""
        verdict = _as_verdict(result)
        kind = (
            (case.op, verdict.crash_or_exception, verdict.status)
            if isinstance(result, WorkerDeath)
            else (verdict.crash_or_exception, verdict.status)
        )
        ran_in_used_worker = bool(self._earlier) or (
            isinstance(result, WorkerDeath) and result.stage is ProcessStage.IDLE
        )
        if ran_in_used_worker and kind not in self._happens_alone:
            alone = self._in_new_process(partial(_judge_after, []), case)
            if _trouble_in(alone) != _trouble_in(result):
                self._pool.replace_workers()
                return self._trace_to_earlier_case(case, result, _as_verdict(alone), revises_earlier)
            self._happens_alone.add(kind)
        if isinstance(result, WorkerDeath) and result.is_in_reference:
            return self._review_death_in_reference(result)
        return verdict

    def _review_death_in_reference(self, death: WorkerDeath) -> Verdict:
        """Return the verdict on a process that died in the reference. The kernel ran first, so it may be the cause."""
        without_kernel = self._in_new_process(partial(_run_references, [], death.stage), death.case)
        if not isinstance(without_kernel, WorkerDeath):
            reason = f"{death.describe()} after it returned; the reference, which was running then, is sound without it"
            return _as_failure(death, reason)
        if without_kernel.stage is ProcessStage.REFERENCE_IN_DOUBLE:  # The case can be judged without that run.
            with WorkerPool(replace(self._options, allows_float64_runs=False)) as pool:
                return _as_verdict(pool.run(Executor.judge, death.case))
        return death.verdict()

    def _trace_to_earlier_case(
        self, case: Case, result: Verdict | WorkerDeath, alone: Verdict, revises_earlier: bool
    ) -> Verdict:
        """Return the verdict on a case that met trouble after other cases, but not when it ran alone."""
        trouble = _trouble_in(result)
        if trouble in self._traced_troubles or alone.status in FAILURES:
            return alone
        suspects = self._find_cases_that_cause(case, trouble)
        if not suspects:
            was_idle = isinstance(result, WorkerDeath) and result.stage is ProcessStage.IDLE
            how = "but only after other cases, or by chance: it does not when it runs alone"
            return alone if was_idle else _as_failure(result, f"{_describe(result)}, {how}").for_case(case)

        earlier_cases = [judged.case for judged in suspects]
        if self._reproduces(trouble, partial(_run_references, earlier_cases, ProcessStage.RUNNING_REFERENCE), case):
            alone.notes.append(f"the reference of {suspects[-1].case.op} damages its process, so later cases ran again")
            return alone
        self._traced_troubles.add(trouble)
        culprit = suspects[-1]
        if culprit.case.op == case.op or not revises_earlier:
            how = f"but only after other cases, the last of which is {culprit.case}"
            return _as_failure(result, f"{_describe(result)}, {how}").for_case(case)
        reason = f"it damages its process: after it, {case}, which is sound alone, {_describe(result)}"
        _overwrite(culprit.verdict, _as_failure(result, reason))
        self._earlier = deque((judged for judged in self._earlier if judged is not culprit), _CASES_REMEMBERED)
        return alone

    def _find_cases_that_cause(self, case: Case, trouble: str) -> list[_JudgedCase]:
        """Return some earlier cases after which the trouble comes again, and without the last of which it does not."""

        def comes_after(earlier: list[_JudgedCase]) -> bool:
            return self._reproduces(trouble, partial(_judge_after, [judged.case for judged in earlier]), case)

        everything = list(self._earlier)
        length = 1
        while not comes_after(everything[-length:]):
            if length >= len(everything):
                return []
            length *= 4
        suspects = everything[-length:]
        too_few, enough = 0, len(suspects)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if comes_after(suspects[:middle]):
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

    `last_stage` is where the death came. If it was in double precision, the references run in that precision too.
    """
    verdict = Verdict("ran")
    for each_case in (*earlier_cases, case):
        try:
            trial = executor.set_up_trial(each_case)  # the case with its kernel and its reference; nothing has run yet
            reference = trial.reference
            if reference:
                reference.run()  # This runs it.
            trial.run_reference_backward(in_double=last_stage is ProcessStage.REFERENCE_IN_DOUBLE)
            verdict = Verdict("ran")
        except (Unsupported, CaseError) as error:
            verdict = executor.verdict_on_unjudged(each_case, error)
            continue
        reference = reference or trial.float64_only_reference  # The second is only for runs in float64.
        if reference and last_stage is ProcessStage.REFERENCE_IN_DOUBLE:
            with suppress(Unsupported):
                # Judging runs it on the inputs as they are, and on several changed (nudged) copies of them.
                for nudge in (None, *SMALL_NUDGES, *LARGE_NUDGES):
                    reference.run_in_double(nudge)
    return verdict


def _as_verdict(result: Verdict | WorkerDeath) -> Verdict:
    return result.verdict() if isinstance(result, WorkerDeath) else result


def _trouble_in(result: Verdict | WorkerDeath) -> str:
    """Return a text that is equal for the same trouble. All signals count as one, as a bad heap can give any."""
    return (
        "death"
        if isinstance(result, WorkerDeath) and result.exit_code is not None
        else _as_verdict(result).crash_or_exception
    )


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
