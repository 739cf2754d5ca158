"""Turning the recording of PyTorch's ops off and on for a thread, so that steps which are not recorded run quickly.

A *step* is one turn of the program's main loop, and the user may choose which steps to record. A *dispatch mode* is an
object, on a stack of each thread, to which PyTorch hands each op. optrace's mode passes the op to a `Recorder`, which
runs and records it. To *switch off* is to take that mode off the stack. With no mode there, ops run at full speed.

A thread also has *dispatch keys*: flags that must say whether its stack has any mode. Three things restore, when they
end, the keys that they began with: `inference_mode`, a function that `torch.compile` made, and each part of a backward
pass. So the keys are repaired after `inference_mode`, and no switch is made inside the other two.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import FrameType
from typing import Any
from weakref import WeakSet

import torch

from optrace.adapter_api import report_missed_calls
from optrace.model.protocols import Recorder

from .mode import attach as attach_mode
from .mode import mode_of_thread
from .steps import hide_from_dynamo, is_in_backward_pass


class _ThreadSwitch(threading.local):
    """Whether one thread has switched optrace's mode off."""

    is_off = False  # whether this file took the mode off the stack. PyTorch, too, takes it off while an op runs.
    was_ever_off = False
    must_stay_on = False  # whether a step has ended where no switch can be made, as later steps may too


_switch = _ThreadSwitch()
_unhooked_threads: WeakSet[threading.Thread] = WeakSet()  # the threads that have switched the mode off


@contextmanager
def attach(recorder: Recorder, everywhere: bool) -> Iterator[None]:
    """Within the `with` block, pass this thread's ops to the recorder. `everywhere` adds threads that start later."""
    with ExitStack() as attached:
        attached.enter_context(attach_mode(recorder, everywhere))
        if everywhere:
            attached.enter_context(_switching_on_before_new_threads())
        yield


@contextmanager
def _switching_on_before_new_threads() -> Iterator[None]:
    """Make a thread switch its mode on before it starts another thread.

    The new thread may begin a step that is to be recorded, and it could not switch on the first thread's mode.
    """
    thread_class: Any = threading.Thread
    start_thread = thread_class.start

    @wraps(start_thread)
    @hide_from_dynamo  # Dynamo, which is PyTorch's compiler, must not compile this.
    def switch_on_and_start(thread: threading.Thread) -> None:
        if _switch.is_off and _can_switch():
            switch(is_on=True)
        start_thread(thread)

    thread_class.start = switch_on_and_start
    try:
        yield
    finally:
        thread_class.start = start_thread


def unhooked_threads() -> list[int]:
    """Return the ids of the running threads that have switched the mode off, so that their ops are not recorded."""
    return [thread.ident for thread in threading.enumerate() if thread.ident and thread in _unhooked_threads]


def switch(is_on: bool) -> None:
    """Switch optrace's mode on or off for this thread, if that is possible at this point."""
    mode = mode_of_thread()
    if not mode.recorders:  # `attach` was not called, or its block has just ended.
        _switch_off(mode)
        _switch.is_off = False
        _switch.must_stay_on = False
    elif is_on and not _switch.is_off:
        return
    elif not _can_switch():
        _switch.must_stay_on = True
        if is_on:  # The user is told that these ops were not recorded.
            report_missed_calls("the first ops of a step that began in compiled code or in a backward pass")
    elif is_on or _switch.must_stay_on:
        _switch_on(mode)
    else:
        _switch_off(mode)
    if _switch.is_off:
        _unhooked_threads.add(threading.current_thread())
    else:
        _unhooked_threads.discard(threading.current_thread())


def _can_switch() -> bool:
    return not (is_in_backward_pass() or _is_in_compiled_function(sys._getframe()))


def _switch_off(mode: object) -> None:
    if _is_on_stack(mode):
        _push_all([other for other in _pop_all() if other is not mode])
        _switch.is_off = True
        _switch.was_ever_off = True


def _switch_on(mode: object) -> None:
    if _switch.is_off and not _is_on_stack(mode):
        _push_all([mode, *_pop_all()])  # It goes below the program's modes, so that those stay on top.
    _switch.is_off = False


def _is_in_compiled_function(frame: FrameType | None) -> bool:
    """Return whether the frame runs inside a function that `torch.compile` made, between two of its graphs."""
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"].startswith("torch."):
            return True
        frame = frame.f_back
    return False


def _is_on_stack(mode: object) -> bool:
    depth = torch._C._len_torch_dispatch_stack()
    return any(torch._C._get_dispatch_stack_at(index) is mode for index in range(depth))


def _pop_all() -> list[Any]:
    """Empty the stack, and return its modes from the bottom up."""
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    return modes[::-1]


def _push_all(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def _repair_keys() -> None:
    """Make the dispatch keys agree with the stack.

    PyTorch sets the keys only when the first mode is pushed and when the last is popped, so this does both.
    """
    modes = _pop_all()
    _push_all([mode_of_thread()])
    _pop_all()
    _push_all(modes)


_leave_inference_mode = torch.inference_mode.__exit__


@wraps(_leave_inference_mode)
@hide_from_dynamo
def _leave_inference_mode_and_repair_keys(*args: Any) -> None:
    _leave_inference_mode(*args)
    if _switch.was_ever_off:
        _repair_keys()


torch.inference_mode.__exit__ = _leave_inference_mode_and_repair_keys  # type: ignore[method-assign]
