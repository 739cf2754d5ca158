"""Running a built-in PyTorch op on another kind of device than the one on which its call was recorded.

Some ops exist on only one kind of device, such as `cudnn_batch_norm`. A *stand-in* computes such an op from other ops.
A `Record` describes one recorded call, and an *overload* is one signature of an op. A device's *kind* is its name
without the index, such as "cuda". Raising `Unsupported` makes optrace skip the call, with that reason.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

from optrace import Unsupported
from optrace.model.protocols import Function, PortedOp, Record

from .attention import attention, attention_backward
from .conventions import CONVERTING_CALL_BY_OP

# An op with one of these words in its name works only with one library or device. PyTorch may list a generic kernel for
# it on other devices too, but that kernel only raises.
_BACKEND_SPECIFIC_OP = re.compile(r"for_cpu|mkldnn|nnpack|fbgemm|cudnn|miopen|mps|overrideable")
_FUSED_ATTENTION = re.compile(
    r"aten\._scaled_dot_product_(?P<kind>flash|efficient|cudnn|fused)_attention(?P<cpu>_for_cpu)?(_overrideable)?"
    r"(?P<backward>_backward)?\.default"
)


def port(overload: OpOverload, record: Record, device: str | None) -> PortedOp:
    """Return a way to run the record's op on this device, or on the recorded device if `device` is None.

    The `PortedOp` has the function to call, and a note for the user if that function is a stand-in. Raises
    `Unsupported` if there is no way.
    """
    recorded_kind = _recorded_device_kind(record)
    kind = recorded_kind if device is None else device.partition(":")[0]
    if kind == recorded_kind and record.status != "raised":  # The recorded call shows that the op runs here.
        return PortedOp(overload)
    if _lacks_kernel(overload, kind):
        return PortedOp(_stand_in_for(overload, kind), f"{kind} lacks this op, so other ops computed its result")
    # If the inputs' values were not recorded, they are generated, and so are those of this op's argument `buffer`.
    if record.op == "aten.log_sigmoid_backward.default" and kind != "cpu" and not record.has_exact_inputs:
        raise Unsupported(f"its buffer has generated values, which the CPU would read and {kind} might not")
    # Some ops exist here, but need their arguments converted from the conventions of the other device.
    if converting_call := CONVERTING_CALL_BY_OP.get(record.op):
        return PortedOp(partial(_call_with_names, converting_call, overload))
    return PortedOp(overload)


def _recorded_device_kind(record: Record) -> str:
    kinds = (tensor.device.partition(":")[0] for _, tensor in record.all_tensors)
    return next((kind for kind in kinds if kind != "cpu"), "cpu")


def _lacks_kernel(overload: OpOverload, kind: str) -> bool:
    """Return whether PyTorch knows this kind of device, but cannot run the op there."""
    try:
        dispatch_key = torch._C._dispatch_key_for_device(kind)
    except RuntimeError:
        return False  # Building the tensors will fail, with a better message.
    has_own_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    has_any_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    op = overload.name()
    # A kind of device that cannot even allocate a tensor is not installed, and that too fails with a better message.
    if has_own_kernel(op, dispatch_key) or not has_own_kernel("aten::empty.memory_format", dispatch_key):
        return False
    return bool(_BACKEND_SPECIFIC_OP.search(op)) or not (has_any_kernel(op, dispatch_key) and has_any_kernel(op, "CPU"))


def _stand_in_for(overload: OpOverload, kind: str) -> Function:
    """Return a function that computes the op from other ops. Raises `Unsupported` if there is none."""
    from torch._decomp import decomposition_table  # PyTorch's own formulas for many ops; it is slow to import

    if _FUSED_ATTENTION.fullmatch(str(overload)):
        return partial(_call_with_names, _fused_attention, overload)
    if overload in decomposition_table:
        return decomposition_table[overload]
    raise Unsupported(f"PyTorch has no kernel for {overload} on {kind}")


def _fused_attention(overload: OpOverload, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """Compute a fused attention op, or its backward op. Results that only the op's own device needs are None."""
    name = _FUSED_ATTENTION.fullmatch(str(overload))
    assert name
    is_square = arguments["query"].size(2) == arguments["key"].size(2)
    if name["kind"] == "flash" and not name["cpu"] and arguments["is_causal"] and not is_square:
        raise Unsupported("flash attention aligns a causal mask in its own way if queries and keys differ in number")
    results = attention_backward(arguments) if name["backward"] else attention(arguments)
    result_count = len(overload._schema.returns)
    padded_results = (*results, *[None] * result_count)
    return padded_results[:result_count]


def _call_with_names(
    function: Callable[[OpOverload, dict[str, Any]], Any], overload: OpOverload, /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function` with the overload and all of its arguments, by name and in the order of its schema."""
    parameters = overload._schema.arguments
    given = dict(zip([parameter.name for parameter in parameters], args, strict=False)) | kwargs
    arguments = {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}
    return function(overload, arguments)
