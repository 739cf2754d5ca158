"""What runs inside a worker process: it takes a job and a batch of cases, and answers with the job's results.

A *job* is the function to run on each case. The *monitor* tells the parent process which stage of the work has begun,
so that the parent can enforce timeouts and explain a crash.
"""

import faulthandler
import gc
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from io import TextIOWrapper
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

from optrace.model.errors import OptraceError
from optrace.replay.executor import Executor
from optrace.replay.monitor import ProcessStage, StageMonitor
from optrace.replay.options import ReplayOptions
from optrace.replay.workers.output_relay import forget_earlier_output
from optrace.replay.workers.progress import ChildMonitor, SharedProgress
from optrace.runtime import adapters, stack
from optrace.store.case import Case

_SECONDS_FOR_NEW_THREADS = 0.25

Result = TypeVar("Result")

# An `Executor` has imported the user's modules, and runs cases in this process. One example of a job is
# `Executor.judge`. A job and its result must be picklable.
Job: TypeAlias = Callable[[Executor, Case], Result]


class BatchAnswer(NamedTuple):
    """A worker's answer to a batch. If a case may have damaged the process, the results end with that case."""

    results: list[Any]
    is_process_undamaged: bool


class _Worker:
    def __init__(self, options: ReplayOptions, progress: SharedProgress) -> None:
        self._options = options
        self.stage_monitor = ChildMonitor(progress, options)

    @cached_property
    def _executor(self) -> Executor:
        """The executor. It is made on the first case, so that the parent gets any import error as the answer."""
        return Executor(self._options, self.stage_monitor)

    def answer(self, request: tuple[Job[Any], list[Case]]) -> BatchAnswer:
        job, cases = request
        # Set the environment variables that the frameworks need for these cases.
        adapters.set_worker_variables([case.record for case in cases])
        results = []
        for position, case in enumerate(cases):
            self.stage_monitor.position_in_batch = position
            self.stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK)
            executor = self._executor
            forget_earlier_output()  # If the process dies, a report shows only what it printed after this.
            threads_before = threading.enumerate()
            results.append(job(executor, case))
            _wait_for_new_threads(threads_before)
            if not self.stage_monitor.is_process_undamaged:
                break
        return BatchAnswer(results, self.stage_monitor.is_process_undamaged)


def _wait_for_new_threads(threads_before: list[threading.Thread]) -> None:
    """Give threads that a kernel left running a moment to end, so that a crash in one is not missed."""
    deadline = time.monotonic() + _SECONDS_FOR_NEW_THREADS
    for thread in threading.enumerate():
        if thread not in threads_before:
            with suppress(RuntimeError, AssertionError):  # A thread that C code started cannot be joined.
                thread.join(max(0, deadline - time.monotonic()))


def serve_jobs(options: ReplayOptions, progress: SharedProgress, parent: Connection) -> NoReturn:
    """The main function of a worker process. `progress` is the shared memory to which its monitor writes."""
    prepare_child_process()
    worker = _Worker(options, progress)
    answer_requests(parent, worker.answer, worker.stage_monitor)


def prepare_child_process() -> None:
    """Set this process up to run kernels on behalf of its parent."""
    os.setsid()  # The processes that kernels start join this one's group, and are killed with it.
    if not faulthandler.is_enabled():  # It may already be set up to write to a pipe, for a report.
        faulthandler.enable()
    adapters.set_worker_variables([])  # the environment variables that frameworks need whatever the cases are
    gc.freeze()  # A framework's objects are never freed, so the garbage collector need not visit them again and again.
    stack.turn_off()  # Calls in this process are never recorded.
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A process that is killed never flushes its buffer.


def answer_requests(parent: Connection, answer: Callable[[Any], object], stage_monitor: StageMonitor) -> NoReturn:
    """Answer the parent until it sends None or closes the pipe. An `OptraceError` is sent to it as an answer."""
    while True:
        try:
            request = parent.recv()
        except EOFError:
            request = None
        if request is None:
            sys.exit()
        try:
            reply = pickle.dumps(answer(request))
        except OptraceError as error:
            reply = pickle.dumps(error)
        # The process counts as idle only now, because a corrupted heap often shows only while the answer is pickled.
        stage_monitor.begin_stage(ProcessStage.IDLE)
        parent.send_bytes(reply)
