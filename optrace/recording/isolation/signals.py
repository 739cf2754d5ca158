"""Deferring the program's signal handlers while optrace works, as Python defers them while a C function runs.

Python runs a handler between any two instructions of the main thread. If the handler raised an exception inside
optrace, then optrace or the standard library could mistake it for a failure of the disk. It could also leave a file
half written. So each handler is wrapped. The wrapper defers a signal that arrives during optrace's work, and optrace
calls `run_deferred_handlers` whenever it returns to the program. `signal.getsignal` still returns the program's
handlers, and not the wrappers.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Hashable
from functools import partial, wraps
from importlib import import_module
from types import FrameType
from typing import Any

from optrace.recording.isolation.hook_exceptions import make_sure_program_gets
from optrace.recording.isolation.work_owner import WorkOwner, counts_as_work_of, work_owner_of

# optrace may be stuck, say on a full pipe. If a signal has been deferred this long, a repeat of it runs at once.
_LONGEST_WAIT_SECONDS = 3.0
_SIGACTION_BYTES = 512  # more than C's `struct sigaction` takes on any system

# `signal.signal` and `signal.getsignal` call into `_signal` each time, so replacing its functions affects every caller.
_c_signal: Any = import_module("_signal")
_set_handler = _c_signal.signal
_get_handler = _c_signal.getsignal

# The functions that the main thread must call as soon as it leaves optrace. A handler's key is its signal's number, so
# a repeated signal is handled once. The keys "exception" and "guard" are for two other deferred tasks, made below.
deferred_handlers: dict[Hashable, Callable[[], object]] = {}

_arrival_times: dict[int, float] = {}  # when each signal was last deferred, by its number
_are_handlers_guarded = False


class _GuardedHandler:
    """A signal handler that runs the program's `handler` at once, or later if optrace is at work."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # The owner says whose code was interrupted: the program's, optrace's, or a callback that optrace has called.
        owner = work_owner_of(frame)
        if owner is WorkOwner.OPTRACE and not _is_overdue(number):
            self._defer(number)
            return
        if owner is WorkOwner.OPTRACE:
            deferred_handlers.pop(number, None)
        try:
            self.handler(number, frame)
        except BaseException as error:
            if owner is not WorkOwner.PROGRAM:  # optrace may catch the exception, so it is raised again afterwards
                deferred_handlers["exception"] = partial(_raise, error)
            else:
                # This keeps the exception from being lost in a framework's C++ code on its way to the program.
                make_sure_program_gets(error, frame)
            if error.__traceback__ is not None:
                error.__traceback__ = error.__traceback__.tb_next  # the program's traceback does not show this frame
            raise

    def _defer(self, number: int) -> None:
        if number not in deferred_handlers:
            _arrival_times[number] = time.monotonic()
            deferred_handlers[number] = lambda: self.handler(number, sys._getframe())


def _is_overdue(number: int) -> bool:
    return number in deferred_handlers and time.monotonic() - _arrival_times[number] > _LONGEST_WAIT_SECONDS


def _raise(error: BaseException) -> None:
    raise error


def run_deferred_handlers() -> None:
    """Run the deferred handlers, if this is the main thread and the caller is about to return to the program."""
    if _is_main_thread() and work_owner_of(sys._getframe(1).f_back) is WorkOwner.PROGRAM:
        _run_all_deferred()


@counts_as_work_of(WorkOwner.PROGRAM)  # so a signal that arrives during this function is not deferred
def _run_all_deferred() -> None:
    """Run each deferred handler, even if an earlier one raises."""
    if deferred_handlers:
        try:
            _, run_handler = deferred_handlers.popitem()
            run_handler()
        except BaseException as error:
            make_sure_program_gets(error, sys._getframe())
            raise
        finally:
            _run_all_deferred()


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def guard_handlers(for_all_threads: bool = False) -> None:
    """Wrap the program's signal handlers in `_GuardedHandler`, and also the handlers that it sets later.

    Only the main thread can set a handler. If another thread calls this with `for_all_threads`, the work is deferred
    until the main thread next calls an op. Without `for_all_threads`, such a call does nothing: no handler runs in that
    thread.
    """
    global _are_handlers_guarded
    if _are_handlers_guarded:
        return
    if not _is_main_thread():
        if for_all_threads:
            deferred_handlers["guard"] = guard_handlers
        return
    _c_signal.signal = _set_guarded_handler
    _c_signal.getsignal = _get_program_handler
    for number in _c_signal.valid_signals():
        if callable(_get_handler(number)):
            _guard_existing_handler(number)
    _are_handlers_guarded = True


def _guard_existing_handler(number: int) -> None:
    """Wrap a signal's Python handler, and then restore the signal's C `sigaction`, which a library may have set."""
    import ctypes  # not needed while capture is off

    sigaction = ctypes.CDLL(None).sigaction
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, action)
    _set_guarded_handler(number, _get_program_handler(number))
    sigaction(number, action, None)


@wraps(_set_handler)
def _set_guarded_handler(number: int, handler: Any, /) -> Any:
    return _unwrapped(_set_handler(number, _GuardedHandler(handler) if callable(handler) else handler))


@wraps(_get_handler)
def _get_program_handler(number: int, /) -> Any:
    return _unwrapped(_get_handler(number))


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _GuardedHandler) else handler


os.register_at_fork(after_in_child=deferred_handlers.clear)  # the signals were sent to the parent
