"""What runs inside a worker process: it takes a job and a batch of cases, and answers with the job's results."""

import faulthandler
import fcntl
import gc
import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import cached_property
from io import TextIOWrapper
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

from optrace.model.errors import OptraceError
from optrace.replay.executor import Executor
from optrace.replay.monitor import Stage
from optrace.replay.plan import Plan
from optrace.replay.workers.progress import ChildMonitor, SharedProgress
from optrace.runtime import stack
from optrace.store.case import Case

Result = TypeVar("Result")

# A job is the work to do on one case, such as `Executor.judge`. The job and its result must be picklable.
Job: TypeAlias = Callable[[Executor, Case], Result]


class BatchAnswer(NamedTuple):
    """A worker's answer to a batch. If a case may have damaged the process, the results end with that case."""

    results: list[Any]
    is_process_trusted: bool


class _Worker:
    def __init__(self, plan: Plan, progress: SharedProgress) -> None:
        self._plan = plan
        self._monitor = ChildMonitor(progress, plan)

    @cached_property
    def _executor(self) -> Executor:
        """It is made for the first case, so that an error in importing the user's modules can be sent as an answer."""
        return Executor(self._plan, self._monitor)

    def answer(self, request: tuple[Job[Any], list[Case]]) -> BatchAnswer:
        job, cases = request
        results = []
        for position, case in enumerate(cases):
            self._monitor.position = position
            self._monitor.enter(Stage.PREPARING)
            results.append(job(self._executor, case))
            if not self._monitor.is_process_trusted:
                break
        self._monitor.enter(Stage.IDLE)
        return BatchAnswer(results, self._monitor.is_process_trusted)


def serve_jobs(plan: Plan, progress: SharedProgress, parent: Connection) -> NoReturn:
    """The main function of a worker process."""
    prepare_child_process()
    answer_requests(parent, _Worker(plan, progress).answer)


def prepare_child_process() -> None:
    """Set this process up to run kernels on behalf of its parent."""
    _end_with_parent()
    faulthandler.enable()
    gc.freeze()  # A framework's objects stay for good, so the garbage collector need not visit them again and again.
    stack.turn_off()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A process that is killed never flushes its buffer.


def _end_with_parent() -> None:
    """Have the operating system kill this process and its children, with SIGIO, when the parent's pipe closes.

    This needs neither a thread nor the GIL, and it works however the parent ends.
    """
    parent = multiprocessing.parent_process()
    assert parent
    os.setsid()
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)


def answer_requests(parent: Connection, answer: Callable[[Any], object]) -> NoReturn:
    """Answer the parent until it sends None or hangs up. An error that is meant for the user is sent as an answer."""
    while True:
        try:
            request = parent.recv()
        except EOFError:
            request = None
        if request is None:
            sys.exit()
        try:
            parent.send(answer(request))
        except OptraceError as error:
            parent.send(error)
