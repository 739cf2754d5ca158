"""Finding the class with which to rebuild an object that a case has recorded, and making an instance of it.

A case refers to a class as `module:qualname`. The case may come from a stranger, so nothing is imported, no constructor
runs, and only some classes may be used. `modules` are always the user's modules, on which the case is replayed.

`find_by_name` allows the classes that the user's modules define or import, and a few that are safe to use anywhere,
such as dataclasses. A model needs more classes than its file imports, so this module also allows two kinds of *related*
class:
- A class that is defined in the same file as one that a user's module imports. For example, importing a KV cache's
  class also allows the class of that cache's entries.
- A layer class from the same package as a user's module, such as an activation that the model looks up by a string. A
  layer class is one that has a `forward` method.

A related class must be *plain*, which means that its instances can be rebuilt from their attributes alone.
"""

import dis
import inspect
import sys
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from optrace.model.errors import Unsupported
from optrace.runtime import adapters
from optrace.runtime.names import find_allowed_in_module, find_by_name, find_in_imported_module, is_layer_class
from optrace.runtime.objects.plain import is_plain_class


def find_class(name: str, modules: Sequence[ModuleType], attribute_names: Collection[str]) -> type:
    """Return the class with which to rebuild an object whose recorded class is `name`.

    A class of that name in the user's `modules` is preferred, unless it needs other attributes than the recorded
    `attribute_names`. Raises `Unsupported` if there is no class that may be used.
    """
    if name == "types:SimpleNamespace":
        return SimpleNamespace
    try:
        cls = find_by_name(name, modules)
    except Unsupported:
        if related_class := _find_related_class(name, modules):
            return related_class
        raise
    # What the user's modules have under this name may be an unrelated class, or a function that replaces a layer. In
    # both cases, look for the recorded class elsewhere.
    if modules and (not isinstance(cls, type) or is_unrelated_namesake(cls, name, attribute_names)):
        with suppress(Unsupported):
            return _find_related_class(name, modules) or find_class(name, (), attribute_names)
    if not isinstance(cls, type):
        raise Unsupported(f"{name} is not the kind of class that the case takes it for")
    return cls


def is_unrelated_namesake(cls: type, name: str, attribute_names: Collection[str]) -> bool:
    """Return whether `cls` has the same short name as the recorded class `name`, but cannot be used in its place.

    That is so if the two are different classes, and `cls` needs attributes that are not among the recorded
    `attribute_names`. For example, the case has a `torch.nn.Embedding`, and the user has a class `Embedding` of their
    own, with other attributes.
    """
    recorded_class = _imported_class(name)
    return recorded_class not in (None, cls) and not _attributes_needed_by(cls).issubset(attribute_names)


@lru_cache(1024)
def _attributes_needed_by(cls: type) -> set[str]:
    """Return the names of the attributes that a layer class sets in `__init__` and uses in `forward`."""
    constructor = inspect.unwrap(inspect.getattr_static(cls, "__init__", cls))
    forward = inspect.unwrap(inspect.getattr_static(cls, "forward", cls))
    if not (inspect.isfunction(constructor) and inspect.isfunction(forward)):
        return set()
    instructions = dis.get_instructions(constructor)
    assigned_names = {instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR"}
    return assigned_names.intersection(forward.__code__.co_names)


def _imported_class(name: str) -> type | None:
    """Return the class `module:qualname` if its module is imported already, and otherwise None."""
    value = find_in_imported_module(name)
    return value if isinstance(value, type) else None


def _find_related_class(name: str, modules: Sequence[ModuleType]) -> type | None:
    """Return the class `module:qualname` if it is a related class, as defined at the top, and otherwise None."""
    cls = _imported_class(name)
    if cls is None or not is_plain_class(cls):
        return None
    package = cls.__module__.partition(".")[0]
    # The standard library and frameworks such as PyTorch have classes that a case could misuse. `find_by_name` already
    # allows those of their classes that are known to be safe.
    if package in sys.stdlib_module_names or package in adapters.supported_frameworks():
        return None
    for module in modules:
        is_in_own_package = package == (module.__package__ or "").partition(".")[0]
        if (is_in_own_package and is_layer_class(cls)) or cls.__module__ in _modules_imported_from(module):
            return cls
    return None


@lru_cache(64)
def _modules_imported_from(module: ModuleType) -> set[str]:
    """Return the names of the modules that this module has imported, or from which it has imported a class."""
    values = list(vars(module).values())
    class_modules = {value.__module__ for value in values if isinstance(value, type)}
    return class_modules | {value.__name__ for value in values if type(value) is ModuleType}


def check_is_safe_to_call(cls: type, modules: Sequence[ModuleType]) -> None:
    """Raise `Unsupported` if the class has a `__call__`, unless the class is the user's own.

    A class is the user's own if one of `modules` defines it, lists it in `__all__`, or imports it from its own package.
    """
    is_callable = any("__call__" in vars(base) for base in cls.__mro__)
    if is_callable and not _is_users_own(cls, modules):
        raise Unsupported(f"a case may call a {cls.__name__} only if the module defines it, or lists it in __all__")


def _is_users_own(cls: type, modules: Sequence[ModuleType]) -> bool:
    return any(find_allowed_in_module(module, cls.__name__) is cls for module in modules)


def find_class_in_same_file(name: str, owner: type) -> type | None:
    """Return the class `module:qualname` if it is plain and is defined in the same file as `owner`, or else None.

    An instance of `owner` may have such a class as an attribute. For example, a KV cache keeps the class of its
    entries, so that it can make more of them.
    """
    cls = _imported_class(name)
    return cls if cls is not None and cls.__module__ == owner.__module__ and is_plain_class(cls) else None


def make_instance(cls: Any, attributes: Mapping[str, Any]) -> Any:
    """Return an instance with these attributes, without running the class's `__init__` or `__setattr__`."""
    instance = _allocate(cls)
    for name, value in attributes.items():
        slot = inspect.getattr_static(cls, name, None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(instance, value)
        else:
            vars(instance)[name] = value
        if _is_dict_dataclass(cls) and value is not None:
            OrderedDict.__setitem__(instance, name, value)
    return instance


def _allocate(cls: Any) -> Any:
    """Return an instance of the class that has no attributes yet."""
    if issubclass(cls, SimpleNamespace):
        return SimpleNamespace.__new__(cls)
    if _is_dict_dataclass(cls):
        return OrderedDict.__new__(cls)
    try:
        return object.__new__(cls)
    except TypeError as error:
        raise Unsupported(f"a {cls.__name__} is more than its attributes; use optrace.register_type") from error


def _is_dict_dataclass(cls: type) -> bool:
    """Return whether a class is both a dataclass and an `OrderedDict`, as the library transformers' `ModelOutput` is.

    An instance of such a class also has each field that is not None as an item.
    """
    return issubclass(cls, OrderedDict) and hasattr(cls, "__dataclass_fields__")
