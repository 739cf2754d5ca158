"""The option `--hook triton`, which records every launch of every Triton kernel, compiled or interpreted.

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
from .launches import attached_recorders, op_of_kernel, record_run


@contextmanager
def attach(recorder: Recorder, everywhere: bool) -> Iterator[None]:
    """Pass the launches of all threads to the recorder, until the `with` block ends.

    `everywhere` asks for the launches of other threads too, and is ignored. Those are always included, because a
    backward pass launches its kernels from autograd's threads.
    """
    _wrap_launch_methods()
    attached_recorders.append(recorder)
    try:
        yield
    finally:
        attached_recorders.remove(recorder)


@cache
def _wrap_launch_methods() -> None:
    """Wrap the methods that launch kernels, once. The wrappers stay, and do nothing while no recorder is attached."""
    # With this, launches of already compiled kernels are recorded too, and the autotuner's timing launches are not.
    patch_triton()
    for cls in (JITFunction, InterpretedFunction):
        cls.run = _with_recording(cls.run)


def _with_recording(run: Function) -> Function:
    """Return a replacement for a kernel class's `run` method, which records each launch."""

    @wraps(run)
    def recording_run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A kernel with this attribute is decorated with `@optrace.op`, and records its own launches.
        if not attached_recorders or hasattr(kernel, "__optrace_op__"):
            return run(kernel, *args, **kwargs)
        op = op_of_kernel(kernel.fn)  # optrace's description of the kernel
        # The recorder that was attached last gets the launch. `record_run` makes the launch and records it.
        return record_run(attached_recorders[-1], op, run.__get__(kernel), args, kwargs)

    return recording_run
