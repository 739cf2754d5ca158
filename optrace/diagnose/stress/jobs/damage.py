"""Finding out whether the kernel is the cause when a worker crashes or hangs while the kernel is not running.

A kernel that corrupts the heap may return as usual. Its process then fails later, in optrace's code or in the
reference, and perhaps during a later job. The kernel is the cause if the failure happens again in a new process, and
does not happen there without the kernel.

A *job* is a function that runs the kernel or the reference on one case, in a worker process. A `WorkerDeath` is
returned in place of a result if the worker process crashed or hung. Its `stage` says what the process was doing.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple

from optrace.diagnose.stress.jobs.asking import ask_for_values
from optrace.replay.checking.verdict import Verdict
from optrace.replay.monitor import ProcessStage
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.worker import Job, Result
from optrace.store.case import Case

_JOBS_REMEMBERED = 16
_STAGES_WITHOUT_USER_CODE = (ProcessStage.OPTRACE_WORK, ProcessStage.IDLE)


@dataclass(frozen=True)
class JobRequest(Generic[Result]):
    """A function `job(executor, case)`, and the case to run it on."""

    job: Job[Result]
    case: Case
    calls_kernel: bool
    call_seconds: float | None = None  # the limit for each call of a kernel or reference; None for the usual one
    is_meant_to_crash: bool = False  # The job shows a fault by making the kernel crash.


class LateFailure(NamedTuple):
    """A crash or a hang in a job that succeeds alone, after earlier jobs had called the kernel in the same process."""

    verdict: Verdict
    case: Case  # the last case on which the kernel had run
    # The failure happened again when those jobs were repeated, and did not happen when only their references ran.
    is_confirmed: bool


def verdict_on_death(death: WorkerDeath) -> Verdict:
    """Return the verdict on a job whose worker crashed or hung."""
    verdict = death.verdict()
    if death.stage in _STAGES_WITHOUT_USER_CODE and not death.device_fault:
        what = "left its process hanging" if death.exit_code is None else death.describe()
        verdict.reason = f"{what} after it had returned, as a kernel that corrupts the heap does"
    return verdict


def _only_reference_of(request: JobRequest[Any]) -> JobRequest[Any]:
    """Return a request that runs only the reference on the same case."""
    return JobRequest(ask_for_values, request.case, calls_kernel=False, call_seconds=request.call_seconds)


class DamageTracer:
    """Runs jobs with `run_once`, and runs them again after a crash or a hang whose cause is not clear."""

    def __init__(self, run_once: Callable[[JobRequest[Any]], Any], replace_worker: Callable[[], None]) -> None:
        self.late_failures: list[LateFailure] = []
        self._run_once = run_once
        self._replace_worker = replace_worker
        self._jobs_in_worker: deque[JobRequest[Any]] = deque(maxlen=_JOBS_REMEMBERED)

    def restart(self) -> None:
        """Run later jobs in a new process."""
        self._replace_worker()
        self._jobs_in_worker.clear()

    def run(self, request: JobRequest[Result]) -> Result | WorkerDeath:
        """Return the job's result, or how its worker died. A death that earlier jobs caused goes to `late_failures`."""
        earlier = list(self._jobs_in_worker)
        result = self._run(request)
        if not isinstance(result, WorkerDeath) or not (
            result.stage in _STAGES_WITHOUT_USER_CODE or result.is_in_reference
        ):
            return result
        has_kernel_run_earlier = any(job.calls_kernel for job in earlier)
        if not has_kernel_run_earlier and result.is_in_reference:
            return result
        alone = self._run(request)
        if isinstance(alone, WorkerDeath):
            return self._with_cause_checked(request, alone)
        if has_kernel_run_earlier:
            self._trace_to_earlier_jobs(result, earlier, request)
        return alone

    def _run(self, request: JobRequest[Result]) -> Result | WorkerDeath:
        result: Result | WorkerDeath = self._run_once(request)
        if isinstance(result, WorkerDeath):
            self._jobs_in_worker.clear()
        else:
            self._jobs_in_worker.append(request)
        return result

    def _with_cause_checked(self, request: JobRequest[Any], death: WorkerDeath) -> WorkerDeath:
        """Return the death of a new worker. It is blamed on the reference if the reference alone kills a worker too."""
        reference_only = _only_reference_of(request)
        if death.stage in _STAGES_WITHOUT_USER_CODE and self._kills_new_worker([reference_only, reference_only]):
            return replace(death, stage=ProcessStage.RUNNING_REFERENCE)
        return death

    def _trace_to_earlier_jobs(self, death: WorkerDeath, earlier: list[JobRequest[Any]], last: JobRequest[Any]) -> None:
        """Note a death as a late failure, unless running only the references of the same cases kills a worker too."""
        has_come_again = self._kills_new_worker([*earlier, last])
        references_only = map(_only_reference_of, [*earlier, last])
        if has_come_again and self._kills_new_worker(references_only):
            return
        kernels_last_case = next(job.case for job in reversed(earlier) if job.calls_kernel)
        verdict = verdict_on_death(replace(death, case=kernels_last_case, stage=ProcessStage.OPTRACE_WORK))
        self.late_failures.append(LateFailure(verdict, kernels_last_case, is_confirmed=has_come_again))

    def _kills_new_worker(self, requests: Iterable[JobRequest[Any]]) -> bool:
        """Return whether a new worker crashes or hangs on these jobs. Later jobs get another worker."""
        self.restart()
        has_died = any(isinstance(self._run_once(request), WorkerDeath) for request in requests)
        self.restart()
        return has_died
