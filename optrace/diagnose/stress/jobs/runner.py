"""Where the jobs of a stress test run: in a worker process, or in the caller's own.

A *job* is a function `job(executor, case)`. Its executor has imported the user's kernel and reference. A `WorkerDeath`
is returned in place of a result if the worker process crashed or hung.
"""

import faulthandler
import threading
import time
import warnings
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Protocol

from optrace.diagnose.reduce.probe import silence_this_process
from optrace.diagnose.stress.jobs.damage import DamageTracer, JobRequest, LateFailure
from optrace.diagnose.stress.jobs.deadlines import EXIT_CODE_OF_IDLE_WORKER, SECONDS_FOR_OWN_WORK, run_with_deadlines
from optrace.replay.executor import Executor
from optrace.replay.monitor import ProcessStage
from optrace.replay.options import ReplayOptions
from optrace.replay.workers.child import ChildProcess
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.pool import WorkerPool
from optrace.replay.workers.progress import SharedProgress
from optrace.replay.workers.worker import Job, Result
from optrace.store.case import Case

_TIMEOUT_OF_FORKED_JOB = 10


class JobRunner(Protocol):
    """Runs jobs, one at a time."""

    options: ReplayOptions
    can_restart: bool

    def run(self, request: JobRequest[Result]) -> Result | WorkerDeath:
        """Return the job's result, or how its process crashed or hung."""

    def restart(self) -> None:
        """Run later jobs in a new process, in which no kernel has run yet, if that is possible."""

    def take_late_failures(self) -> list[LateFailure]:
        """Return, and forget, the crashes and hangs that earlier calls of the kernel seem to have caused."""


class WorkerRunner:
    """Runs jobs in a worker process, and discards what they print."""

    can_restart = True

    def __init__(self, options: ReplayOptions) -> None:
        self.options = options
        self._pool = WorkerPool(options, reports_idle_deaths=True)
        # After a crash, the tracer runs jobs again to find out whether an earlier call of the kernel caused it.
        self._tracer = DamageTracer(self._run_once, self._pool.replace_workers)
        self._idle_since = time.monotonic()

    def run(self, request: JobRequest[Result]) -> Result | WorkerDeath:
        return self._tracer.run(request)

    def _run_once(self, request: JobRequest[Result]) -> Result | WorkerDeath:
        """Run a job in the worker.

        A worker ends itself if no job reaches it for a while, since it may be hanging. If the worker was really given
        no job for that long, the job runs again in a new one. Otherwise the worker's end counts as a hang.
        """
        job = partial(run_with_deadlines, request.job, request.call_seconds)
        was_left_waiting = time.monotonic() - self._idle_since > SECONDS_FOR_OWN_WORK / 2
        result = self._pool.run(job, request.case)
        if isinstance(result, WorkerDeath) and result.stage is ProcessStage.IDLE:
            if was_left_waiting:
                result = self._pool.run(job, request.case)
            elif result.exit_code == EXIT_CODE_OF_IDLE_WORKER:
                result = replace(result, exit_code=None)  # No exit code means that the process hung.
        self._idle_since = time.monotonic()
        return result

    def restart(self) -> None:
        self._tracer.restart()

    def take_late_failures(self) -> list[LateFailure]:
        failures = self._tracer.late_failures
        self._tracer.late_failures = []
        return failures

    def close(self) -> None:
        self._pool.close()


class InProcessRunner:
    """Runs jobs in this process, so that the kernel may be any function. A job that is meant to crash gets a fork."""

    can_restart = False

    def __init__(self, executor: Executor) -> None:
        self.options = executor.options
        self._executor = executor

    def run(self, request: JobRequest[Result]) -> Result | WorkerDeath:
        with warnings.catch_warnings():  # The jobs cause overflows and use empty arrays on purpose.
            warnings.simplefilter("ignore")
            if request.is_meant_to_crash:
                return self._run_in_fork(request.job, request.case)
            return request.job(self._executor, request.case)

    def restart(self) -> None:
        pass

    def take_late_failures(self) -> list[LateFailure]:
        return []

    def _run_in_fork(self, job: Job[Result], case: Case) -> Result | WorkerDeath:
        child = ChildProcess(partial(_answer_once, partial(job, self._executor, case)), "fork")
        try:
            has_ended = wait(child.wait_handles, _TIMEOUT_OF_FORKED_JOB)
            result: Result | None = child.receive()
            if result is not None:
                return result
            if has_ended:
                return WorkerDeath(case, child.wait_for_exit(), ProcessStage.RUNNING_KERNEL, _TIMEOUT_OF_FORKED_JOB)
            # A fork may hang on a lock that another thread held. So the hang is blamed on the reference, and does not
            # count against the kernel.
            return WorkerDeath(case, None, ProcessStage.RUNNING_REFERENCE, _TIMEOUT_OF_FORKED_JOB)
        finally:
            child.close()


def _answer_once(work: partial[Result], progress: SharedProgress, parent: Connection) -> None:
    """Do the work in a forked process, and send its result to the parent.

    It runs in a new thread, because the thread that forked has lost any OpenMP helper threads that it had.
    """
    faulthandler.disable()
    silence_this_process()
    thread = threading.Thread(target=lambda: parent.send(work()))
    thread.start()
    thread.join()
