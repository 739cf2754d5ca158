"""Recording and restoring PyTorch's settings that change results: gradients, autocast, TF32 and the default dtype.

A `Record` describes one recorded call of an op. Its `state` holds the settings under which the call ran. If the call
was of a `torch.nn.Module`, its `tensors` include the module's weights, under names that start with `self.`.
"""

import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from optrace.model.protocols import Record

from .namespaces import BUILTIN_NAMESPACES, namespace_of
from .plain_values import constant_name, unpack

# `snapshot` runs on every recorded call, so its functions are looked up only once.
_is_grad_enabled = torch.is_grad_enabled
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_get_precision = torch._C._get_fp32_precision_getter
_get_default_dtype = torch.get_default_dtype

# `_is_any_autocast_enabled` overlooks Apple's GPU (MPS), so that is checked separately.
_HAS_MPS = torch.backends.mps.is_built()

# For each backend and kind of op: the lower precision, if any, in which it may compute float32 by default.
_DEFAULT_PRECISIONS = {("cuda", "matmul"): "none", ("cuda", "conv"): "tf32", ("mkldnn", "matmul"): "none"}
_PRECISION_DTYPES = {"tf32": "tfloat32", "bf16": "bfloat16"}
_CONVOLUTION = re.compile(r"conv(?!ert|ex)|cudnn_rnn", re.IGNORECASE)
_ATEN_MATRIX_PRODUCT = re.compile(r"mm[._]|matmul|\.linear|einsum|attention")
_DEFAULT_SNAPSHOT = (True, None, *_DEFAULT_PRECISIONS.values(), torch.float32)


def snapshot() -> Hashable:
    """Return a value that changes whenever the result of `state` does, and is quicker to make."""
    may_autocast = _is_any_autocast_enabled() or (_HAS_MPS and torch.is_autocast_enabled("mps"))
    autocast = tuple(_autocast_dtypes().items()) if may_autocast else None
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


def compute_dtype(record: Record, device: str) -> str | None:
    """Return the precision below float32 in which the call's matrix products or convolutions may run on this device."""
    recorded = record.state.get("torch", {}).get("fp32_precision", {})
    device_type = device.partition(":")[0]
    # Under autocast a module multiplies in 16 bits, even if its result is float32.
    if (cast_dtype := autocast_dtype(record)) and _is_module_that_multiplies(record):
        return cast_dtype
    # `torch.set_float32_matmul_precision` is meant for all devices, and also writes oneDNN's (mkldnn's) setting.
    backend = "cuda" if device_type == "cuda" else "mkldnn"
    for op_kind in _possible_op_kinds(record):
        precision = recorded.get(f"{backend}.{op_kind}", _DEFAULT_PRECISIONS.get((backend, op_kind)))
        if precision in _PRECISION_DTYPES and (device_type != "cpu" or _has_cpu_support(precision)):
            return _PRECISION_DTYPES[precision]
    return None


def autocast_dtype(record: Record) -> str | None:
    """Return the dtype to which autocast cast the factors of any matrix products in the call."""
    dtype_by_device = record.state.get("torch", {}).get("autocast", {})
    if not dtype_by_device or namespace_of(record.op) in BUILTIN_NAMESPACES:  # Autocast has run before a built-in op.
        return None
    return "bfloat16" if "bfloat16" in dtype_by_device.values() else "float16"


def _is_module_that_multiplies(record: Record) -> bool:
    """Return whether the call is of a module that seems to multiply by a matrix among its weights.

    A module with one matrix and no float argument is taken to be a table of embeddings, which is only indexed.
    """
    weights = [tensor for name, tensor in record.tensors.items() if name.startswith("self.")]
    arguments = [tensor for name, tensor in record.tensors.items() if not name.startswith("self.")]
    matrix_count = sum("parameter" in weight.traits and len(weight.shape) >= 2 for weight in weights)
    has_float_argument = any("float" in argument.dtype for argument in arguments)
    return matrix_count > 1 or (matrix_count == 1 and has_float_argument)


def _possible_op_kinds(record: Record) -> list[str]:
    """Return which of `matmul` and `conv` the op may do. For a user's own op, this is guessed from name and shapes."""
    kinds = ["conv"] if _CONVOLUTION.search(record.op) or _is_module_with_convolution(record) else []
    if namespace_of(record.op) in BUILTIN_NAMESPACES:  # The op is one of PyTorch's built-in ops.
        may_multiply = _ATEN_MATRIX_PRODUCT.search(record.op) is not None
    else:
        may_multiply = sum(len(tensor.shape) >= 2 for tensor in record.tensors.values()) >= 2
    return [*kinds, "matmul"] if may_multiply else kinds


def _is_module_with_convolution(record: Record) -> bool:
    """Return whether the call is of a module that holds a convolution, whose `weight` has three or more dimensions."""
    weights = [
        tensor for name, tensor in record.tensors.items() if name.startswith("self.") and name.endswith(".weight")
    ]
    return any(len(weight.shape) >= 3 for weight in weights)


def _has_cpu_support(precision: str) -> bool:
    """Return whether this processor has instructions for the precision. If not, oneDNN (mkldnn) stays in float32."""
    if precision == "bf16":
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool(torch.cpu._is_amx_fp16_supported())


def restore(state: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Return a context manager that applies recorded settings, and the defaults for the rest, until its end."""
    if not state and snapshot() == _DEFAULT_SNAPSHOT and not torch.is_inference_mode_enabled():
        return nullcontext()  # This is the usual case, and replay comes here for every call.
    return _applied(state)


@contextmanager
def _applied(state: Mapping[str, Any]) -> Iterator[None]:
    """Apply the recorded settings within the `with` block, and put the caller's back afterwards."""
    with ExitStack() as undo:
        if torch.is_inference_mode_enabled():
            undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.set_grad_enabled(not state.get("no_grad")))
        _apply_autocast(state.get("autocast", {}), undo)
        _apply_precisions(state.get("fp32_precision", {}), undo)
        # `unpack("dtype", "float16")` is `torch.float16`.
        default_dtype = unpack("dtype", state["default_dtype"]) if "default_dtype" in state else torch.float32
        if default_dtype != _get_default_dtype():
            undo.callback(torch.set_default_dtype, _get_default_dtype())
            torch.set_default_dtype(default_dtype)
        # optrace itself adds this setting when it runs a reference function with simulated rounding errors.
        if rounding := state.get("rounding"):
            from .rounding import simulation_mode  # This import is slow, since it loads PyTorch's decompositions.

            undo.enter_context(simulation_mode(rounding))
        # optrace adds this one for a reference function that cannot take float64 inputs as they are.
        if state.get("every_step_in_double"):
            from .rounding.other_truths import EveryStepInFloat64

            undo.enter_context(EveryStepInFloat64())  # type: ignore[no-untyped-call]
        yield


def _apply_autocast(recorded_dtypes: Mapping[str, str], undo: ExitStack) -> None:
    """Turn off the caller's autocast, and turn on the recorded one."""
    for device in _autocast_dtypes():
        undo.enter_context(torch.autocast(device, enabled=False))
    for dtype in recorded_dtypes.values():
        for device in _devices_to_autocast():
            undo.enter_context(torch.autocast(device, unpack("dtype", dtype), cache_enabled=False))


def _devices_to_autocast() -> set[str]:
    """Return the types of device on which to turn autocast on. A call may be replayed on any of them."""
    accelerator = torch.accelerator.current_accelerator()
    return {"cpu", accelerator.type} if accelerator else {"cpu"}


def _apply_precisions(recorded: Mapping[str, str], undo: ExitStack) -> None:
    """Set the recorded float32 precisions, and the defaults for the rest.

    PyTorch also has older switches for the same settings, such as `allow_tf32`. Reading such a switch raises an error
    unless it agrees with the precisions, so the switches are set too. A switch that cannot be read beforehand is taken
    to be at its default.
    """
    wanted = {key: recorded.get(".".join(key), default) for key, default in _DEFAULT_PRECISIONS.items()}
    differing = {op_kind for backend, op_kind in wanted if wanted[backend, op_kind] != _get_precision(backend, op_kind)}
    if "matmul" in differing:
        _apply_matmul_precisions(wanted["cuda", "matmul"], wanted["mkldnn", "matmul"], undo)
    if "conv" in differing:
        _apply_cudnn_precision(wanted["cuda", "conv"], undo)


def _apply_matmul_precisions(cuda_precision: str, mkldnn_precision: str, undo: ExitStack) -> None:
    """Set the precisions of matrix products and PyTorch's older switch for them. `undo` will restore both."""
    for backend in ("cuda", "mkldnn"):
        undo.callback(_set_precision, backend, "matmul", _get_precision(backend, "matmul"))
    callers_switch = "highest"
    with suppress(RuntimeError):
        callers_switch = torch.get_float32_matmul_precision()
    undo.callback(torch.set_float32_matmul_precision, callers_switch)

    switch = "highest"
    if cuda_precision == "tf32":
        switch = "medium" if mkldnn_precision == "bf16" else "high"
    torch.set_float32_matmul_precision(switch)
    _set_precision("cuda", "matmul", cuda_precision)
    _set_precision("mkldnn", "matmul", mkldnn_precision)


def _apply_cudnn_precision(conv_precision: str, undo: ExitStack) -> None:
    """Set the precision of CUDA's convolutions and PyTorch's older `allow_tf32` switch. `undo` will restore both."""
    for op_kind in ("conv", "rnn"):  # The older switch sets both.
        undo.callback(_set_precision, "cuda", op_kind, _get_precision("cuda", op_kind))
    callers_switch = True
    with suppress(RuntimeError):
        callers_switch = torch._C._get_cudnn_allow_tf32()
    undo.callback(torch._C._set_cudnn_allow_tf32, callers_switch)

    torch._C._set_cudnn_allow_tf32(conv_precision == "tf32")
    _set_precision("cuda", "conv", conv_precision)


def _set_precision(backend: str, op_kind: str, precision: str) -> None:
    """Give one kind of op this precision. If the whole backend has that precision, the op inherits it from there."""
    torch._C._set_fp32_precision_setter(backend, op_kind, "none")  # "none" means to inherit
    if _get_precision(backend, op_kind) != precision:
        torch._C._set_fp32_precision_setter(backend, op_kind, "ieee" if precision == "none" else precision)
