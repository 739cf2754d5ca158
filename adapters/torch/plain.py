"""PyTorch's values that are not tensors: dtypes, devices, sizes, layouts and modules."""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from optrace.model.errors import Unsupported

_CONSTANTS = {cls.__name__: cls for cls in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)}

# A dozen empty tables of hooks, which every module has and no case needs to spell out.
_BLANK_MODULE = {name: value for name, value in vars(torch.nn.Module()).items() if not value}
_TABLES = ("_parameters", "_buffers", "_modules")


def packer(cls: type) -> Callable[[Any], tuple[str, Any] | None] | None:
    if cls in _CONSTANTS.values():
        return lambda constant: (cls.__name__, str(constant).removeprefix("torch."))
    if cls is torch.device:
        return lambda device: ("device", str(device))
    if cls is torch.Size:
        return lambda size: ("size", list(size))
    return _pack_module if issubclass(cls, torch.nn.Module) else None


def _pack_module(module: torch.nn.Module) -> tuple[str, Any]:
    """Parameters, buffers and children go by their own names, as in a state dict."""
    own = vars(module)
    attributes = {name: value for name, value in own.items() if name not in _BLANK_MODULE or value}
    for table in _TABLES:
        if table in attributes:
            attributes |= {table: list(own[table]), **own[table]}
    return "module", {"class": type(module), **attributes}


def _unpack_module(attributes: dict[str, Any]) -> torch.nn.Module:
    cls = attributes.pop("class")
    if not (isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
        # Formatting a class that was not found raises the better message.
        raise Unsupported(f"{cls} is no torch.nn.Module")
    for table in _TABLES:
        attributes[table] = {name: attributes.pop(name) for name in attributes.get(table, ())}
    module = object.__new__(cls)
    vars(module).update(vars(torch.nn.Module()) | attributes)
    return module


def unpack(kind: str, tree: Any) -> Any:
    match kind:
        case "device":
            return torch.device(tree)
        case "size":
            return torch.Size(tree)
        case "module":
            return _unpack_module(tree)
    constant = vars(torch).get(tree)
    if not isinstance(constant, _CONSTANTS.get(kind, ())):
        raise Unsupported(f"PyTorch has no {kind} {tree}")
    return constant


def vouches_for(value: Any) -> bool:
    """The layers of `torch.nn`, and the functions that they and users' modules keep as attributes."""
    if issubclass(type(value), type):
        return issubclass(value, torch.nn.Module) and value.__module__.startswith("torch.nn.modules.")
    if type(value) not in (FunctionType, BuiltinFunctionType):
        return False
    is_functional = value.__module__ in ("torch.nn.functional", "torch._C._nn") and value.__name__[0] != "_"
    return is_functional and vars(torch.nn.functional).get(value.__name__) is value
