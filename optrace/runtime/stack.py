"""The mode stack: who records, and which op is running, for each thread and asyncio task."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

# Whether anything in the process might record. It is all that a decorated call reads while capture is off.
is_capture_on = False

process: Any = None  # the recorder of threads and tasks that are in no `capture` block
scope: ContextVar[Any] = ContextVar("optrace.scope")  # that of the innermost block; None pauses
running: ContextVar[Any] = ContextVar("optrace.running", default=None)  # the innermost call of an op

_scopes = 0
_lock = threading.Lock()


def set_process(recorder: Any) -> None:
    global process
    process = recorder
    _rearm(0)


@contextmanager
def scoped(recorder: Any) -> Iterator[None]:
    """Hand the calls of this thread or task to `recorder`, or to nobody."""
    token = scope.set(recorder)
    _rearm(recorder is not None)
    try:
        yield
    finally:
        _rearm(-(recorder is not None))
        scope.reset(token)


def paused() -> AbstractContextManager[None]:
    """Record nothing in this thread or task until the `with` block ends."""
    return scoped(None)


def turn_off() -> None:
    """Stop the capture that the environment or `set_mode` started in this process."""
    set_process(None)


def _rearm(opened: int) -> None:
    global is_capture_on, _scopes
    with _lock:
        _scopes += opened
        is_capture_on = _scopes > 0 or process is not None


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
