"""Recording and replaying the launches of Triton kernels.

A launch is recorded as a call that returns nothing. Its grid and its options, such as `num_warps`, are no arguments of
the kernel, so the case keeps them apart, in its `params`. A `Recorder` is the object of optrace that runs a call and
records it.
"""

import sys
from functools import cache, wraps
from types import FrameType
from typing import Any

import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface

from optrace import register_type
from optrace.adapter_api import is_capture_on, paused
from optrace.model.protocols import Function, Op, Recorder

register_type(tl.dtype, lambda dtype: dtype.name, tl.dtype, "triton.dtype")
register_type(tl.constexpr, lambda constant: constant.value, tl.constexpr, "triton.constexpr")


def recognises(kernel: Any) -> bool:
    """Return whether the object is a Triton kernel."""
    return isinstance(kernel, KernelInterface)


def function_of(kernel: Any) -> Function:
    """Return the Python function that the kernel was made from."""
    function: Function = _innermost_kernel(kernel).fn
    return function


def _innermost_kernel(kernel: Any) -> Any:
    """Return the `triton.jit` kernel below any autotuner and heuristics.

    Launches are recorded there, because the grid depends on the arguments that those wrappers choose.
    """
    while isinstance(kernel.fn, KernelInterface):
        kernel = kernel.fn
    return kernel


def record(kernel: Any, op: Op, recorder: Recorder) -> Any:
    """Patch the kernel so that its launches are recorded, and return it.

    It is patched in place, because other Triton kernels could not call a wrapper around it.
    """
    innermost = _innermost_kernel(kernel)
    hide_autotuning()

    def run(*args: Any, **kwargs: Any) -> Any:
        original_run = type(innermost).run.__get__(innermost)
        if is_capture_on():
            return record_launch(recorder, op, original_run, args, kwargs)
        return original_run(*args, **kwargs)

    innermost.run = run
    kernel.__optrace_op__ = innermost.__optrace_op__ = op
    return kernel


def record_launch(recorder: Recorder, op: Op, run: Function, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Return `run(*args, **keywords)`, and record the launch. `run` is the kernel's bound method of that name."""
    if keywords.get("warmup"):  # this only compiles the kernel
        return run(*args, **keywords)
    kwargs, options = _split_keywords(op, args, keywords)
    compiled_kernel = None  # Triton's `run` returns this to the program, but it is no result of the op

    def launch(*args: Any, **kwargs: Any) -> None:
        nonlocal compiled_kernel
        compiled_kernel = run(*args, **kwargs, **options, warmup=False)

    caller = _first_frame_outside_triton(sys._getframe(2))  # frame 1 is the patched `run`
    recorder.call(op, launch, args, kwargs, caller, params=options)
    return compiled_kernel


def _split_keywords(op: Op, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the kernel's own keyword arguments, and the launch options. A grid that is a function is evaluated."""
    parameters = {*op.parameters, *op.defaults}
    kwargs = {name: value for name, value in keywords.items() if name in parameters}
    options = {name: value for name, value in keywords.items() if name not in parameters and name != "warmup"}
    grid = options["grid"]
    if callable(grid):
        positional = dict(zip(op.parameters, args, strict=False))
        options["grid"] = grid({**op.defaults, **positional, **kwargs})
    return kwargs, options


def _first_frame_outside_triton(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("triton."):
        frame = frame.f_back
    return frame


@cache
def hide_autotuning() -> None:
    """Patch Triton's autotuner, once, so that the launches with which it times a kernel are not recorded."""
    bench = Autotuner._bench

    @wraps(bench)
    def unrecorded_bench(*args: Any, **kwargs: Any) -> Any:
        with paused():
            return bench(*args, **kwargs)

    Autotuner._bench = unrecorded_bench


def launcher(kernel: Any) -> Function:
    """Return a function that launches the kernel with a case's arguments, grid and options."""
    innermost = _innermost_kernel(kernel)

    def launch_case(
        *args: Any, grid: Any, num_warps: Any = None, num_stages: Any = None, num_ctas: Any = None, **kwargs: Any
    ) -> None:
        options = {"num_warps": num_warps, "num_stages": num_stages, "num_ctas": num_ctas}
        given_options = {name: value for name, value in options.items() if value is not None}
        innermost[tuple(grid)](*args, **kwargs, **given_options)

    return launch_case
