"""`--hook triton`: every launch of every kernel, compiled or interpreted."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from optrace.model.op import Op
from optrace.model.protocols import Function, Recorder
from optrace.runtime.functions import op_of_function

from .kernels import hide_autotuning, launch

_recorders: list[Recorder] = []


@contextmanager
def attach(recorder: Recorder, everywhere: bool) -> Iterator[None]:
    """Always in every thread, since a backward pass launches its kernels from autograd's."""
    _install()
    _recorders.append(recorder)
    try:
        yield
    finally:
        _recorders.remove(recorder)


@cache
def _install() -> None:
    hide_autotuning()
    for cls in (JITFunction, InterpretedFunction):
        cls.run = _hooked(cls.run)


def _hooked(run: Function) -> Function:
    @wraps(run)
    def hooked(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _recorders or hasattr(kernel, "__optrace_op__"):  # a decorated kernel records itself
            return run(kernel, *args, **kwargs)
        return launch(_recorders[-1], _op(kernel.fn), run.__get__(kernel), args, kwargs)

    return hooked


@cache
def _op(function: Function) -> Op:
    op = op_of_function(function)
    op.real_integers = True
    return op
