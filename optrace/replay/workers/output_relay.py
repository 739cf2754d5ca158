"""Keeping what a child process printed last, and its Python stack, so that a report can show them after a crash.

The child writes its stdout, its stderr and its stack to three pipes. A thread in the parent passes the text on to the
parent's own streams, and keeps the last part of each. Before each case, the child writes a null byte as a mark. When
the parent reads that mark, it drops the text that it has kept.
"""

import faulthandler
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from optrace.replay.checking.verdict import CrashTrace

WRITE_STACK_AND_END = signal.SIGTERM

_STDOUT = 1
_STDERR = 2
_NEW_CASE_MARK = b"\0"
_BYTES_READ_AT_ONCE = 1 << 16
_OUTPUT_BYTES_KEPT = 4000
_STACK_BYTES_KEPT = 1 << 16
_SECONDS_TO_DRAIN = 1.0  # A process that a kernel started may keep a pipe open for ever.

# `faulthandler` writes a line for each frame. Those of optrace and of multiprocessing only say how the kernel was run.
_RUNNER_FOLDERS = (Path(__file__).parents[2], Path(multiprocessing.__file__).parent)
_RUNNER_FILES = "|".join([*(re.escape(f"{folder}{os.sep}") for folder in _RUNNER_FOLDERS), "<string>"])
_UNHELPFUL_STACK_LINE = re.compile(rf'^(  File "({_RUNNER_FILES})|Extension modules:).*\n?', re.MULTILINE)
_TERMINAL_COLOUR = re.compile(r"\x1b\[[\d;]*m")

_pipes_to_mark: list[Connection] = []  # In a child whose output is relayed, these are its stdout and its stderr.


class ChildPipes(NamedTuple):
    """The ends of the pipes to which the child writes."""

    stdout: Connection
    stderr: Connection
    stack: Connection


def serve_through_pipes(pipes: ChildPipes, serve: Callable[..., object], *arguments: object) -> None:
    """Run `serve(*arguments)` in a child process, with its output and the stack of any crash going to the pipes."""
    os.dup2(pipes.stdout.fileno(), _STDOUT)
    os.dup2(pipes.stderr.fileno(), _STDERR)
    _pipes_to_mark.extend((pipes.stdout, pipes.stderr))
    faulthandler.enable(pipes.stack.fileno())
    faulthandler.register(WRITE_STACK_AND_END, pipes.stack.fileno(), chain=True)
    serve(*arguments)


def forget_earlier_output() -> None:
    """Tell the parent that a new case begins. Do nothing if this process's output does not go through the pipes."""
    for pipe in _pipes_to_mark:
        with suppress(OSError):  # A kernel may have closed the pipe.
            os.write(pipe.fileno(), _NEW_CASE_MARK)


@dataclass
class _RelayedStream:
    """One of the child's pipes, in the parent."""

    pipe: Connection
    destination: int  # the parent's file descriptor that gets the text
    bytes_kept: int
    last_bytes: bytes = b""

    def pass_on(self) -> None:
        """Copy the text that waits in the pipe to the destination. Close the pipe if the child has closed its end."""
        text = os.read(self.pipe.fileno(), _BYTES_READ_AT_ONCE)
        if not text:
            self.pipe.close()
            return
        _, _, text_of_last_case = (self.last_bytes + text).rpartition(_NEW_CASE_MARK)
        self.last_bytes = text_of_last_case[-self.bytes_kept :]
        with suppress(OSError), open(self.destination, "wb", closefd=False) as destination:
            destination.write(text.replace(_NEW_CASE_MARK, b""))


class OutputRelay:
    """Reads a child's three pipes in the parent process.

    Start the child with `serve_through_pipes` and `child_pipes`, and then call `start`.
    """

    def __init__(self) -> None:
        # Python and C buffer what they print to a pipe, and a crash would lose it. Children are forked from a server
        # process, which reads this variable when it starts.
        os.environ["PYTHONUNBUFFERED"] = "1"
        stdout_reader, stdout_writer = multiprocessing.Pipe(duplex=False)
        stderr_reader, stderr_writer = multiprocessing.Pipe(duplex=False)
        stack_reader, stack_writer = multiprocessing.Pipe(duplex=False)
        self.child_pipes = ChildPipes(stdout_writer, stderr_writer, stack_writer)
        self._stdout = _RelayedStream(stdout_reader, _STDOUT, _OUTPUT_BYTES_KEPT)
        self._stderr = _RelayedStream(stderr_reader, _STDERR, _OUTPUT_BYTES_KEPT)
        self._stack = _RelayedStream(stack_reader, _STDERR, _STACK_BYTES_KEPT)
        self._thread = threading.Thread(target=self._relay_until_closed, daemon=True)

    def start(self) -> None:
        for pipe in self.child_pipes:
            pipe.close()  # The child has its own copies.
        self._thread.start()

    def finish(self) -> CrashTrace:
        """Pass on the rest of the text of a child that has ended, and return its stack and its last output."""
        self._thread.join(_SECONDS_TO_DRAIN)
        stack = _UNHELPFUL_STACK_LINE.sub("", self._stack.last_bytes.decode(errors="replace"))
        outputs = [stream.last_bytes.decode(errors="replace").rstrip() for stream in (self._stdout, self._stderr)]
        output = "\n".join(text for text in outputs if text)
        return CrashTrace(stack.strip(), _TERMINAL_COLOUR.sub("", output))

    def _relay_until_closed(self) -> None:
        streams = [self._stdout, self._stderr, self._stack]
        while streams:
            ready_pipes = wait([stream.pipe for stream in streams])
            for stream in streams:
                if stream.pipe in ready_pipes:
                    stream.pass_on()
            streams = [stream for stream in streams if not stream.pipe.closed]
