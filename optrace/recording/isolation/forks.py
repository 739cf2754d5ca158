"""Making a fork wait until no other thread is inside optrace.

A child has only the thread that forked. If optrace had begun an import in another thread, that would never end in the
child, and its locks would never be released. `os.fork` itself is wrapped, because a callback of `os.register_at_fork`
may run too late: the callbacks of `logging` and others may already hold locks that the import needs.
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
from optrace.recording.isolation.places import CodePlace, counts_as_work_of, place_of

# No wait is endless, because the awaited thread may itself be waiting for a lock of the waiting one.
_LONGEST_WAIT_SECONDS = 10.0
_POLL_SECONDS = 0.0002

# The threads that are forking. While there are any, a thread that enters optrace must call `wait_for_forks`.
forking_threads: set[int] = set()


def wait_for_forks() -> None:
    """Wait until no other thread is forking. The caller has just entered optrace, and has not begun its work."""
    is_nested = place_of(sys._getframe(1).f_back) is CodePlace.OPTRACE
    if not is_nested and get_ident() not in forking_threads:
        _sleep_while_forking()


def _sleep_while_forking() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline and forking_threads:
        time.sleep(_POLL_SECONDS)


@cache
def guard_forks() -> None:
    """Wrap the functions of `os` that fork."""
    for name in ("fork", "forkpty"):
        setattr(os, name, _waiting_for_threads(getattr(os, name)))


def _waiting_for_threads(fork: Callable[[], Any]) -> Callable[[], Any]:
    """Return a version of `fork` that first waits for the other threads to leave optrace."""

    @wraps(fork)
    @counts_as_work_of(CodePlace.OPTRACE)
    def wait_and_fork() -> Any:
        forking_threads.add(get_ident())
        try:
            deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
            while _is_other_thread_in_optrace() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            return fork()
        finally:
            forking_threads.discard(get_ident())
            if signals.deferred_handlers:
                signals.run_deferred_handlers()

    return wait_and_fork


def _is_other_thread_in_optrace() -> bool:
    frames = sys._current_frames()
    del frames[get_ident()]  # this frame would otherwise refer to itself, and keep all the others alive
    return any(_is_working_in_optrace(frame) for thread, frame in frames.items() if thread not in forking_threads)


def _is_working_in_optrace(frame: FrameType) -> bool:
    return frame.f_code is not _sleep_while_forking.__code__ and place_of(frame) is CodePlace.OPTRACE


os.register_at_fork(after_in_child=forking_threads.clear)
