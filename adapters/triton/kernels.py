"""Triton kernels as ops. A launch's grid and options are the case's params, and it returns nothing."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface

from optrace.model.op import Op
from optrace.model.protocols import Function, Recorder
from optrace.runtime import stack
from optrace.runtime.types import register_type

register_type(tl.dtype, lambda dtype: dtype.name, tl.dtype, "triton.dtype")
register_type(tl.constexpr, lambda constant: constant.value, tl.constexpr, "triton.constexpr")


def recognises(kernel: Any) -> bool:
    return isinstance(kernel, KernelInterface)


def function_of(kernel: Any) -> Function:
    """The Python function that the kernel was made from."""
    function: Function = _jitted(kernel).fn
    return function


def _jitted(kernel: Any) -> Any:
    """Under any autotuner and heuristics. A launch is recorded as they settle it, since the grid depends on that."""
    while isinstance(kernel.fn, KernelInterface):
        kernel = kernel.fn
    return kernel


def record(kernel: Any, op: Op, recorder: Recorder) -> Any:
    """The kernel itself, so that other kernels can still call it."""
    jitted = _jitted(kernel)
    hide_autotuning()

    def run(*args: Any, **kwargs: Any) -> Any:
        plain = type(jitted).run.__get__(jitted)
        return launch(recorder, op, plain, args, kwargs) if stack.is_capture_on else plain(*args, **kwargs)

    jitted.run = run
    kernel.__optrace_op__ = jitted.__optrace_op__ = op
    return kernel


def launch(recorder: Recorder, op: Op, run: Callable[..., Any], args: tuple[Any, ...], given: dict[str, Any]) -> Any:
    if given.get("warmup"):
        return run(*args, **given)
    names = {*op.parameters, *op.defaults}
    kwargs = {name: value for name, value in given.items() if name in names}
    options = {name: value for name, value in given.items() if name not in names and name != "warmup"}
    if callable(options["grid"]):
        options["grid"] = options["grid"]({**op.defaults, **dict(zip(op.parameters, args, strict=False)), **kwargs})
    compiled = []  # what `run` returns is the program's, not the op's result

    def launched(*args: Any, **kwargs: Any) -> None:
        compiled.append(run(*args, **kwargs, **options, warmup=False))

    caller = sys._getframe(2)
    while caller.f_back and caller.f_globals.get("__name__", "").startswith("triton."):
        caller = caller.f_back
    recorder.call(op, launched, args, kwargs, caller, params=options)
    return compiled[0]


@cache
def hide_autotuning() -> None:
    """An autotuner's trial launches are not the program's calls."""
    bench = Autotuner._bench

    @wraps(bench)
    def paused(*args: Any, **kwargs: Any) -> Any:
        with stack.paused():
            return bench(*args, **kwargs)

    Autotuner._bench = paused


def launcher(kernel: Any) -> Function:
    jitted = _jitted(kernel)

    def launch_case(
        *args: Any, grid: Any, num_warps: Any = None, num_stages: Any = None, num_ctas: Any = None, **kwargs: Any
    ) -> None:
        options = {"num_warps": num_warps, "num_stages": num_stages, "num_ctas": num_ctas}
        jitted[tuple(grid)](*args, **kwargs, **{name: value for name, value in options.items() if value is not None})

    return launch_case
