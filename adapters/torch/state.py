"""PyTorch's settings that change results: gradients, autocast, TF32 and the default dtype."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from .plain import unpack

_precision = torch._C._get_fp32_precision_getter
_set_precision = torch._C._set_fp32_precision_setter
_grad_enabled, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype
_any_autocast = torch._C._is_any_autocast_enabled

# What each backend may round float32 to, by default.
_PRECISIONS = {("cuda", "matmul"): "none", ("cuda", "conv"): "tf32", ("mkldnn", "matmul"): "none"}


def snapshot() -> Hashable:
    return (
        _grad_enabled(),
        _any_autocast() and tuple(_autocast().items()),
        _precision("cuda", "matmul"),
        _precision("cuda", "conv"),
        _precision("mkldnn", "matmul"),
        _default_dtype(),
    )


def state() -> dict[str, Any]:
    settings = {
        "no_grad": not torch.is_grad_enabled(),
        "autocast": _autocast(),
        "fp32_precision": {
            ".".join(at): _precision(*at) for at, usual in _PRECISIONS.items() if _precision(*at) != usual
        },
        "default_dtype": torch.get_default_dtype() != torch.float32 and _name(torch.get_default_dtype()),
    }
    return {name: value for name, value in settings.items() if value}


def _autocast() -> dict[str, str]:
    devices = torch._C._autocast_supported_devices() if _any_autocast() else ()
    return {at: _name(torch.get_autocast_dtype(at)) for at in devices if torch.is_autocast_enabled(at)}


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def restore(state: Mapping[str, Any]) -> AbstractContextManager[None]:
    return _restored(state) if state else nullcontext()


@contextmanager
def _restored(state: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        if state.get("no_grad"):
            stack.enter_context(torch.no_grad())
        for device, dtype in state.get("autocast", {}).items():
            # A case from another device runs under the same autocast here.
            accelerator = torch.accelerator.current_accelerator()
            for at in {device, "cpu", accelerator.type if accelerator else "cpu"}:
                if at == "cpu" or accelerator:
                    stack.enter_context(torch.autocast(at, unpack("dtype", dtype), cache_enabled=False))
        for at in _PRECISIONS:
            if precision := state.get("fp32_precision", {}).get(".".join(at)):
                stack.callback(_set_precision, *at, _precision(*at))
                _set_precision(*at, precision)
        if "default_dtype" in state:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(unpack("dtype", state["default_dtype"]))
        yield
