"""A child process that runs users' kernels, as its parent sees it: it may answer, die or exit at any moment.

The usual process pools cannot be used here. They overlook a kernel that calls `exit(0)`, or they fail all their tasks
when one process dies.
"""

import multiprocessing
import os
import pickle
import signal
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal, TypeAlias

import numpy as np

from optrace.model.errors import OptraceError
from optrace.replay.checking.verdict import CrashTrace
from optrace.replay.workers.output_relay import WRITE_STACK_AND_END, OutputRelay, serve_through_pipes
from optrace.replay.workers.progress import SharedProgress
from optrace.runtime import adapters
from optrace.store.case import Case

StartMethod: TypeAlias = Literal["forkserver", "fork"]

_SECONDS_TO_WRITE_STACK = 1.0


class ChildProcess:
    """Starts a process that runs `serve(progress, connection)`, and exchanges requests and answers with it.

    `progress` is shared memory in which the child writes what it is doing, and its deadline for that. With
    `traces_crashes`, the child's output passes through this process, which keeps its last part for `end_with_trace`.
    """

    def __init__(
        self,
        serve: Callable[[SharedProgress, Connection], object],
        start_method: StartMethod = "forkserver",
        traces_crashes: bool = False,
    ) -> None:
        self._relay = OutputRelay() if traces_crashes else None
        if self._relay:
            serve = partial(serve_through_pipes, self._relay.child_pipes, serve)
        context: Any = multiprocessing.get_context(start_method)
        self.shared_progress = SharedProgress()
        self.has_answered = False
        self._pipe, childs_end = context.Pipe()
        self._process = context.Process(target=serve, args=(self.shared_progress, childs_end))
        with childs_end:
            self._process.start()
        if self._relay:
            self._relay.start()
        self._watchdog = _start_watchdog(self._process.pid)
        # One of these becomes ready when the child answers or dies.
        self.wait_handles: tuple[int, int] = (self._pipe.fileno(), self._process.sentinel)

    def send(self, request: object) -> None:
        self.send_pickled(pickle.dumps(request))

    def send_pickled(self, request: bytes) -> None:
        with suppress(ConnectionError):  # If the child is dead, `exit_code` will tell.
            self._pipe.send_bytes(request)

    def receive(self) -> Any:
        """Return the child's answer, or None if there is none yet. If the child sent an error, it is raised here."""
        try:
            answer = self._pipe.recv() if self._pipe.poll() else None
        except (EOFError, OSError):
            return None
        if isinstance(answer, OptraceError):
            raise answer
        self.has_answered |= answer is not None
        return answer

    @property
    def exit_code(self) -> int | None:
        """None while the child runs. A signal that ended it gives that signal's number, negated."""
        exit_code: int | None = self._process.exitcode
        return exit_code

    def wait_for_exit(self) -> int:
        """Wait until the child has ended, and return its exit code."""
        self._process.join()
        return self.exit_code or 0

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._process.pid, number)

    def kill(self) -> None:
        """Kill the child, and any processes that it has started."""
        # The child may not yet lead a process group of its own. And macOS refuses a group that has only dead members.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def end_with_trace(self) -> CrashTrace | None:
        """End a child that has died or hangs, and return its stack and its last output.

        Without `traces_crashes`, do nothing and return None.
        """
        if self._relay is None:
            return None
        if self.exit_code is None:
            self.send_signal(WRITE_STACK_AND_END)
            self._process.join(_SECONDS_TO_WRITE_STACK)
        self.kill()
        return self._relay.finish()

    def close(self, grace_seconds: float = 0) -> None:
        """End the child. An idle one gets `grace_seconds` to exit by itself, and so to free what its kernels hold."""
        if grace_seconds:
            self.send(None)  # This asks the child to exit.
        self._pipe.close()
        self._process.join(grace_seconds)
        self.kill()
        with self._watchdog:
            self._watchdog.kill()
        self.wait_for_exit()
        self._process.close()
        if self._relay:
            self._relay.finish()


def _start_watchdog(pid: int) -> subprocess.Popen[bytes]:
    """Start a shell that kills a child and its process group when this process ends, however it ends.

    The shell waits on a pipe, which the operating system closes when this process ends. A watcher inside the child
    would not do, because a kernel can hold the GIL and ignore signals.
    """
    script = f"read line; kill -s KILL -- -{pid} {pid}"
    quiet = subprocess.DEVNULL
    return subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, stderr=quiet, start_new_session=True)


def preload_in_fork_server(cases: Iterable[Case], modules: Iterable[str]) -> None:
    """Have the fork server import these modules, and the cases' frameworks, when it starts.

    The fork server is the process from which each child is forked. A child inherits its imports, so replacing a child
    that crashed takes only milliseconds.
    """
    tensors = [tensor for case in cases for _, tensor in case.record.all_tensors]
    named_frameworks = {tensor.framework for tensor in tensors}
    supported_frameworks = adapters.supported_frameworks()
    preloaded = [
        f"{__package__}.fork_server",
        *modules,
        *(name for name in supported_frameworks if name in named_frameworks),
    ]
    if any(tensor.dtype not in np.sctypeDict for tensor in tensors):
        preloaded.append("ml_dtypes")  # It takes a second to import.
    multiprocessing.get_context("forkserver").set_forkserver_preload(preloaded)
