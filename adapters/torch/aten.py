"""ATen ops, which replay without a module of the user's, and custom ops, which that module registers."""

import re
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from msgspec.structs import replace
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload

from optrace.model.errors import Unsupported
from optrace.model.protocols import Function
from optrace.model.record import Record, Tensor

from .domains import with_valid_inputs

_NAME = re.compile(r"(\w+)\.(\w+)\.(\w+)", re.ASCII)
_NO_COMPUTATION = re.compile(r"from_file|_print|set_|set_data|record_stream|_backward|_cufft_.*|_test_.*|_foobar")
_OUTSIDE_THE_VIEW = re.compile(r"as_strided.*|_reshape_alias.*|slice_inverse|resize(_as)?_?")
_NN = "torch_nn."  # PyTorch's own ops that are written in Python. It registers them when they are first used.
_AUTOGRAD = ("requires_grad", "non_leaf", "parameter")


@lru_cache(4096)
def _overload(op: str) -> OpOverload | None:
    """Only dispatcher ops: `torch.ops` also has TorchScript's, such as `aten::save`."""
    match = _NAME.fullmatch(op)
    if op.startswith(_NN):
        with suppress(ModuleNotFoundError):  # before PyTorch 2.13
            import_module("torch.nn.modules.linear_cross_entropy")
    if match is None or not torch._C._dispatch_has_kernel(_qualified(op)):
        return None
    found: OpOverload = getattr(getattr(getattr(torch.ops, match[1]), match[2]), match[3])
    return found


def _qualified(op: str) -> str:
    return op.replace(".", "::", 1).removesuffix(".default")


def function(op: str) -> Function:
    overload = _overload(op)
    if overload is None or _NO_COMPUTATION.fullmatch(op.split(".")[1]):
        raise Unsupported(f"{op} is no ATen op that computes, in PyTorch {torch.__version__}")
    return overload


def defined_by(op: str, module: ModuleType) -> Function | None:
    overload = _overload(op)
    if overload is None:
        return None
    handles = (overload, overload.overloadpacket)
    is_exported = any(_handle(value) is handle for value in list(vars(module).values()) for handle in handles)
    is_registered_there = f"registered at {module.__file__}:" in torch._C._dispatch_dump(_qualified(op))
    return overload if is_exported or is_registered_there else None


def _handle(value: Any) -> Any:
    return value._opoverload if isinstance(value, CustomOpDef) else value


def prepare(record: Record) -> Record:
    if _OUTSIDE_THE_VIEW.fullmatch(record.op.split(".")[1]):
        raise Unsupported("it reads memory outside its input's view, which a case does not hold")
    if any(tensor.traits for tensor in record.tensors.values()):
        record = replace(record, tensors={name: _below_autograd(t) for name, t in record.tensors.items()})
    overload = _overload(record.op)
    return record if record.has_exact_inputs or overload is None else with_valid_inputs(record, overload)


def _below_autograd(tensor: Tensor) -> Tensor:
    """The op was recorded after autograd had done its part."""
    return replace(tensor, traits=tuple(trait for trait in tensor.traits if trait not in _AUTOGRAD))
