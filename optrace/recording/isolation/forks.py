"""Making a fork wait until no other thread is running optrace's code.

A child process has only the thread that forked. If optrace had begun an import in another thread, the import would
never end in the child, and its locks would never be released. `os.fork` itself is wrapped, because a callback of
`os.register_at_fork` may run too late: the callbacks of `logging` and others may already hold locks that the import
needs.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import cache, wraps
from threading import get_ident
from types import FrameType
from typing import Any

from optrace.recording.isolation import signals
from optrace.recording.isolation.work_owner import WorkOwner, counts_as_work_of, work_owner_of

# Each wait has a time limit, because the other thread may itself be waiting for a lock that this thread holds.
_LONGEST_WAIT_SECONDS = 10.0
_POLL_SECONDS = 0.0002

# The threads that are forking. While there are any, a thread that enters optrace must call `wait_for_forks`.
forking_threads: set[int] = set()


def wait_for_forks() -> None:
    """Wait until no other thread is forking. Call this on entering optrace's code, before doing any work.

    A thread that was inside optrace's code already does not wait, because the fork is waiting for that thread.
    """
    was_in_optrace_already = work_owner_of(sys._getframe(1).f_back) is WorkOwner.OPTRACE
    if not was_in_optrace_already and get_ident() not in forking_threads:
        _sleep_while_forking()


def _sleep_while_forking() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline and forking_threads:
        time.sleep(_POLL_SECONDS)


@cache
def guard_forks() -> None:
    """Replace `os.fork` and `os.forkpty` with versions that first wait for other threads to leave optrace's code."""
    for name in ("fork", "forkpty"):
        setattr(os, name, _waiting_for_threads(getattr(os, name)))


def _waiting_for_threads(fork: Callable[[], Any]) -> Callable[[], Any]:
    """Return a version of `fork` that first waits for the other threads to leave optrace."""

    @wraps(fork)
    @counts_as_work_of(WorkOwner.OPTRACE)
    def wait_and_fork() -> Any:
        forking_threads.add(get_ident())
        try:
            deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
            while _is_other_thread_in_optrace() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            return fork()
        finally:
            forking_threads.discard(get_ident())
            if signals.deferred_handlers:  # the program's signal handlers were deferred during this function
                signals.run_deferred_handlers()

    return wait_and_fork


def _is_other_thread_in_optrace() -> bool:
    frames = sys._current_frames()
    del frames[get_ident()]  # or this frame would refer to itself, and keep all the other frames alive
    return any(_is_working_in_optrace(frame) for thread, frame in frames.items() if thread not in forking_threads)


def _is_working_in_optrace(frame: FrameType) -> bool:
    return frame.f_code is not _sleep_while_forking.__code__ and work_owner_of(frame) is WorkOwner.OPTRACE


os.register_at_fork(after_in_child=forking_threads.clear)
