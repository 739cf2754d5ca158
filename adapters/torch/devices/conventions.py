"""Running PyTorch's built-in ops on arguments that were recorded on another kind of device.

Some arguments follow other conventions on the CPU than on CUDA. For example, a forward op saves values for its backward
op, such as the means of a normalisation. Devices differ in which of these they save, and in their dtypes.

A `Record` describes one recorded call. An *overload* is one signature of an op.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from optrace.adapter_api import replace, tensor_names
from optrace.model.protocols import Record

_NARROW_FLOATS = (torch.float16, torch.bfloat16)
# A tensor argument with one of these names must be on the CPU, whatever the device of the other tensors.
_HOST_ARGUMENTS = ("batch_sizes", "scalars", "tensor_indices_or_sections")
# These arguments of a normalisation's backward op are statistics that its forward op has saved.
_STATISTICS = ("mean", "rstd", "save_mean", "save_invstd", "save_var")


def with_portable_arguments(record: Record) -> Record:
    """Return the record with a mark on each tensor that must stay on the CPU, and with no request for pinned memory.

    The mark is `"host"` among the flags (`traits`) in the tensor's description.
    """
    if record.kwargs.get("pin_memory"):
        record = replace(record, kwargs=record.kwargs | {"pin_memory": False})
    for parameter, argument in record.named_arguments:
        if parameter in _HOST_ARGUMENTS or (parameter == "lengths" and record.op.startswith("aten._pack_padded")):
            tensors = {key: record.tensors[key] for key in tensor_names(argument)}
            marked = {key: replace(tensor, traits=(*tensor.traits, "host")) for key, tensor in tensors.items()}
            record = replace(record, tensors=record.tensors | marked)
    return record


def _softmax(overload: OpOverload, arguments: dict[str, Any]) -> Any:
    """Run a softmax. Only CUDA's kernel supports `half_to_float`, so the input is converted here instead."""
    values = arguments["self"]
    if arguments["half_to_float"] and values.dtype in _NARROW_FLOATS:
        values = values.float()
    return overload(values, arguments["dim"], False)


def _softmax_backward(overload: OpOverload, arguments: dict[str, Any]) -> Any:
    gradient = arguments["grad_output"]
    return overload(gradient, arguments["output"], arguments["dim"], gradient.dtype).to(arguments["input_dtype"])


def _log_sigmoid_backward(overload: OpOverload, arguments: dict[str, Any]) -> Any:
    """Run the op with the buffer that this device's forward op saves. The CPU reads it, and CUDA leaves it empty."""
    _, buffer = torch.ops.aten.log_sigmoid_forward(arguments["self"])
    return overload(arguments["grad_output"], arguments["self"], buffer)


def _norm_backward(overload: OpOverload, arguments: dict[str, Any]) -> Any:
    """Run the backward op of a normalisation, with saved statistics that may have another device's dtype."""
    values, weight = arguments["input"], arguments["weight"]
    if values.dtype not in _NARROW_FLOATS:
        return overload(*arguments.values())
    is_layer_norm = "normalized_shape" in arguments
    if _saves_float32_statistics(is_layer_norm, values.device, values.dtype):
        return overload(*[_as_float32(value) if name in _STATISTICS else value for name, value in arguments.items()])
    if all(arguments[name].dtype != torch.float32 for name in _STATISTICS if arguments.get(name) is not None):
        return overload(*arguments.values())
    # The statistics are float32, and this device wants 16 bits. Rounding them would change the answer, so all the
    # other tensors are converted to float32 instead.
    gradients = overload(*map(_as_float32, arguments.values()))
    parameter_dtype = values.dtype if weight is None else weight.dtype
    dtypes = (values.dtype, parameter_dtype, parameter_dtype)
    return tuple(None if grad is None else grad.to(dtype) for grad, dtype in zip(gradients, dtypes, strict=True))


@cache
def _saves_float32_statistics(is_layer_norm: bool, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether this device's layer norm or batch norm, as chosen, saves float32 for an input of this dtype."""
    values = torch.ones(2, 2, dtype=dtype, device=device)
    if is_layer_norm:
        _, mean, _ = torch.native_layer_norm(values, [2], None, None, eps=1e-5)
    else:
        _, mean, _ = torch.native_batch_norm(values, None, None, None, None, training=True, momentum=0, eps=1e-5)
    return mean.dtype == torch.float32


def _as_float32(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _NARROW_FLOATS else value


# For each op, a function that runs it on arguments from another kind of device. The function gets the overload, and a
# dict with all the arguments by name, in the order of the op's schema.
CONVERTING_CALL_BY_OP: dict[str, Callable[[OpOverload, dict[str, Any]], Any]] = {
    "aten._softmax.default": _softmax,
    "aten._log_softmax.default": _softmax,
    "aten._softmax_backward_data.default": _softmax_backward,
    "aten._log_softmax_backward_data.default": _softmax_backward,
    "aten.log_sigmoid_backward.default": _log_sigmoid_backward,
    "aten.native_layer_norm_backward.default": _norm_backward,
    "aten.native_batch_norm_backward.default": _norm_backward,
    "aten.batch_norm_backward.default": _norm_backward,
}
