"""Making the program's signal handlers wait while optrace works, as they wait while a C function runs.

Python runs a handler between any two instructions of the main thread. An exception that it raised inside optrace could
be taken for a failure of the disk, even by the standard library, and could leave a case half written. So each handler
is wrapped. The wrapper puts a signal aside if it arrives inside optrace, and optrace calls `run_deferred_handlers`
whenever it hands control back to the program. The `signal` module still shows the program its own handlers.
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

from optrace.recording.isolation.hook_exceptions import follow_out_of_hook
from optrace.recording.isolation.places import CodePlace, counts_as_work_of, place_of

# optrace may be stuck, say on a full pipe. A signal that has waited this long is handled when it arrives again.
_LONGEST_WAIT_SECONDS = 3.0
_SIGACTION_BYTES = 512  # more than C's `struct sigaction` takes on any system

# `signal.signal` and `signal.getsignal` call into `_signal` each time, so replacing its functions affects every caller.
_c_signal: Any = import_module("_signal")
_set_handler = _c_signal.signal
_get_handler = _c_signal.getsignal

# What the main thread must do as soon as it leaves optrace. A signal's key is its number, so repeats merge.
deferred_handlers: dict[Hashable, Callable[[], object]] = {}

_arrival_times: dict[int, float] = {}  # when each signal last began to wait, by its number
_are_handlers_guarded = False


class _GuardedHandler:
    """A signal handler that runs the program's `handler` at once, or later if optrace is at work."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # The place says whose code was interrupted: the program's, optrace's, or a callback that optrace has called.
        place = place_of(frame)
        if place is CodePlace.OPTRACE and not _is_overdue(number):
            self._put_aside(number)
            return
        if place is CodePlace.OPTRACE:
            deferred_handlers.pop(number, None)
        try:
            self.handler(number, frame)
        except BaseException as error:
            if place is not CodePlace.PROGRAM:  # optrace may catch the exception, so it is raised again afterwards
                deferred_handlers["exception"] = partial(_raise, error)
            else:
                # This keeps the exception from being lost in a framework's C++ code on its way to the program.
                follow_out_of_hook(error, frame)
            if error.__traceback__ is not None:
                error.__traceback__ = error.__traceback__.tb_next  # the program's traceback does not show this frame
            raise

    def _put_aside(self, number: int) -> None:
        if number not in deferred_handlers:
            _arrival_times[number] = time.monotonic()
            deferred_handlers[number] = lambda: self.handler(number, sys._getframe())


def _is_overdue(number: int) -> bool:
    return number in deferred_handlers and time.monotonic() - _arrival_times[number] > _LONGEST_WAIT_SECONDS


def _raise(error: BaseException) -> None:
    raise error


def run_deferred_handlers() -> None:
    """Run the handlers that wait, if the caller is about to return to the program in the main thread."""
    if _is_main_thread() and place_of(sys._getframe(1).f_back) is CodePlace.PROGRAM:
        _run_all_waiting()


@counts_as_work_of(CodePlace.PROGRAM)  # so a signal that arrives in here does not wait
def _run_all_waiting() -> None:
    """Run each waiting handler, even if an earlier one raises."""
    if deferred_handlers:
        try:
            _, run_handler = deferred_handlers.popitem()
            run_handler()
        except BaseException as error:
            follow_out_of_hook(error, sys._getframe())
            raise
        finally:
            _run_all_waiting()


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def guard_handlers(for_all_threads: bool = False) -> None:
    """Wrap the program's handlers, and those that it sets later.

    Only the main thread can do that, and only it runs handlers. If another thread starts capture `for_all_threads`,
    the main thread does it at its next call of an op.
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
    """Wrap a signal's handler, and keep the system's `sigaction` for it, which C code may have changed."""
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
