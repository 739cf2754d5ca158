"""`optrace.tap`, which records one value under a name. Each call of it is called a tap.

Under `jax.jit` or `torch.compile`, the compiled code is made to record the value each time that it runs. A *tracer* is
JAX's stand-in for an array while it compiles.
"""

import sys
from typing import TypeVar

from optrace.recording import notices
from optrace.recording.dispatcher import Dispatcher
from optrace.recording.wrapping import jax_tracing, torch_graphs
from optrace.recording.wrapping.compiled_ops import is_being_compiled
from optrace.runtime import stack
from optrace.runtime.layers import return_unchanged, tap_named

T = TypeVar("T")

_dispatcher = Dispatcher()  # runs a call of an op, and records it


def tap(name: str, value: T) -> T:
    """Record a tensor, or a tuple, list or dict of them, as a call of an op with this name. Return the same object.

    It works in any framework, and also under `jax.jit` and `torch.compile`. With capture off it does nothing.
    """
    if is_being_compiled():  # by `torch.compile`
        if stack.is_capture_on and isinstance(name, str):
            torch_graphs.add_tap(name, value)
    elif not stack.is_capture_on:
        jax_tracing.note_skipped_tap(value)  # If JAX is compiling this code, it must do so again when capture starts.
    elif not isinstance(name, str) or not name:  # Raising would make the program depend on whether capture is on.
        notices.warn_once('a tap was not recorded, because it has no name; write optrace.tap("name", value)')
    elif jax_tracing.has_tracers(value):
        # A tap is recorded as a call of the op `tap_named(name)`, whose function returns its argument.
        jax_tracing.add_call(tap_named(name), return_unchanged, (value,), {}, sys._getframe().f_back)
    else:
        _dispatcher.call(tap_named(name), return_unchanged, (value,), {}, sys._getframe().f_back)
    return value
