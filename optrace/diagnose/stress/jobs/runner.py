"""Where the jobs of a stress test run: in a worker process, or in the caller's own.

A job is a function `job(executor, case)`, whose executor has the user's kernel and reference. A `WorkerDeath` stands in
place of the result of a job whose process crashed or hung. A `WorkerPool` is a set of worker processes.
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

_SECONDS_FOR_A_FORK = 10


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
        self._tracer = DamageTracer(self._run_once, self._pool.replace_workers)
        self._idle_since = time.monotonic()

    def run(self, request: JobRequest[Result]) -> Result | WorkerDeath:
        return self._tracer.run(request)

    def _run_once(self, request: JobRequest[Result]) -> Result | WorkerDeath:
        """Run a job in the worker. That ends itself if no job reaches it for a while, since it may be hanging."""
        job = partial(run_with_deadlines, request.job, request.call_seconds)
        was_left_waiting = time.monotonic() - self._idle_since > SECONDS_FOR_OWN_WORK / 2
        result = self._pool.run(job, request.case)
        if isinstance(result, WorkerDeath) and result.stage is ProcessStage.IDLE:
            if was_left_waiting:
                result = self._pool.run(job, request.case)
            elif result.exit_code == EXIT_CODE_OF_IDLE_WORKER:
                result = replace(result, exit_code=None)  # This is how a death tells of a hang.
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
    """Runs jobs in this process, so that the kernel may be any function. Only one that may crash gets a fork."""

    can_restart = False

    def __init__(self, executor: Executor) -> None:
        self.options = executor.options
        self._executor = executor

    def run(self, request: JobRequest[Result]) -> Result | WorkerDeath:
        with warnings.catch_warnings():  # Overflows and empty arrays are what is being tried.
            warnings.simplefilter("ignore")
            if request.is_meant_to_crash:
                return self._run_in_fork(request.job, request.case)
            return request.job(self._executor, request.case)

    def restart(self) -> None:
        pass

    def take_late_failures(self) -> list[LateFailure]:
        return []

    def _run_in_fork(self, job: Job[Result], case: Case) -> Result | WorkerDeath:
        # A `ChildProcess` is a process that runs this function, with a connection to this one.
        child = ChildProcess(partial(_answer_once, partial(job, self._executor, case)), "fork")
        try:
            has_ended = wait(child.wait_handles, _SECONDS_FOR_A_FORK)
            result: Result | None = child.receive()
            if result is not None:
                return result
            if has_ended:
                return WorkerDeath(case, child.wait_for_exit(), ProcessStage.RUNNING_KERNEL, _SECONDS_FOR_A_FORK)
            # A fork may hang on a lock of another thread, so that is not counted against the kernel.
            return WorkerDeath(case, None, ProcessStage.RUNNING_REFERENCE, _SECONDS_FOR_A_FORK)
        finally:
            child.close()


def _answer_once(work: partial[Result], progress: SharedProgress, parent: Connection) -> None:
    """Send the result of the work to the parent, from a new thread. The forked one may have lost its OpenMP threads."""
    faulthandler.disable()
    silence_this_process()
    thread = threading.Thread(target=lambda: parent.send(work()))
    thread.start()
    thread.join()
