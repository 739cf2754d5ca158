"""`optrace.tap`, which records one value under a name.

A `TapOp` describes the op of one tap, and the dispatcher runs a call and passes it to whatever records it.
"""

import sys
from functools import lru_cache
from typing import TypeVar

from optrace.recording.decorator import dispatcher
from optrace.recording.wrapping.compiled_ops import is_being_compiled, note_compiled
from optrace.runtime import stack
from optrace.runtime.layers import TapOp, return_unchanged

T = TypeVar("T")


def tap(name: str, value: T) -> T:
    """Record a tensor, or a tuple, list or dict of them, as a call of an op with this name. Return the same object.

    It works in any framework, and also under `jax.jit` and `torch.compile`. With capture off it does nothing.
    """
    if not stack.is_capture_on:
        return value
    if is_being_compiled():
        note_compiled(name)
        return value
    dispatcher.call(_op_named(str(name)), return_unchanged, (value,), {}, sys._getframe().f_back)
    return value


@lru_cache(16384)
def _op_named(name: str) -> TapOp:
    return TapOp(name, "tap")
