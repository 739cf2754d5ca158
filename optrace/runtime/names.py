"""The names by which a case refers to classes and functions, and the rules for looking such a name up.

A case file may come from a stranger. So a look-up imports nothing, and finds only what the user's modules offer or
what is known to be harmless.
"""

import dataclasses
import enum
import inspect
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from optrace.model.errors import Unsupported
from optrace.runtime import adapters

_BUILTIN_CLASSES = {cls.__name__: cls for cls in (bool, int, float, complex, str)}


def qualified_name(value: Any) -> str:
    """Return the `module:qualname` of a class or a function.

    The main script is named after its file, because replay will import it under that name.
    """
    module = getattr(value, "__module__", None) or ""
    if module in ("__main__", "__mp_main__"):
        script = getattr(sys.modules.get(module), "__file__", None) or module
        module = os.path.splitext(os.path.basename(script))[0]
    return f"{module}:{_name_within_module(value)}"


def _name_within_module(value: Any) -> str:
    for attribute in ("__qualname__", "__name__"):
        name: str | None = getattr(value, attribute, None)
        if name:
            return name
    return type(value).__name__


def find_exported(module: ModuleType, path: str) -> Any:
    """Return what the user's module defines or exports as `name` or `Class.name`, or None.

    The path comes from a case. So it may not lead through another module, or to something of the standard library
    that the module merely imports.
    """
    value = _follow_path(module, path)
    if value is None or isinstance(value, ModuleType):
        return None
    package = _package_of(value)
    if package == module.__name__.partition(".")[0] or path in getattr(module, "__all__", ()):
        return value
    return None if package in sys.stdlib_module_names else value


def _follow_path(module: ModuleType, path: str) -> Any:
    """Return the value at a dotted path that leads only through classes, or None. No code of the user's runs."""
    first_name, *other_names = path.split(".")
    value = vars(module).get(first_name)
    for name in other_names:
        is_special = name.startswith("__") and name != "__call__"
        if not isinstance(value, type) or is_special:
            return None
        value = inspect.getattr_static(value, name, None)
    return value


def _package_of(value: Any) -> str:
    """Return the top-level package that defines the value, or else the value's class."""
    module_name: str = getattr(value, "__module__", None) or getattr(type(value), "__module__", "")
    return module_name.partition(".")[0]


def find_by_name(name: str, modules: Sequence[ModuleType]) -> Any:
    """Return the class or function that a case calls `module:qualname`. Raises `Unsupported` if there is none.

    The user's `modules` come first, whichever module the name gives.
    """
    module_name, _, path = name.partition(":")
    for module in modules:
        value = find_exported(module, path.rpartition("<locals>.")[2])
        # A finaliser would run on attributes that the case chose, so only the user's own classes may have one.
        if value is not None and (not hasattr(value, "__del__") or value.__module__ == module.__name__):
            return value
    if module_name == "builtins" and path in _BUILTIN_CLASSES:
        return _BUILTIN_CLASSES[path]
    value = _find_in_imported_module(module_name, path)
    if value is None or not _is_harmless(value):
        raise Unsupported(f"the implementation's module does not define or import {name}")
    return value


def _find_in_imported_module(module_name: str, path: str) -> Any:
    value = sys.modules.get(module_name)
    for name in path.split("."):
        value = getattr(value, "__dict__", {}).get(name)
    return value


def _is_harmless(value: Any) -> bool:
    """Return whether a case may use a value that the user's modules do not export.

    It may use what an adapter declares harmless, a class of plain data, and a class that has ops among its methods.
    """
    if adapters.is_harmless_framework_value(value):
        return True
    if not isinstance(value, type) or hasattr(value, "__del__"):
        return False
    has_ops = any(hasattr(member, "__optrace_op__") for member in vars(value).values())
    return has_ops or dataclasses.is_dataclass(value) or issubclass(value, enum.Enum | tuple)
