"""Recording and restoring PyTorch's settings that change results: gradients, autocast, TF32 and the default dtype."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from .plain_values import constant_name, unpack

# `snapshot` runs on every recorded call, so its functions are looked up only once.
_is_grad_enabled = torch.is_grad_enabled
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_get_precision = torch._C._get_fp32_precision_getter
_get_default_dtype = torch.get_default_dtype

# For each backend and kind of op: the lower precision, if any, in which it may compute float32 by default.
_DEFAULT_PRECISIONS = {("cuda", "matmul"): "none", ("cuda", "conv"): "tf32", ("mkldnn", "matmul"): "none"}


def snapshot() -> Hashable:
    """Return a value that changes whenever the result of `state` does, and is quicker to make."""
    autocast = tuple(_autocast_dtypes().items()) if _is_any_autocast_enabled() else None
    return (
        _is_grad_enabled(),
        autocast,
        _get_precision("cuda", "matmul"),
        _get_precision("cuda", "conv"),
        _get_precision("mkldnn", "matmul"),
        _get_default_dtype(),
    )


def state() -> dict[str, Any]:
    """Return the settings that differ from their defaults, as JSON."""
    settings: dict[str, Any] = {}
    if not _is_grad_enabled():
        settings["no_grad"] = True
    if autocast_dtypes := _autocast_dtypes():
        settings["autocast"] = autocast_dtypes
    if precisions := _changed_precisions():
        settings["fp32_precision"] = precisions
    if _get_default_dtype() != torch.float32:
        settings["default_dtype"] = constant_name(_get_default_dtype())
    return settings


def _autocast_dtypes() -> dict[str, str]:
    """Return the name of the autocast dtype for each type of device on which autocast is on."""
    if not _is_any_autocast_enabled():
        return {}
    devices = filter(torch.is_autocast_enabled, torch._C._autocast_supported_devices())
    return {device: constant_name(torch.get_autocast_dtype(device)) for device in devices}


def _changed_precisions() -> dict[str, str]:
    """Return the float32 precisions that differ from their defaults, by names such as `cuda.matmul`."""
    changed = {}
    for (backend, op_kind), default in _DEFAULT_PRECISIONS.items():
        precision = _get_precision(backend, op_kind)
        if precision != default:
            changed[f"{backend}.{op_kind}"] = precision
    return changed


def restore(state: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Return a context manager that applies recorded settings, and undoes that at its end."""
    return _applied(state) if state else nullcontext()


@contextmanager
def _applied(state: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as undo:
        if state.get("no_grad"):
            undo.enter_context(torch.no_grad())
        for recorded_device, dtype in state.get("autocast", {}).items():
            for device in _devices_to_autocast(recorded_device):
                undo.enter_context(torch.autocast(device, unpack("dtype", dtype), cache_enabled=False))
        _set_precisions(state.get("fp32_precision", {}), undo)
        if "default_dtype" in state:
            undo.callback(torch.set_default_dtype, _get_default_dtype())
            torch.set_default_dtype(unpack("dtype", state["default_dtype"]))
        yield


def _devices_to_autocast(recorded_device: str) -> set[str]:
    """Return the types of device on which to turn autocast on. A case may replay on another device than its own."""
    accelerator = torch.accelerator.current_accelerator()
    return {"cpu", recorded_device, accelerator.type} if accelerator else {"cpu"}


def _set_precisions(precisions: Mapping[str, str], undo: ExitStack) -> None:
    set_precision = torch._C._set_fp32_precision_setter
    for backend, op_kind in _DEFAULT_PRECISIONS:
        if precision := precisions.get(f"{backend}.{op_kind}"):
            undo.callback(set_precision, backend, op_kind, _get_precision(backend, op_kind))
            set_precision(backend, op_kind, precision)
