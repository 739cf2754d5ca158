"""`--hook triton`, which records every launch of every Triton kernel, compiled or interpreted.

A `Recorder` is the object of optrace that runs a call and records it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from optrace.model.protocols import Function, Recorder

from .kernels import patch_triton
from .launches import hook_recorders, op_of_kernel, record_run


@contextmanager
def attach(recorder: Recorder, everywhere: bool) -> Iterator[None]:
    """Hand the launches of all threads to the recorder.

    `everywhere`, which asks for other threads too, is ignored. They are always included, because a backward pass
    launches its kernels from autograd's threads.
    """
    _wrap_launch_methods()
    hook_recorders.append(recorder)
    try:
        yield
    finally:
        hook_recorders.remove(recorder)


@cache
def _wrap_launch_methods() -> None:
    """Wrap the methods that launch kernels, once. The wrappers stay, and do nothing while no recorder is attached."""
    # This records the launches of compiled kernels, and leaves out those with which the autotuner times a kernel.
    patch_triton()
    for cls in (JITFunction, InterpretedFunction):
        cls.run = _with_recording(cls.run)


def _with_recording(run: Function) -> Function:
    """Return a replacement for a kernel class's `run` method, which records each launch."""

    @wraps(run)
    def recording_run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not hook_recorders or hasattr(kernel, "__optrace_op__"):  # a decorated kernel records itself
            return run(kernel, *args, **kwargs)
        # The recorder that was attached last gets the launch. `record_run` runs it and records it.
        return record_run(hook_recorders[-1], op_of_kernel(kernel.fn), run.__get__(kernel), args, kwargs)

    return recording_run
