"""Finding the class with which to rebuild an object of a case, and making an instance of it.

A case names a class as `module:qualname`. The case may come from a stranger, so nothing is imported and no constructor
runs. Besides the classes that the user's modules define or export, two more kinds may rebuild objects, since a model's
file seldom names them:
- A class from the same file as one that the user's module imports, as with a KV cache and the layers of that cache.
- A layer of the module's own package, such as an activation that a table chooses. A layer is a class with a `forward`.

Those must be *plain* classes, whose instances are nothing more than their attributes.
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
from optrace.runtime.names import find_by_name, find_in_imported_module, find_offered, is_layer_class
from optrace.runtime.objects.plain import is_plain_class


def find_class(name: str, modules: Sequence[ModuleType], attribute_names: Collection[str]) -> type:
    """Return the class for an object that has these attributes. Raises `Unsupported` if there is none.

    The user's `modules` come first, unless their class only shares its name with the recorded one.
    """
    if name == "types:SimpleNamespace":
        return SimpleNamespace
    try:
        cls = find_by_name(name, modules)
    except Unsupported:
        if related_class := _find_related_class(name, modules):
            return related_class
        raise
    # The user's function that implements a layer may have the name of the layer's class.
    if modules and (not isinstance(cls, type) or is_unrelated_namesake(cls, name, attribute_names)):
        with suppress(Unsupported):
            return _find_related_class(name, modules) or find_class(name, (), attribute_names)
    if not isinstance(cls, type):
        raise Unsupported(f"{name} is not the kind of class that the case takes it for")
    return cls


def is_unrelated_namesake(cls: type, name: str, attribute_names: Collection[str]) -> bool:
    """Return whether `cls` cannot stand in for the recorded class, as with an `Embedding` that holds `nn.Embedding`.

    That is so if the recorded class is another one, and `cls` needs attributes that were not recorded.
    """
    recorded_class = _imported_class(name)
    return recorded_class not in (None, cls) and not _attributes_needed_by(cls).issubset(attribute_names)


@lru_cache(1024)
def _attributes_needed_by(cls: type) -> set[str]:
    """Return the names of the attributes that a layer's `__init__` sets and its `forward` uses."""
    constructor, forward = (inspect.unwrap(inspect.getattr_static(cls, name, cls)) for name in ("__init__", "forward"))
    if not (inspect.isfunction(constructor) and inspect.isfunction(forward)):
        return set()
    stored = {step.argval for step in dis.get_instructions(constructor) if step.opname == "STORE_ATTR"}
    return stored.intersection(forward.__code__.co_names)


def _imported_class(name: str) -> type | None:
    """Return the class of this name if its module is imported already."""
    value = find_in_imported_module(name)
    return value if isinstance(value, type) else None


def _find_related_class(name: str, modules: Sequence[ModuleType]) -> type | None:
    """Return the class if it is of one of the two kinds that the user's modules need not name."""
    cls = _imported_class(name)
    if cls is None or not is_plain_class(cls):
        return None
    package = cls.__module__.partition(".")[0]
    if (
        package in sys.stdlib_module_names or package in adapters.supported_frameworks()
    ):  # An adapter lists the harmless ones.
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
    """Raise `Unsupported` if instances of the class can be called, unless the user's own modules offer the class."""
    is_callable = any("__call__" in vars(base) for base in cls.__mro__)
    if is_callable and not any(find_offered(module, cls.__name__) is cls for module in modules):
        raise Unsupported(f"a case may call a {cls.__name__} only if the module defines it, or lists it in __all__")


def find_companion_class(name: str, owner: type) -> type | None:
    """Return the class of this name if it is from the file of `owner`, whose instances may have it as an attribute.

    A KV cache keeps the class of its layers that way, to make more of them.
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
        if _is_model_output(cls) and value is not None:
            OrderedDict.__setitem__(instance, name, value)
    return instance


def _allocate(cls: Any) -> Any:
    if issubclass(cls, SimpleNamespace):
        return SimpleNamespace.__new__(cls)
    if _is_model_output(cls):
        return OrderedDict.__new__(cls)
    try:
        return object.__new__(cls)
    except TypeError as error:
        raise Unsupported(f"a {cls.__name__} is more than its attributes; use optrace.register_type") from error


def _is_model_output(cls: type) -> bool:
    """Return whether a class is a dataclass and also a dict of the fields that are set, as in transformers."""
    return issubclass(cls, OrderedDict) and hasattr(cls, "__dataclass_fields__")
