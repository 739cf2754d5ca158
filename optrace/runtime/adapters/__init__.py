"""Access to the adapters, which are the plugins that teach optrace the tensors and ops of one framework each.

An adapter may have optional functions. It may also have optional *parts*, which are objects with an entry point of
their own, such as `torch.hook`. Nothing is loaded until the program has imported its framework, or a case file or the
user names it. The protocols that adapters and parts follow are imported only for type checking, because they import
NumPy, which must not load while capture is off.

A *live* tensor is a framework's own object, and a `Tensor` is its description. A *hook* is a part that sees all of a
framework's calls, with no need for decorators. A *kernel language* is a framework for writing GPU kernels, such as
Triton. A *collective* is an op that the processes (ranks) of a distributed job run together, such as all-reduce.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from optrace.model.errors import Unsupported
from optrace.runtime.adapters.loading import check_version, frameworks_defining, installed_frameworks, load_part
from optrace.runtime.adapters.loading import imported_frameworks as imported_frameworks
from optrace.runtime.adapters.loading import supported_frameworks as supported_frameworks
from optrace.runtime.bounded_cache import BoundedCache
from optrace.runtime.types import add_to_type_cache, type_cache

if TYPE_CHECKING:
    from optrace.model.protocols import (
        Accelerated,
        Adapter,
        Autocasting,
        Builtins,
        CollectiveNames,
        Collectives,
        Compiler,
        DescriptionKey,
        Hook,
        KernelLanguage,
        Kernels,
        Launcher,
        LaunchPrecision,
        Lender,
        OpSemantics,
        PlainValues,
        PortableOps,
        ReducedPrecision,
        Stateful,
        Tracing,
        Widening,
        WorkerSetup,
    )
    from optrace.model.record import Record, Tensor

# Most hooks are named after their framework. This maps each other hook's name to its framework. Such a hook is an
# attribute of that framework's hook: `--hook modules`, which records whole `nn.Module`s, is `modules` of `torch.hook`.
_FRAMEWORKS_OF_OTHER_HOOKS = {"modules": "torch"}

# A description key is a hashable form of a description, which an adapter's `locate` can make quickly.
_descriptions: BoundedCache[DescriptionKey, Tensor] = BoundedCache(4096)


@cache
def load(framework: str | None) -> Adapter:
    """Return a framework's adapter, or NumPy's if `framework` is None. Raises `Unsupported` if it is missing."""
    return cast("Adapter", load_part(framework or "numpy", part=""))


def hook_names() -> list[str]:
    """Return the names that `--hook` takes."""
    return [*supported_frameworks("hook"), *_FRAMEWORKS_OF_OTHER_HOOKS]


def framework_of_hook(name: str) -> str:
    """Return the framework whose calls the hook of this name sees."""
    return _FRAMEWORKS_OF_OTHER_HOOKS.get(name, name)


def hook(name: str) -> Hook:
    """Return the hook with this name. Raises `Unsupported` if there is none."""
    if name not in hook_names():
        raise Unsupported(f"there is no hook for {name!r}; there are: {', '.join(hook_names())}")
    part = load_part(framework_of_hook(name), "hook")
    return cast("Hook", getattr(part, name) if name in _FRAMEWORKS_OF_OTHER_HOOKS else part)


def builtin_ops(framework: str) -> Builtins:
    """Return the part that has the framework's built-in ops, so that replay can run them without the user's code."""
    return cast("Builtins", load_part(framework, "builtins"))


def collectives(framework: str) -> Collectives:
    """Return the part that sets up process groups, in which the cases of collectives are replayed."""
    return cast("Collectives", load_part(framework, "collectives"))


def launcher(framework: str) -> Launcher:
    """Return the part that knows the program which starts a job's ranks, such as torchrun."""
    return cast("Launcher", load_part(framework, "launcher"))


def _adapter_with(function_name: str, framework: str | None) -> object | None:
    """Return the framework's adapter if it has this optional function, and else None."""
    adapter = load(framework)
    return adapter if hasattr(adapter, function_name) else None


@cache
def adapter_with_raw_bytes(framework: str | None) -> Lender | None:
    """Return the framework's adapter if it can give a view of a tensor's bytes, without making an array."""
    return cast("Lender | None", _adapter_with("borrow", framework))


def adapter_with_devices(framework: str | None) -> Accelerated | None:
    """Return the framework's adapter if it can set the current device, and prefill the memory of new tensors there."""
    return cast("Accelerated | None", _adapter_with("using_device", framework))


@cache
def adapter_with_settings(framework: str) -> Stateful | None:
    """Return the framework's adapter if it records settings that change results, such as autocast."""
    return cast("Stateful | None", _adapter_with("snapshot", framework))


def adapter_with_plain_values(framework: str) -> PlainValues | None:
    """Return the framework's adapter if it records values other than tensors, such as dtypes."""
    return cast("PlainValues | None", _adapter_with("packer", framework))


def reduced_precision(framework: str) -> ReducedPrecision | None:
    """Return the framework's adapter if it can tell when float32 is computed in a lower precision, such as TF32."""
    return cast("ReducedPrecision | None", _adapter_with("compute_dtype", framework))


def autocasting(framework: str) -> Autocasting | None:
    """Return the framework's adapter if it can tell when the factors of matrix products were cast to 16 bits."""
    return cast("Autocasting | None", _adapter_with("autocast_dtype", framework))


def widening(framework: str) -> Widening | None:
    """Return the framework's adapter if it can rewrite a function to compute in double precision."""
    return cast("Widening | None", _adapter_with("with_every_step_in_double", framework))


def compiler(framework: str) -> Compiler | None:
    """Return the framework's adapter if it can compile a function."""
    return cast("Compiler | None", _adapter_with("compile", framework))


def adapter_of(cls: type) -> Adapter | None:
    """Return the adapter that recognises instances of this class as tensors, if there is one.

    Raises `Unsupported` if the class belongs to a framework that is too old.
    """
    handlers = type_cache.get(cls) or add_to_type_cache(cls)
    if handlers.adapter is None:  # None is not cached, because the program may yet import another framework
        for framework in frameworks_defining(cls, part=""):  # The empty string means the adapter itself.
            check_version(framework)
        candidates = map(load, imported_frameworks())
        handlers.adapter = next((adapter for adapter in candidates if adapter.recognises(cls)), None)
    return handlers.adapter


def describe(tensor: Any) -> Tensor:
    """Return the description of a live tensor of any framework."""
    # This is what `adapter_of` would return. Reading the cache directly saves a call, since this function runs often.
    handlers = type_cache.get(type(tensor))
    adapter = handlers.adapter if handlers and handlers.adapter else adapter_of(type(tensor))
    assert adapter, "the caller has already found it to be a tensor"
    description_key, _ = adapter.locate(tensor)
    return _descriptions.get(description_key) or _descriptions.put(description_key, adapter.describe(tensor))


def is_tracer(tensor: Any) -> bool:
    """Return whether a live tensor is a stand-in without values, as JAX passes to a function that it traces."""
    adapter = adapter_of(type(tensor))
    return hasattr(adapter, "is_tracer") and cast("Tracing", adapter).is_tracer(tensor)


def is_harmless_framework_value(value: Any) -> bool:
    """Return whether the value is a framework's class or function that its adapter lists as safe.

    A case file may come from a stranger, so it may not refer to just any function. It may always refer to these.
    """
    parts = map(adapter_with_plain_values, imported_frameworks())
    if any(part is not None and part.vouches_for(value) for part in parts):
        return True
    for framework in imported_frameworks("kernels"):
        kernels = load_part(framework, "kernels")
        if hasattr(kernels, "vouches_for") and cast("KernelLanguage", kernels).vouches_for(value):
            return True
    return False


def load_kernel_language(framework: str) -> None:
    """Load the framework's adapter if the framework is a kernel language, such as Triton.

    As it loads, such an adapter registers the language's classes, so that their instances can be recorded and rebuilt.
    """
    if framework in supported_frameworks("kernels"):
        load_part(framework, "kernels")


def load_kernel_language_of(cls: type) -> None:
    """Load the adapter of the kernel language, such as Triton, that defines this class, if any does."""
    for framework in frameworks_defining(cls, "kernels"):
        load_kernel_language(framework)


def kernel_adapter_for(value: Any) -> Kernels | None:
    """Return the part of an adapter that can launch this value, if the value is a kernel such as Triton's."""
    load_kernel_language_of(type(value))  # This raises if the language is too old.
    for framework in imported_frameworks("kernels"):
        kernels = cast("Kernels", load_part(framework, "kernels"))
        if kernels.recognises(value):
            return kernels
    return None


def launch_precisions() -> list[LaunchPrecision]:
    """Return the parts of the imported kernel languages that can tell in which precision a kernel computes."""
    parts = [load_part(framework, "kernels") for framework in imported_frameworks("kernels")]
    return [cast("LaunchPrecision", part) for part in parts if hasattr(part, "noting_compute_dtypes")]


def is_builtin(op: str) -> bool:
    """Return whether an installed framework has this op built in. No framework is imported."""
    return any(builtin_ops(framework).owns(op) for framework in installed_frameworks("builtins"))


@lru_cache(maxsize=1024)
def builtins_of(op: str) -> Builtins | None:
    """Return the `builtin_ops` part of the installed framework that has this op built in, or None.

    This imports that framework, and raises `Unsupported` if it is too old.
    """
    for framework in installed_frameworks("builtins"):
        if builtin_ops(framework).owns(op):
            check_version(framework)
            return builtin_ops(framework)
    return None


@lru_cache(maxsize=1024)
def portable_ops(op: str) -> PortableOps | None:
    """Return `builtins_of(op)` if that part can adapt a call that was recorded on one device to another device."""
    part = builtins_of(op)
    return cast("PortableOps", part) if hasattr(part, "port") else None


def is_collective(op: str) -> bool:
    """Return whether a framework knows this op as a collective."""
    for framework in supported_frameworks("builtins"):
        part = builtin_ops(framework)
        if hasattr(part, "is_collective") and cast("CollectiveNames", part).is_collective(op):
            return True
    return False


def adapters_with_op_semantics() -> list[OpSemantics]:
    """Return the parts of the imported frameworks that know how an op's correct results may differ.

    For example, an eigenvector with the opposite sign is just as correct.
    """
    parts = map(builtin_ops, imported_frameworks("builtins"))
    return [cast("OpSemantics", part) for part in parts if hasattr(part, "nearest_equivalent")]


def collective_framework() -> str:
    """Return the framework with which to replay collectives: the first installed one that supports them."""
    installed = installed_frameworks("collectives")
    return installed[0] if installed else supported_frameworks("collectives")[0]


def set_worker_variables(records: Sequence[Record]) -> None:
    """Set the environment variables that the frameworks need in a process that will replay these cases' `records`."""
    for framework in supported_frameworks("workers"):
        os.environ.update(cast("WorkerSetup", load_part(framework, "workers")).variables(records))


def launching_framework() -> str | None:
    """Return the framework whose launcher, such as torchrun, started this process, if any did."""
    return next((framework for framework in supported_frameworks("launcher") if launcher(framework).job_name()), None)


class LaunchInfo(NamedTuple):
    """What a launcher, such as torchrun, tells each process of a distributed job that it has started."""

    launcher_id: str = ""  # the same for the ranks that one launcher started on one machine
    world_size: int = 0  # the number of ranks in the job, or 0 if that is unknown


def launch_of(run: str) -> LaunchInfo:
    """Return what a launcher has told this process, if its job has the name `run`. Otherwise return the defaults."""
    for framework in supported_frameworks("launcher"):
        part = launcher(framework)
        if part.job_name() == run:
            return LaunchInfo(part.launcher_id(), part.world_size())
    return LaunchInfo()
