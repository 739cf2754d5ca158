"""Launching a Triton kernel with the arguments, the grid and the options of a *case*, which is a recorded launch.

A `triton.jit` kernel may lie inside wrappers: autotuners and heuristics. A case has the values that the recorded
kernel's wrappers chose, and its grid fits those values. So the inner kernel is launched without any tuning, but the
rest of the wrappers' work is still done. Benchmarks time this code, so whatever is slow is cached.

A *stale* address is an integer argument that pointed to memory in the recorded process, and points to no tensor here.
"""

import re
from contextvars import copy_context
from functools import cache
from typing import Any

import triton
from triton.compiler import make_backend
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import KernelInterface

from optrace import Unsupported
from optrace.model.protocols import Function

from .addresses import has_stale_addresses

# The options that an autotuner's config may set. The interpreter ignores them, but they tell configs apart.
_CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def wrappers_and_kernel(kernel: Any) -> list[Any]:
    """Return the kernel's wrappers from the outside in, and last the `triton.jit` kernel."""
    chain = [kernel]
    while isinstance(chain[-1].fn, KernelInterface):
        chain.append(chain[-1].fn)
    return chain


def launcher(kernel: Any) -> Function:
    """Return a function that launches the kernel. It takes a case's arguments, grid and launch options."""
    *wrappers, inner_kernel = wrappers_and_kernel(kernel)
    casts_to_pointers = _casts_to_pointers(inner_kernel, visited=set())

    def launch_case(*args: Any, grid: Any, **keywords: Any) -> None:
        positional = dict(zip(inner_kernel.arg_names, args, strict=False))
        arguments = _usable_keywords(inner_kernel, keywords) | positional
        if casts_to_pointers:  # Only then can the kernel use an integer as an address.
            _refuse_stale_addresses(arguments)
        for wrapper in wrappers:
            if isinstance(wrapper, Autotuner):
                _apply_nearest_config(wrapper, arguments)
            elif isinstance(wrapper, Heuristics):
                _apply_heuristics(wrapper, arguments)
        leading_args = [arguments.pop(name) for name in positional]
        launch = inner_kernel[tuple(grid)]
        copy_context().run(_launch_with_allocator, launch, [*leading_args, *args[len(positional) :]], arguments)

    return launch_case


def _usable_keywords(kernel: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords that are parameters of the kernel, or are harmless options known to this GPU's compiler."""
    known_options = _CONFIG_OPTIONS if isinstance(kernel, InterpretedFunction) else _compiler_options()
    return {
        name: value
        for name, value in keywords.items()
        if name in kernel.arg_names or (name in known_options and _is_harmless_option(value))
    }


@cache
def _compiler_options() -> tuple[str, ...]:
    backend = make_backend(triton.runtime.driver.active.get_current_target())
    return tuple(vars(backend.parse_options({})))


def _is_harmless_option(value: Any) -> bool:
    """Return whether an option is made of numbers and plain words.

    A case may come from a stranger, and options such as `ir_override`, `extern_libs` and `ptx_options` name files to
    run or to write.
    """
    if isinstance(value, tuple):
        return all(map(_is_harmless_option, value))
    if isinstance(value, str):
        return re.fullmatch(r"\w[\w-]*", value) is not None
    return isinstance(value, int | float)


def _apply_nearest_config(autotuner: Any, arguments: dict[str, Any]) -> None:
    """Choose the config that best fits the arguments, add its values where they have none, and run its `pre_hook`."""
    config = _nearest_config(autotuner, tuple(map(arguments.get, _tuned_names(autotuner))))
    for name, value in config.all_kwargs().items():
        arguments.setdefault(name, value)
    if config.pre_hook is not None:
        config.pre_hook(dict(arguments))


@cache
def _tuned_names(autotuner: Any) -> tuple[str, ...]:
    """Return the names of the parameters and options that any of the autotuner's configs sets."""
    return tuple({name for config in autotuner.configs for name in config.all_kwargs()})


@cache
def _nearest_config(autotuner: Any, tuned_values: tuple[Any, ...]) -> Any:
    """Return the config that agrees best with these values, of which there is one for each tuned name."""
    wanted = dict(zip(_tuned_names(autotuner), tuned_values, strict=True))

    def agreement(config: Any) -> int:
        return sum(1 if wanted[name] == value else -1 for name, value in config.all_kwargs().items())

    return max(autotuner.configs, key=agreement)


def _apply_heuristics(heuristics: Any, arguments: dict[str, Any]) -> None:
    """Let the heuristics choose their values again. A recorded integer is kept, since the grid may depend on it."""
    for name, choose in heuristics.values.items():
        if type(arguments.get(name)) is not int:
            arguments[name] = choose(dict(arguments))


def _refuse_stale_addresses(arguments: dict[str, Any]) -> None:
    """Raise `Unsupported` if an argument has addresses that were valid only in the recorded process."""
    for name, value in arguments.items():
        if has_stale_addresses(value):
            raise Unsupported(f"{name} has addresses of the recorded process, and the case lacks what they point to")


def _casts_to_pointers(kernel: Any, visited: set[Function]) -> bool:
    """Return whether the kernel, or a jitted function that it calls by name, uses `tl.pointer_type`."""
    function = wrappers_and_kernel(kernel)[-1].fn
    if function in visited:
        return False
    visited.add(function)
    names = function.__code__.co_names
    callees = [value for value in map(function.__globals__.get, names) if isinstance(value, KernelInterface)]
    return "pointer_type" in names or any(_casts_to_pointers(callee, visited) for callee in callees)


def _launch_with_allocator(launch: Function, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Set Triton's allocator, and launch. A kernel that makes tensor descriptors needs an allocator for workspace.

    Triton keeps the allocator in a context variable, so call this in a copy of the context.
    """
    triton.set_allocator(_allocate_workspace)
    launch(*args, **kwargs)


def _allocate_workspace(size: int, alignment: int, stream: int | None) -> Any:
    import torch  # Triton itself does not need PyTorch.

    return torch.empty(size, dtype=torch.int8, device=triton.runtime.driver.active.get_active_torch_device())
