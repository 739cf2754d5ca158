"""Which session records the calls of each thread and asyncio task, and which op is running there.

A *session* holds the settings and the state of one capture. The whole process can have one, and so can each *block*,
which is a `with optrace.capture(...)` statement. A *frame* stands for one call of an op, and is not a Python frame. It
has `is_done`, and `parent`, which is the frame of the call around it. The classes of sessions and frames are in a
package that imports this one, so their type here is `Any`.

A *helper thread* is one that a framework has started, and on which it runs the program's code while another thread
waits. PyTorch runs a GPU's backward pass that way. A helper thread uses the waiting thread's session.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from optrace.runtime import adapters

if TYPE_CHECKING:
    from optrace.model.protocols import HelperThreads

# Whether any session exists in the process. A decorated call reads nothing else while capture is off.
is_capture_on = False

# The session of the threads and tasks that are in no `capture` block.
process_session: Any = None

# The number of the step that the program is in. A step is one turn of its main loop, such as one of training.
current_step = 0

# Returns the name of the model's layer that is running, such as "layers.0.mlp", given the caller's Python frame. It is
# None until a layer runs.
find_module: Callable[[Any], str] | None = None

# The session of the innermost `capture` block. It is unset outside all blocks, and None while capture is paused.
block_session: ContextVar[Any] = ContextVar("optrace.block_session")

# The frame of the latest call of an op. That call may be done already: see `innermost_running_op`.
top_frame: ContextVar[Any] = ContextVar("optrace.top_frame", default=None)

# True once this thread is known to have been started by Python. It is then no helper thread, so the frameworks need
# not be asked about that on every call.
is_python_thread: ContextVar[bool] = ContextVar("optrace.is_python_thread", default=False)


class CallSurroundings(NamedTuple):
    """The session that gets a call, and the frame of the op that is running around the call. Each may be None."""

    session: Any
    frame: Any


_open_blocks: dict[object, tuple[int, Any]] = {}  # the thread and the session of each open block, oldest first
_recording_blocks = 0  # how many of them have a session
_lock = threading.RLock()  # a signal handler may change the mode while its thread has the lock


def current_session() -> Any:
    """Return the session that gets the calls of this thread or task, or None."""
    try:
        return block_session.get()
    except LookupError:
        return surroundings_outside_blocks().session


def open_sessions() -> list[Any]:
    """Return the process's session, and those of the blocks that are open in any thread."""
    sessions = [process_session, *(session for _, session in list(_open_blocks.values()))]
    return [session for session in sessions if session is not None]


def sessions_of_thread(thread: int) -> list[Any]:
    """Return the sessions that may get a thread's calls: that of the process, and those of the thread's open blocks."""
    of_blocks = [session for block_thread, session in list(_open_blocks.values()) if block_thread == thread]
    return [session for session in (process_session, *of_blocks) if session is not None]


def innermost_running_op() -> Any:
    """Return the frame of the innermost op that is still running in this thread or task, or None."""
    return _first_running(top_frame.get())


def _first_running(frame: Any) -> Any:
    """Return the frame itself or its nearest parent that is not done, or None."""
    while frame is not None and frame.is_done:
        frame = frame.parent
    return frame


def surroundings_outside_blocks(hook_thread: int | None = None) -> CallSurroundings:
    """Return the session and the enclosing frame for a call in a thread or task that has entered no block itself.

    A block can attach a hook, which is code that sees all the ops of a framework, even those on helper threads. If such
    a hook saw the call, `hook_thread` is the id of the thread that entered that block.
    """
    outer_session = process_session if hook_thread is None else None  # a block's hook records only inside blocks
    try:
        waiting_context = None if _is_started_by_python() else _waiting_context()
    except Exception:  # noqa: BLE001 - it is not known which thread waits, so the latest block is the best guess
        return CallSurroundings(_session_of_latest_block(hook_thread), innermost_running_op())
    if waiting_context is not None:
        frame = innermost_running_op() or _first_running(waiting_context.get(top_frame))
        return CallSurroundings(waiting_context.get(block_session, outer_session), frame)
    if hook_thread not in (None, threading.get_ident()):
        return CallSurroundings(_session_of_latest_block(hook_thread), innermost_running_op())
    return CallSurroundings(outer_session, innermost_running_op())


def _waiting_context() -> Context | None:
    """Return the context variables of the thread that waits for this one, or None if this is no helper thread."""
    for adapter in map(adapters.load, adapters.imported_frameworks()):
        if hasattr(adapter, "waiting_context"):  # An adapter is optrace's plugin for one framework.
            context = cast("HelperThreads", adapter).waiting_context()
            if context is not None:
                return context
    return None


def _is_started_by_python() -> bool:
    """Return whether this is the main thread or a `threading.Thread`.

    `threading.current_thread` is not used, since it would add a helper thread to the threads that the program sees.
    """
    known_threads = vars(threading)["_active"]
    thread = known_threads.get(threading.get_ident())
    is_python_thread.set(thread is not None and type(thread).__name__ != "_DummyThread")
    return is_python_thread.get()


def _session_of_latest_block(thread: int | None) -> Any:
    """Return the session of the latest open block of the thread with this id, or of any thread if `thread` is None.

    If there is no such block, return the process's session.
    """
    for block_thread, session in reversed(list(_open_blocks.values())):
        if thread in (None, block_thread):
            return session
    return process_session


def call_user_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that the user's program gave to optrace.

    Signal handlers and forks are deferred while optrace's own code runs. When optrace finds this function on Python's
    stack, it does not defer them, since the user's function may block for a long time.
    """
    return function(*args, **kwargs)


def set_process_session(session: Any) -> None:
    global process_session
    process_session = session
    _update_capture_flag()


class _SessionBlock:
    """The context manager that `using_session` returns. It is a class because that is quicker than a generator."""

    def __init__(self, session: Any) -> None:
        self._session = session

    def __enter__(self) -> None:
        self._token = block_session.set(self._session)
        _open_blocks[self] = (threading.get_ident(), self._session)
        if self._session is not None:
            _update_capture_flag(added_blocks=1)

    def __exit__(self, *_: object) -> None:
        if self._session is not None:
            _update_capture_flag(added_blocks=-1)
        del _open_blocks[self]
        block_session.reset(self._token)


def using_session(session: Any) -> AbstractContextManager[None]:
    """Give the calls of this thread or task to `session` until the `with` block ends. None records nothing."""
    return _SessionBlock(session)


def paused() -> AbstractContextManager[None]:
    """Record nothing in this thread or task until the `with` block ends."""
    return using_session(None)


def turn_off() -> None:
    """End the process's session, whether `GEN_CASE` or `optrace.set_mode` started it. Blocks keep theirs."""
    set_process_session(None)


def _update_capture_flag(added_blocks: int = 0) -> None:
    global is_capture_on, _recording_blocks
    with _lock:
        _recording_blocks += added_blocks
        is_capture_on = _recording_blocks > 0 or process_session is not None


def _renew_lock() -> None:
    """Give a forked child a new lock, since another thread of the parent may have held the old one."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
