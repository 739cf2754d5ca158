"""Telling the user about compiled kernels that optrace cannot record, since they bypass PyTorch's dispatcher."""

from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from optrace.adapter_api import report_missed_calls


class _KernelRunner(NamedTuple):
    """A method of PyTorch that runs compiled kernels, and the words that describe those kernels to the user."""

    module: str
    class_name: str
    method: str
    description: str


_KERNEL_RUNNERS = (
    _KernelRunner("torch._inductor.output_code", "CompiledFxGraph", "__call__", "the kernels of torch.compile"),
    _KernelRunner("torch.export.pt2_archive._package", "AOTICompiledModel", "__call__", "the kernels of AOTInductor"),
    _KernelRunner("torch.cuda.graphs", "CUDAGraph", "replay", "the kernels of a CUDA graph"),
)


def patch_compiled_kernel_runners(is_recording: Callable[[], bool]) -> None:
    """Patch each method that runs compiled kernels, so that it reports them as missed while `is_recording()`.

    optrace lists missed calls in its summary at exit. A module is patched only once the program has imported it,
    because PyTorch's compiler takes seconds to import.
    """
    for runner in _KERNEL_RUNNERS:
        wrapt.register_post_import_hook(partial(_patch_runner, runner, is_recording), runner.module)


def _patch_runner(runner: _KernelRunner, is_recording: Callable[[], bool], module: ModuleType) -> None:
    owner = getattr(module, runner.class_name)
    run_kernels = getattr(owner, runner.method)

    @wraps(run_kernels)
    def report_and_run(*args: Any, **kwargs: Any) -> Any:
        if is_recording():
            report_missed_calls(runner.description)
        return run_kernels(*args, **kwargs)

    setattr(owner, runner.method, report_and_run)
