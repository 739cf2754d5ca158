"""A process that runs users' kernels, seen from outside: it may answer, die or exit at any moment.

Ready-made process pools do not do here. They overlook a kernel that calls `exit(0)`, or fail all their tasks with one.
"""

import os
import pickle
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.context import ForkServerContext
from typing import Any

from optrace.model.errors import OptraceError


class Child:
    """Runs `serve(progress, connection)`. `progress` is one shared integer, which outlives a crash."""

    def __init__(self, context: ForkServerContext, serve: Callable[[Any, Any], object]) -> None:
        self.progress: Any = context.RawArray("i", 1)
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=serve, args=(self.progress, other_end))
        with other_end:
            self._process.start()
        self.handles = (self._pipe.fileno(), self._process.sentinel)  # to wait on

    def send(self, request: object) -> None:
        self.send_pickled(pickle.dumps(request))

    def send_pickled(self, request: bytes) -> None:
        with suppress(ConnectionError):  # `exit_code` will tell
            self._pipe.send_bytes(request)

    def answer(self) -> Any:
        """None if there is none yet. An error is raised here."""
        with suppress(EOFError, OSError):
            answer = self._pipe.recv() if self._pipe.poll() else None
            if isinstance(answer, OptraceError):
                raise answer
            return answer
        return None

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def join(self) -> int:
        """The exit code of one that has hung up."""
        self._process.join()
        return self._process.exitcode or 0

    def kill(self) -> None:
        """With whatever it has started, once it leads a process group."""
        assert self._process.pid
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def close(self, patience: float = 0) -> None:
        """One that is idle ends by itself, and may take `patience` seconds to free what its kernels hold."""
        self._pipe.close()
        self._process.join(patience)
        self.kill()
        self.join()
        self._process.close()
