"""Recording the launches of Triton kernels.

A launch is recorded as a call that returns nothing. Its grid and its options, such as `num_warps`, are not arguments of
the kernel, so they are recorded apart, as `params`. A `Recorder` is the object of optrace that runs a call and records
it. An `Op` is optrace's description of a kernel.
"""

import operator
import sys
from functools import cache, wraps
from types import FrameType
from typing import Any

from triton.runtime.autotuner import Autotuner

from optrace.adapter_api import is_keeping_values, op_of_function, paused
from optrace.model.protocols import Function, Op, Recorder

from .addresses import unwrap_addresses, wrap_addresses

_LAUNCHING_PACKAGES = ("triton.", f"{__package__}.")  # Their frames lie between the program and a launch.

# the recorders of the option `--hook triton`, which records all kernels. The last one gets the launches.
attached_recorders: list[Recorder] = []


def recorder_and_op_for(kernel: Any) -> tuple[Recorder, Op] | None:
    """Return the recorder and the op for the launches of a `triton.jit` kernel, or None if nothing records them."""
    if hasattr(kernel, "__optrace_recorder__"):  # The kernel is decorated with `@optrace.op`.
        return kernel.__optrace_recorder__, kernel.__optrace_op__
    return (attached_recorders[-1], op_of_kernel(kernel.fn)) if attached_recorders else None


@cache
def op_of_kernel(function: Function) -> Op:
    """Return the op for a kernel without `@optrace.op`, given the Python function that it was made from."""
    op = op_of_function(function)
    # This says that replay must not make up the values of integer tensors, which are usually indices or offsets.
    op.real_integers = True
    return op


def record_run(recorder: Recorder, op: Op, run: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Return `run(*args, **keywords)`, and record the launch. `run` is the kernel's bound method `run`."""
    if keywords.get("warmup"):  # This only compiles the kernel.
        return run(*args, **keywords)
    kwargs, options = _split_keywords(op, run.__self__.arg_names, args, keywords)
    compiled_kernel = None  # Triton's `run` returns this to the program, but it is not recorded.

    def launch(*args: Any, **kwargs: Any) -> None:
        nonlocal compiled_kernel
        compiled_kernel = run(*args, **kwargs, **options, warmup=False)

    record_launch(recorder, op, launch, args, kwargs, options)
    return compiled_kernel


def _split_keywords(
    op: Op, parameters: list[str], args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the kernel's own keyword arguments, and the launch options. The grid becomes a tuple of integers."""
    kwargs = {name: value for name, value in keywords.items() if name in parameters}
    options = {name: value for name, value in keywords.items() if name not in parameters and name != "warmup"}
    grid = options["grid"]
    if callable(grid):
        positional = dict(zip(op.parameters, args, strict=False))
        grid = grid({**op.defaults, **positional, **kwargs})
    options["grid"] = tuple(map(operator.index, grid))
    return kwargs, options


def record_launch(
    recorder: Recorder, op: Op, launch: Function, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]
) -> None:
    """Call `launch(*args, **kwargs)`, and record that as a call of the op, with its grid and other `options`."""
    caller = _first_frame_of_program(sys._getframe(1))
    # Addresses matter only if the values of tensors are recorded, and the user has selected this op.
    if not (is_keeping_values() and recorder.wants(op)):
        recorder.call(op, launch, args, kwargs, caller, params=options)
        return

    def launch_with_integers(*args: Any, **kwargs: Any) -> None:
        launch(*unwrap_addresses(args), **{name: unwrap_addresses(value) for name, value in kwargs.items()})

    with paused():  # Looking for addresses reads tensors, and those reads must not be recorded.
        # An integer that is an address is wrapped together with the tensor that it points into, so that this tensor is
        # recorded too. `launch_with_integers` unwraps it again.
        args = wrap_addresses(args)
        kwargs = {name: wrap_addresses(value) for name, value in kwargs.items()}
    recorder.call(op, launch_with_integers, args, kwargs, caller, params=options)


def _first_frame_of_program(frame: FrameType) -> FrameType:
    """Return the nearest calling frame that belongs neither to Triton nor to this package."""
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LAUNCHING_PACKAGES):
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
