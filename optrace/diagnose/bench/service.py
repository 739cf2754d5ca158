"""A child process that holds one object, and runs that object's methods when its parent asks.

Between requests the child is stopped, together with any processes that it has started. So if it runs a kernel, nothing
that the kernel leaves running can work ahead, or slow down other timed code. A *monitor* tells the parent which stage
of the work has begun, so that the parent can enforce timeouts and explain a crash.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, NoReturn, TypeVar

from optrace.replay.monitor import ProcessStage
from optrace.replay.options import ReplayOptions
from optrace.replay.workers.child import ChildProcess
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.progress import POLL_SECONDS, ChildMonitor, SharedProgress
from optrace.replay.workers.worker import answer_requests, prepare_child_process
from optrace.store.case import Case

HeldObject = TypeVar("HeldObject")
Answer = TypeVar("Answer")

_SECONDS_TO_EXIT = 1.0


class ChildDied(Exception):
    """The error for a process that crashed or hung.

    `death` says how it ended, and at which stage. `position` is the index, among the calls of one request, of the call
    that it was making.
    """

    def __init__(self, death: WorkerDeath, position: int) -> None:
        super().__init__(death.describe())
        self.death = death
        self.position = position


class ObjectInChild(Generic[HeldObject]):
    """A child process that holds the object `make(options, stage_monitor)`. It starts when it is first asked something.

    A *question* is a function that is sent to the child, and called there with that object.
    """

    def __init__(self, make: Callable[[ReplayOptions, ChildMonitor], HeldObject], options: ReplayOptions) -> None:
        self._make = make
        self._options = options
        self._child: ChildProcess | None = None
        self._setup: Callable[[HeldObject], object] | None = None
        self.process_id = 0

    def set_up_in_child(self, case: Case, question: Callable[[HeldObject], Answer]) -> Answer:
        """Ask a question that later ones depend on. If the child has to be replaced, the new one is asked it first."""
        self._setup = None
        answer = self.run_in_child(case, question)
        self._setup = question
        return answer

    def run_in_child(self, case: Case, question: Callable[[HeldObject], Answer]) -> Answer:
        """Return `question(the object)`, computed in the child. `case` is named if the child dies."""
        if self._child is None:
            self._child = ChildProcess(partial(_serve, self._make, self._options))
            self.process_id = self._wait_for_answer(self._child, case)
            if self._setup:
                self.run_in_child(case, self._setup)
        self._signal_child(signal.SIGCONT)
        self._child.send(question)
        answer: Answer
        answer, is_process_trusted = self._wait_for_answer(self._child, case)
        if is_process_trusted:  # It is false if a call may have damaged the process.
            self._signal_child(signal.SIGSTOP)
        else:
            self.close()
        return answer

    def close(self) -> None:
        """End the child. The next question starts a new one."""
        if self._child:
            self._signal_child(signal.SIGCONT)
            self._child.close(_SECONDS_TO_EXIT)
            self._child = None
            self.process_id = 0

    def _signal_child(self, number: int) -> None:
        if self.process_id:
            with suppress(ProcessLookupError, PermissionError):  # It has died, which the next question will show.
                os.killpg(self.process_id, number)

    def _wait_for_answer(self, child: ChildProcess, case: Case) -> Any:
        """Return the child's next message. Raises `ChildDied` if the child ends, or overruns its stage's timeout."""
        is_ready = False
        while not (is_ready or child.shared_progress.is_overdue()):
            is_ready = bool(wait(child.wait_handles, POLL_SECONDS))
        if (answer := child.receive()) is not None:
            return answer
        position, stage = child.shared_progress.read()
        death = WorkerDeath(case, child.wait_for_exit() if is_ready else None, stage, self._options.timeout)
        child.kill()
        self.close()
        if stage is ProcessStage.IMPORTING_USER_MODULES:
            raise death.as_import_error(self._options)
        raise ChildDied(death, position)


def _serve(
    make: Callable[[ReplayOptions, ChildMonitor], Any],
    options: ReplayOptions,
    progress: SharedProgress,
    parent: Connection,
) -> NoReturn:
    """Run the child: answer the parent's questions. `progress` is shared memory to which the monitor writes."""
    prepare_child_process()
    parent.send(os.getpid())
    stage_monitor = ChildMonitor(progress, options)
    # The object is made for the first question, so that an import error is sent to the parent as the answer.
    get_object = cache(partial(make, options, stage_monitor))

    def answer(question: Callable[[Any], object]) -> tuple[object, bool]:
        stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK)
        return question(get_object()), stage_monitor.is_process_undamaged

    answer_requests(parent, answer, stage_monitor)
