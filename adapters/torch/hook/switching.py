"""Taking optrace's dispatch mode off a thread's stack of modes outside the chosen steps, and putting it back.

A dispatch mode is an object to which PyTorch's dispatcher hands each op. With none on the stack, ops run at full
speed. The program may have modes of its own there, and each of those is popped from the top when its block ends.
"""

import threading
from typing import Any

import torch

from .mode import mode_of_thread
from .steps import is_in_backward_pass


class _ThreadSwitch(threading.local):
    """Whether this thread's mode was taken off its stack here. PyTorch also takes it off while it runs an op."""

    is_off = False


_switch = _ThreadSwitch()


def switch(is_on: bool) -> None:
    """Let this thread's ops go to optrace's mode, or let them pass it by."""
    mode = mode_of_thread()
    if is_in_backward_pass():  # Autograd restores the stack after each of its steps, so a change would not last.
        return
    if not is_on or not mode.recorders:
        if _is_on_stack(mode):
            _push_all([other for other in _pop_all() if other is not mode])
            _switch.is_off = True
    elif _switch.is_off:
        if not _is_on_stack(mode):
            _push_all([mode, *_pop_all()])  # It goes below the program's modes, so that those stay on top.
        _switch.is_off = False
    if not mode.recorders:
        _switch.is_off = False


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
