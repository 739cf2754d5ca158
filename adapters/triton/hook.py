"""`--hook triton`, which records every launch of every Triton kernel, compiled or interpreted.

A `Recorder` is the object of optrace that runs a call and records it. An `Op` describes the operator that is called.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from optrace.adapter_api import op_of_function
from optrace.model.protocols import Function, Op, Recorder

from .kernels import hide_autotuning, record_launch

_recorders: list[Recorder] = []  # those that are attached; the last one gets the launches


@contextmanager
def attach(recorder: Recorder, everywhere: bool) -> Iterator[None]:
    """Hand the launches of all threads to the recorder.

    `everywhere`, which asks for other threads too, is ignored. They are always included, because a backward pass
    launches its kernels from autograd's threads.
    """
    _patch_triton()
    _recorders.append(recorder)
    try:
        yield
    finally:
        _recorders.remove(recorder)


@cache
def _patch_triton() -> None:
    """Wrap the methods that launch kernels, once. The wrappers stay, and do nothing while no recorder is attached."""
    hide_autotuning()
    for cls in (JITFunction, InterpretedFunction):
        cls.run = _with_recording(cls.run)


def _with_recording(run: Function) -> Function:
    """Return a replacement for a kernel class's `run` method, which records each launch."""

    @wraps(run)
    def recording_run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _recorders or hasattr(kernel, "__optrace_op__"):  # a decorated kernel records itself
            return run(kernel, *args, **kwargs)
        return record_launch(_recorders[-1], _op_of_kernel(kernel.fn), run.__get__(kernel), args, kwargs)

    return recording_run


@cache
def _op_of_kernel(function: Function) -> Op:
    op = op_of_function(function)
    op.real_integers = True  # its integer tensors are usually indices or offsets, so random values will not do
    return op
