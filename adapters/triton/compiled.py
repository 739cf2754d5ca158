"""Recording the launches of a kernel that is already compiled, as in `kernel.warmup(...)[grid](...)`.

Programs launch in this way to save Triton's look-up of the compiled code. Such a launch becomes the same kind of case
as `kernel[grid](...)`, and replays on the `triton.jit` kernel. A `Recorder` is the object of optrace that runs a call
and records it.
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
from .launches import hook_recorders, record_launch, recording_of
from .precision import note_launch

_GRID_SIZE = 3
# A launcher takes the grid, a stream, the code, two kinds of metadata and two hooks, and then the kernel's arguments.
_LEADING_ARGUMENTS = 9
_JIT_GLOBALS = vars(jit)

_options_by_kernel: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


@cache
def watch_compiled_kernels() -> None:
    """Patch `CompiledKernel.run`, once. It gives the launcher: the callable through which every launch passes."""
    get_launcher = CompiledKernel.run.fget

    def get_recording_launcher(compiled: Any) -> Any:
        launcher = get_launcher(compiled)
        is_ordinary_launch = sys._getframe(1).f_globals is _JIT_GLOBALS  # That is recorded before it gets here.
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
        note_launch(self._compiled)
        self._launcher(*arguments)

    def _run_and_record(self, arguments: tuple[Any, ...]) -> bool:
        """Launch the kernel and record that. Return False, without launching, if this launch is not recorded."""
        leading, args = arguments[:_LEADING_ARGUMENTS], arguments[_LEADING_ARGUMENTS:]
        kernel: Any = getattr(self._compiled.src, "fn", None)
        if getattr(kernel, "fn", None) is None or len(args) != len(kernel.arg_names):
            # If `--hook triton` is on, count the launch as not recorded, for the summary at exit.
            if hook_recorders:
                report_missed_calls(
                    f"the Triton kernel {self._compiled.name}, whose Python source does not fit its launch"
                )
            return False
        # This is the kernel's recorder and the description of its op, or None if nothing records the kernel.
        recording = recording_of(kernel)
        if recording is None:
            return False
        recorder, op = recording
        options = {"grid": tuple(map(int, leading[:_GRID_SIZE])), **_options_of(self._compiled)}
        source_args = _as_the_source_takes_them(self._compiled.src, args)
        record_launch(recorder, op, partial(self._launch, *leading), source_args, {}, options)
        return True


def _as_the_source_takes_them(source: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments with which the `triton.jit` kernel does what the compiled one does with these.

    A compiled kernel ignores what is passed for a constant, and takes an integer for a pointer.
    """
    converted = list(args)
    for position, name in enumerate(source.fn.arg_names):
        is_pointer = str(source.signature.get(name)).startswith("*")
        if (position,) in source.constants:
            converted[position] = source.constants[position,]
        # A case that keeps values needs the tensor behind the address. Nothing is recorded inside `paused`.
        elif is_pointer and type(args[position]) is int and is_keeping_values():
            with paused():
                tensor = tensor_at(args[position])
            converted[position] = args[position] if tensor is None else tensor
    return tuple(converted)


def _options_of(compiled: Any) -> dict[str, Any]:
    """Return the numbers and flags among the options that the kernel was compiled with, except for the defaults."""
    if compiled not in _options_by_kernel:
        used = compiled.metadata._asdict()
        # With warp specialisation, the metadata counts the extra warps too. The intermediate code does not.
        if requested_warps := re.search(r'"ttg.num-warps" = (\d+)', compiled.asm.get("ttgir", "")):
            used["num_warps"] = int(requested_warps[1])
        defaults = vars(make_backend(compiled.metadata.target).parse_options({}))
        _options_by_kernel[compiled] = {
            name: used[name]
            for name, default in defaults.items()
            if isinstance(used.get(name), int | float) and used[name] != default
        }
    return _options_by_kernel[compiled]
