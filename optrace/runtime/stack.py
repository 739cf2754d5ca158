"""Which session records the calls of each thread and asyncio task, and which op is running there.

A session is the recorder's state from the time that capture is turned on until it is turned off. The process can have
one, and so can each `capture` block. A frame stands for one call of an op, and is not a Python frame. Sessions and
frames are defined in a higher layer, so their type here is `Any`.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

# Whether any session exists in the process. A decorated call reads nothing else while capture is off.
is_capture_on = False

# The session of the threads and tasks that are in no `capture` block.
process_session: Any = None

# The session of the innermost `capture` block. It is unset outside all blocks, and None while capture is paused.
block_session: ContextVar[Any] = ContextVar("optrace.block_session")

# The stack frame of the innermost call of an op.
top_frame: ContextVar[Any] = ContextVar("optrace.top_frame", default=None)

_open_blocks = 0
_lock = threading.RLock()  # a signal handler may change the mode while its thread has the lock


def current_session() -> Any:
    """Return the session that gets the calls of this thread or task, or None."""
    return block_session.get(process_session)


def running_frame() -> Any:
    """Return the frame of the innermost op that is still running in this thread or task, or None."""
    frame = top_frame.get()
    while frame is not None and frame.is_done:
        frame = frame.parent
    return frame


def call_back(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that the user's program gave to optrace.

    Signals and forks wait while optrace's own code runs. They do not wait inside this call, since it may block.
    """
    return function(*args, **kwargs)


def set_process_session(session: Any) -> None:
    global process_session
    process_session = session
    _update_capture_flag()


@contextmanager
def using_session(session: Any) -> Iterator[None]:
    """Give the calls of this thread or task to `session` until the `with` block ends. None records nothing."""
    added_blocks = 0 if session is None else 1
    token = block_session.set(session)
    _update_capture_flag(added_blocks)
    try:
        yield
    finally:
        _update_capture_flag(-added_blocks)
        block_session.reset(token)


def paused() -> AbstractContextManager[None]:
    """Record nothing in this thread or task until the `with` block ends."""
    return using_session(None)


def turn_off() -> None:
    """Stop the capture that the environment or `set_mode` started in this process."""
    set_process_session(None)


def _update_capture_flag(added_blocks: int = 0) -> None:
    global is_capture_on, _open_blocks
    with _lock:
        _open_blocks += added_blocks
        is_capture_on = _open_blocks > 0 or process_session is not None


def _renew_lock() -> None:
    """Give a forked child a new lock, since another thread of the parent may have held the old one."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
