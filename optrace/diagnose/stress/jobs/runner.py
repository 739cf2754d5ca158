"""Where the jobs of a stress test run: in a worker process, or in the caller's own.

A job is a function `job(executor, case)`, whose executor has the user's kernel and reference. A `WorkerDeath` stands in
place of the result of a job whose process crashed or hung. A `WorkerPool` is a set of worker processes.
"""

import faulthandler
import threading
import warnings
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Protocol

from optrace.diagnose.reduce.probe import silence_this_process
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

    options: ReplayOptions  # the user's options
    can_restart: bool

    def run(self, job: Job[Result], case: Case, may_crash: bool = False) -> Result | WorkerDeath:
        """Return the job's result. `may_crash` says that the job is built to crash on a faulty kernel."""

    def restart(self) -> None:
        """Run later jobs in a new process, in which no kernel has run yet, if that is possible."""


class WorkerRunner:
    """Runs jobs in a worker process, and discards what they print."""

    can_restart = True

    def __init__(self, options: ReplayOptions) -> None:
        self.options = options
        self._pool = WorkerPool(options)

    def run(self, job: Job[Result], case: Case, may_crash: bool = False) -> Result | WorkerDeath:
        return self._pool.run(partial(_run_silently, job), case)

    def restart(self) -> None:
        self._pool.replace_workers()

    def close(self) -> None:
        self._pool.close()


def _run_silently(job: Job[Result], executor: Executor, case: Case) -> Result:
    silence_this_process()
    return job(executor, case)


class InProcessRunner:
    """Runs jobs in this process, so that the kernel may be any function. Only one that may crash gets a fork."""

    can_restart = False

    def __init__(self, executor: Executor) -> None:
        self.options = executor.options
        self._executor = executor

    def run(self, job: Job[Result], case: Case, may_crash: bool = False) -> Result | WorkerDeath:
        with warnings.catch_warnings():  # Overflows and empty arrays are what is being tried.
            warnings.simplefilter("ignore")
            return self._run_in_fork(job, case) if may_crash else job(self._executor, case)

    def restart(self) -> None:
        pass

    def _run_in_fork(self, job: Job[Result], case: Case) -> Result | WorkerDeath:
        # A `ChildProcess` is a process that runs this function, with a connection to this one.
        child = ChildProcess(partial(_answer_once, partial(job, self._executor, case)), "fork")
        try:
            has_ended = wait(child.wait_handles, _SECONDS_FOR_A_FORK)
            result: Result | None = child.receive()
            if result is not None:
                return result
            # A fork may hang on a lock of another thread, which is no fault of the kernel's.
            # The stage says whom to blame: `RUNNING` is the kernel, and `REFERENCE` is not.
            exit_code, stage = (
                (child.wait_for_exit(), ProcessStage.RUNNING) if has_ended else (None, ProcessStage.REFERENCE)
            )
            return WorkerDeath(case, exit_code, stage, _SECONDS_FOR_A_FORK)
        finally:
            child.close()


def _answer_once(work: partial[Result], progress: SharedProgress, parent: Connection) -> None:
    """Send the result of the work to the parent, from a new thread. The forked one may have lost its OpenMP threads."""
    faulthandler.disable()
    silence_this_process()
    thread = threading.Thread(target=lambda: parent.send(work()))
    thread.start()
    thread.join()
