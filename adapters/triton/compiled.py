"""Recording the launches of a kernel that is already compiled, as in `kernel.warmup(...)[grid](...)`.

Programs launch in this way to save Triton's look-up of the compiled code. Such a launch is recorded in the same form as
`kernel[grid](...)`, and is replayed on the `triton.jit` kernel. A *recorder* is the object of optrace that runs a call
and records it. *Capture is on* while optrace records the program.
"""

import re
import sys
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from triton.compiler import CompiledKernel, make_backend
from triton.runtime import jit

from optrace.adapter_api import is_capture_on, is_keeping_values, paused, report_missed_calls

from .addresses import tensor_at
from .launches import attached_recorders, record_launch, recorder_and_op_for
from .precision import note_precision_of_launch

_GRID_AXES = 3
# A launcher takes the grid, a stream, the code, two kinds of metadata and two hooks, and then the kernel's arguments.
_LEADING_ARGUMENT_COUNT = 9
_JIT_GLOBALS = vars(jit)

_options_by_kernel: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


@cache
def patch_compiled_kernel_launcher() -> None:
    """Patch the property `CompiledKernel.run`, once. It returns the callable through which every launch passes."""
    get_launcher = CompiledKernel.run.fget

    def get_recording_launcher(compiled: Any) -> Any:
        launcher = get_launcher(compiled)
        # A launch as `kernel[grid](...)` comes from Triton's module `jit`, and has been recorded before it gets here.
        is_ordinary_launch = sys._getframe(1).f_globals is _JIT_GLOBALS
        return launcher if is_ordinary_launch else _RecordingLauncher(compiled, launcher)

    CompiledKernel.run = property(get_recording_launcher)


class _RecordingLauncher:
    """Stands in for a compiled kernel's launcher, and records its calls while capture is on."""

    def __init__(self, compiled: Any, launcher: Any) -> None:
        self._compiled = compiled
        self._launcher = launcher

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_launcher"), name)

    def __call__(self, *arguments: Any) -> None:
        if not (is_capture_on() and self._run_and_record(arguments)):
            self._launch(*arguments)

    def _launch(self, *arguments: Any) -> None:
        note_precision_of_launch(self._compiled)  # whether the kernel multiplies in TF32
        self._launcher(*arguments)

    def _run_and_record(self, arguments: tuple[Any, ...]) -> bool:
        """Launch the kernel and record that. Return False, without launching, if this launch is not recorded."""
        leading, args = arguments[:_LEADING_ARGUMENT_COUNT], arguments[_LEADING_ARGUMENT_COUNT:]
        # This is the `triton.jit` kernel that was compiled. Its own `fn` is the Python function.
        kernel: Any = getattr(self._compiled.src, "fn", None)
        if getattr(kernel, "fn", None) is None or len(args) != len(kernel.arg_names):
            # If the option `--hook triton`, which records all kernels, is on, tell the user that this launch is
            # missing.
            if attached_recorders:
                report_missed_calls(
                    f"the Triton kernel {self._compiled.name}, whose Python source does not fit its launch"
                )
            return False
        # The op is optrace's description of the kernel. The result is None if nothing records the kernel.
        recorder_and_op = recorder_and_op_for(kernel)
        if recorder_and_op is None:
            return False
        recorder, op = recorder_and_op
        options = {"grid": tuple(map(int, leading[:_GRID_AXES])), **_options_of(self._compiled)}
        source_args = _arguments_for_jit_kernel(self._compiled.src, args)
        record_launch(recorder, op, partial(self._launch, *leading), source_args, {}, options)
        return True


def _arguments_for_jit_kernel(source: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments with which the `triton.jit` kernel does what the compiled one does with `args`.

    A compiled kernel ignores what is passed for a constant, and accepts an integer address for a pointer. `source` is
    the compiled kernel's `src`, which has its signature and its constants.
    """
    converted = list(args)
    for position, name in enumerate(source.fn.arg_names):
        is_pointer = str(source.signature.get(name)).startswith("*")
        if (position,) in source.constants:
            converted[position] = source.constants[position,]
        # To record the values, optrace needs the tensor at the address. The search for it must not be recorded.
        elif is_pointer and type(args[position]) is int and is_keeping_values():
            with paused():
                tensor = tensor_at(args[position])
            converted[position] = args[position] if tensor is None else tensor
    return tuple(converted)


def _options_of(compiled: Any) -> dict[str, Any]:
    """Return the numbers and flags among the options that the kernel was compiled with, except for the defaults."""
    if compiled not in _options_by_kernel:
        used = compiled.metadata._asdict()
        # With warp specialisation, the metadata counts extra warps. The intermediate code has the requested number.
        if requested_warps := re.search(r'"ttg.num-warps" = (\d+)', compiled.asm.get("ttgir", "")):
            used["num_warps"] = int(requested_warps[1])
        defaults = vars(make_backend(compiled.metadata.target).parse_options({}))
        _options_by_kernel[compiled] = {
            name: used[name]
            for name, default in defaults.items()
            if isinstance(used.get(name), int | float) and used[name] != default
        }
    return _options_by_kernel[compiled]
