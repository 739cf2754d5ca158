"""Keeping the program from noticing the extra calls that `optrace watch` makes to judge a kernel while it runs.

An ATen op is one of PyTorch's built-in ops. Its kernel runs *below autograd*: after autograd has noted the op.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch.utils._python_dispatch import _pop_mode_temporarily
from torch.utils._pytree import tree_any_only, tree_map_only

from optrace.model.protocols import Function

_host_generator = torch.default_generator


@contextmanager
def hidden_from_program() -> Iterator[None]:
    """Hide this thread's ops from the program's dispatch modes, its hooks on saved tensors, and autocast's cache.

    Activation checkpointing, for example, counts ops and saved tensors, and fails if it finds extra ones.
    """
    with ExitStack() as hiding:
        for _ in range(torch._C._len_torch_dispatch_stack()):
            hiding.enter_context(_pop_mode_temporarily())
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            hiding.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, _unchanged))
        hiding.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def random_state(devices: Sequence[str]) -> dict[str, torch.Tensor]:
    """Return the states of the default random generators of the host and of these devices, by device."""
    states = {"cpu": _host_generator.get_state()}
    for device in devices:
        states[device] = _device_module(device).get_rng_state(torch.device(device))
    return states


def has_random_state(states: dict[str, torch.Tensor]) -> bool:
    """Return whether the generators still have the states that `random_state` returned."""
    now = random_state([device for device in states if device != "cpu"])
    return all(torch.equal(state, now[device]) for device, state in states.items())


def set_random_state(states: dict[str, torch.Tensor]) -> None:
    """Give the generators the states that `random_state` returned."""
    for device, state in states.items():
        if device == "cpu":
            _host_generator.set_state(state)
        else:
            _device_module(device).set_rng_state(state, torch.device(device))


def _device_module(device: str) -> Any:
    """Return the module of this kind of device, such as `torch.cuda`."""
    return torch.get_device_module(device.partition(":")[0])


def call_below_autograd(function: Function, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Call a kernel in place of an ATen op. Return its result, and whether it has a backward pass of its own.

    Below autograd, only an `autograd.Function` still attaches its backward pass to a result. That backward pass is
    removed again, because PyTorch is about to attach the backward pass of the ATen op.
    """
    result = function(*args, **kwargs)
    if not torch.is_grad_enabled():
        return result, False

    def has_backward(tensor: torch.Tensor) -> bool:
        is_from_autograd_function = isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)
        return is_from_autograd_function and not any(tensor is argument for argument in args)

    if tree_any_only(torch.Tensor, has_backward, result):
        detached = tree_map_only(torch.Tensor, lambda tensor: tensor.data if has_backward(tensor) else tensor, result)
        return detached, True
    return result, _uses_custom_op_with_backward(function)


def _uses_custom_op_with_backward(function: Function) -> bool:
    """Return whether the function is a custom op with a registered backward pass, or names one in its code."""
    names = function.__code__.co_names if hasattr(function, "__code__") else ()
    module_globals = getattr(function, "__globals__", {})
    used = [function, *map(module_globals.get, names)]
    return any(isinstance(value, CustomOpDef) and value._backward_fn is not None for value in used)
