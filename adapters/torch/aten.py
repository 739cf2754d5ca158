"""Finding the PyTorch op that a recorded call names, and making the call ready to be replayed.

ATen ops are PyTorch's built-in ops, and can be replayed without any code from the user. A custom op is replayed only if
a module that the user names registers or exports it. An *overload* is one signature of an op, such as
`aten.add.Tensor`.

A *case* is one recorded call, a `Record` is its content, and a `Tensor` is its description of one tensor. Raising
`Unsupported` makes optrace skip the case, with that reason.
"""

import re
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from types import ModuleType

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload

from optrace import Unsupported
from optrace.adapter_api import replace
from optrace.model.protocols import Function, PortedOp, Record, Tensor

from .devices import stand_ins
from .devices.conventions import with_portable_arguments
from .domains import with_valid_inputs
from .namespaces import PYTHON_NAMESPACE, namespace_of

_OVERLOAD_NAME = re.compile(r"(\w+)\.(\w+)\.(\w+)", re.ASCII)
# A case may come from a stranger, so it may not run ops that touch files, print, or change PyTorch's own state.
_FORBIDDEN_OPS = re.compile(
    r"from_file|_print|set_|set_data|record_stream|_pin_memory|_backward|_cufft_.*|_test_.*|_foobar"
)
_READS_OUTSIDE_ITS_INPUT = re.compile(r"as_strided.*|_reshape_alias.*|slice_inverse|resize(_as)?_?")
_AUTOGRAD_TRAITS = ("requires_grad", "non_leaf", "parameter")  # A trait is a flag in a tensor's description.


def function(op: str) -> OpOverload:
    """Return the overload with this name. Raises `Unsupported` if there is none, or if a case may not run it."""
    overload = _find_overload(op)
    if overload is None or _FORBIDDEN_OPS.fullmatch(_short_name(op)):
        raise Unsupported(f"{op} is no ATen op that computes, in PyTorch {torch.__version__}")
    return overload


def port(record: Record, device: str | None) -> PortedOp:
    """Return a way to run the record's op on this device, or on the recorded device if `device` is None.

    The `PortedOp` has the function to call. If the device lacks the op, so that other ops compute its result, it also
    has a note for the user. Raises `Unsupported` if there is no way.
    """
    return stand_ins.port(function(record.op), record, device)


def defined_by(op: str, module: ModuleType) -> Function | None:
    """Return the overload with this name, if the module registers or exports it."""
    overload = _find_overload(op)
    if overload is None:
        return None
    is_registered_there = f"registered at {module.__file__}:" in torch._C._dispatch_dump(_dispatcher_name(op))
    return overload if is_registered_there or _is_exported(overload, module) else None


def prepare(record: Record) -> Record:
    """Return the record ready for replay on any device.

    Its tensors lose autograd's flags. Inputs whose values were not recorded get rules for generating values that the op
    accepts.
    """
    if _READS_OUTSIDE_ITS_INPUT.fullmatch(_short_name(record.op)):
        raise Unsupported("it reads memory outside its input's view, which a case does not hold")
    if any(tensor.traits for tensor in record.tensors.values()):
        tensors = {name: _without_autograd_traits(tensor) for name, tensor in record.tensors.items()}
        record = replace(record, tensors=tensors)
    record = with_portable_arguments(record)  # This marks the tensors that must stay on the CPU.
    overload = _find_overload(record.op)
    if record.has_exact_inputs or overload is None:  # Exact inputs have all their values, so none are generated.
        return record
    return with_valid_inputs(record, overload)


def promises_new_tensors(op: str) -> bool:
    """Return whether the op has a schema, and that schema lets no result share memory with an input."""
    overload = _find_overload(op)
    return overload is not None and all(result.alias_info is None for result in overload._schema.returns)


@lru_cache(4096)
def _find_overload(op: str) -> OpOverload | None:
    """Return the overload with this name, or None. Ops that only TorchScript has, such as `aten::save`, give None."""
    if namespace_of(op) == PYTHON_NAMESPACE:  # PyTorch's own ops that are written in Python
        with suppress(ModuleNotFoundError):  # PyTorch has this module only since version 2.13.
            import_module("torch.nn.modules.linear_cross_entropy")  # This registers the namespace's ops.
    match = _OVERLOAD_NAME.fullmatch(op)
    if match is None or not torch._C._dispatch_has_kernel(_dispatcher_name(op)):
        return None
    namespace, name, overload_name = match.groups()
    all_overloads = getattr(getattr(torch.ops, namespace), name)
    overload: OpOverload = getattr(all_overloads, overload_name)
    return overload


def _short_name(op: str) -> str:
    """Return `add` for `aten.add.Tensor`."""
    return op.split(".")[1]


def _dispatcher_name(op: str) -> str:
    """Return `aten::add.Tensor` for `aten.add.Tensor`, and `aten::relu` for `aten.relu.default`."""
    return op.replace(".", "::", 1).removesuffix(".default")


def _is_exported(overload: OpOverload, module: ModuleType) -> bool:
    """Return whether one of the module's globals is the overload, its op, or the `custom_op` that defines it."""
    for value in list(vars(module).values()):
        if isinstance(value, CustomOpDef):
            value = value._opoverload
        if value is overload or value is overload.overloadpacket:
            return True
    return False


def _without_autograd_traits(tensor: Tensor) -> Tensor:
    """Return the description without autograd's flags. An op is recorded after autograd has handled it."""
    return replace(tensor, traits=tuple(trait for trait in tensor.traits if trait not in _AUTOGRAD_TRAITS))
