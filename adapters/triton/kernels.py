"""The functions that optrace calls to apply `@optrace.op` to a Triton kernel, and to replay a launch on a kernel.

The protocol `Kernels` in `optrace.model.protocols` fixes their names. The names that are imported as `x as x` are more
such functions. A `Recorder` is the object of optrace that runs a call and records it. An `Op` is optrace's description
of the kernel.
"""

from typing import Any

from triton.runtime.jit import KernelInterface

from optrace.adapter_api import is_capture_on
from optrace.model.protocols import Function, Op, Recorder

from .addresses import register_address_type
from .arguments import register_argument_types
from .arguments import vouches_for as vouches_for
from .compiled import patch_compiled_kernel_launcher
from .launches import hide_autotuning, record_run
from .precision import compute_dtypes_so_far as compute_dtypes_so_far
from .precision import noting_compute_dtypes as noting_compute_dtypes
from .relaunch import launcher as launcher
from .relaunch import wrappers_and_kernel

# These teach optrace to record arguments of Triton's own types, and addresses that are passed as integers.
register_argument_types()
register_address_type()


def recognises(kernel: Any) -> bool:
    """Return whether the object is a Triton kernel."""
    return isinstance(kernel, KernelInterface)


def function_of(kernel: Any) -> Function:
    """Return the Python function that the kernel was made from."""
    # The list has the kernel's wrappers, such as autotuners, and last the `triton.jit` kernel itself.
    function: Function = wrappers_and_kernel(kernel)[-1].fn
    return function


def record(kernel: Any, op: Op, recorder: Recorder) -> Any:
    """Patch the kernel so that its launches are recorded, and return it.

    It is patched in place, because other Triton kernels could not call a wrapper around it. Launches are recorded
    below any autotuner and heuristics, because the grid depends on the arguments that those choose.
    """
    inner_kernel = wrappers_and_kernel(kernel)[-1]
    patch_triton()

    def run(*args: Any, **kwargs: Any) -> Any:
        original_run = type(inner_kernel).run.__get__(inner_kernel)
        if is_capture_on():  # optrace is recording the program.
            return record_run(recorder, op, original_run, args, kwargs)
        return original_run(*args, **kwargs)

    inner_kernel.run = run
    # These mark the kernel as decorated, so that the option `--hook triton`, which records all kernels, does not record
    # its launches a second time.
    inner_kernel.__optrace_recorder__ = recorder
    kernel.__optrace_op__ = inner_kernel.__optrace_op__ = op
    return kernel


def patch_triton() -> None:
    """Patch Triton so that launches of compiled kernels are recorded, and the autotuner's timing launches are not."""
    hide_autotuning()
    patch_compiled_kernel_launcher()
