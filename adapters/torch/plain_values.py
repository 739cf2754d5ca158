"""Recording PyTorch's values that are not tensors: dtypes, devices, sizes, layouts and modules.

Such a value is *packed* as a *kind*, such as `"dtype"`, and a *tree*: data that optrace can record, such as strings,
lists, dicts and tensors. Raising `Unsupported` makes optrace skip a recorded call, with that reason.
"""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from optrace import Unsupported

from .layers.derived_state import remove_derived_state, restore_derived_state
from .layers.distributed import wrapper_packer

# The classes whose instances are constants of the `torch` module, such as `torch.float32` and `torch.strided`.
_CONSTANT_CLASSES = {cls.__name__: cls for cls in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)}

# The attributes that are empty in a new module, most of them tables of hooks. They are not recorded while empty.
_EMPTY_BY_DEFAULT = {name for name, value in vars(torch.nn.Module()).items() if not value}
# The attributes in which a module keeps its parameters, buffers and children, each a dict by name.
_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")


def constant_name(constant: object) -> str:
    """Return `"float32"` for `torch.float32`."""
    return str(constant).removeprefix("torch.")


def packer(cls: type) -> Callable[[Any], tuple[str, Any] | None] | None:
    """Return the function that turns an instance into its kind and tree, or None if the class is not PyTorch's."""
    if cls in _CONSTANT_CLASSES.values():
        return lambda constant: (cls.__name__, constant_name(constant))
    if cls is torch.device:
        return lambda device: ("device", str(device))
    if cls is torch.Size:
        return lambda size: ("size", list(size))
    if issubclass(cls, torch.nn.Module):
        return _pack_module
    # This gives a function for the tensor wrappers of distributed code, such as `DTensor`, and None for other classes.
    return wrapper_packer(cls)


def _pack_module(module: torch.nn.Module) -> tuple[str, Any]:
    """Pack a module as a dict of its class and its attributes.

    Parameters, buffers and children become entries of that dict, so that their paths are as in a state dict. The
    tables that they came from keep only their names.
    """
    attributes = {name: value for name, value in vars(module).items() if name not in _EMPTY_BY_DEFAULT or value}
    # Derived state is what can be made again from the other attributes when the module is rebuilt.
    remove_derived_state(attributes)
    for table in _MEMBER_TABLES:
        if table in attributes:
            members = vars(module)[table]
            attributes[table] = list(members.keys())  # A TorchScript module's table is not a real dict.
            attributes.update(members)
    return "module", {"class": type(module), **attributes}


def unpack(kind: str, tree: Any) -> Any:
    """Return the value that was packed as `kind` and `tree`."""
    match kind:
        case "device":
            return torch.device(tree)
        case "size":
            return torch.Size(tree)
        case "module":
            return _unpack_module(tree)
        case "awaited":  # The tree is the tensor inside an `AsyncCollectiveTensor`.
            return tree
        case "dtensor":
            raise Unsupported("a DTensor cannot be rebuilt from one rank's part")
    constant = vars(torch).get(tree)
    if kind not in _CONSTANT_CLASSES or not isinstance(constant, _CONSTANT_CLASSES[kind]):
        raise Unsupported(f"PyTorch has no {kind} {tree}")
    return constant


def _unpack_module(attributes: dict[str, Any]) -> torch.nn.Module:
    """Return a module with these attributes, without running its class's `__init__`."""
    cls = attributes.pop("class")
    if not (isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
        raise Unsupported(f"{cls} is no torch.nn.Module")
    for table in _MEMBER_TABLES:
        member_names = attributes.get(table, ())
        attributes[table] = {name: attributes.pop(name) for name in member_names}
    module = object.__new__(cls)
    vars(module).update(vars(torch.nn.Module()) | attributes)
    restore_derived_state(module)
    return module


def vouches_for(value: Any) -> bool:
    """Return whether a class or a function is harmless, so that a recorded call may name it.

    The layers of `torch.nn` are harmless. So are the public functions of `torch.nn.functional`, which modules often
    keep as attributes.
    """
    if issubclass(type(value), type):
        return issubclass(value, torch.nn.Module) and value.__module__.startswith("torch.nn.modules.")
    if type(value) not in (FunctionType, BuiltinFunctionType):
        return False
    name = value.__name__
    if value.__module__ not in ("torch", "torch.nn.functional", "torch._C._nn") or name.startswith("_"):
        return False
    functional = vars(torch.nn.functional).get(name)
    if functional is value:
        return True
    # A built-in function of `torch` is the same op as the functional of its name, as `torch.relu` is.
    return type(value) is BuiltinFunctionType and bool(functional) and vars(torch).get(name) is value
