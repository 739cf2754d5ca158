"""The names by which a case refers to classes and functions, and which of those it may refer to."""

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


def qualified_name(value: Any) -> str:
    """`module:qualname`. A script goes by its file's name, which is what `--impl` will call it."""
    module = getattr(value, "__module__", None) or ""
    if module in ("__main__", "__mp_main__"):
        script = getattr(sys.modules.get(module), "__file__", None) or module
        module = os.path.splitext(os.path.basename(script))[0]
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None) or type(value).__name__
    return f"{module}:{name}"


def find_exported(module: ModuleType, path: str) -> Any:
    """What the user's module defines or exports as `name` or `Class.name`, else None.

    The path comes from a case, so it leads through no other module, and to nothing of the standard library's
    that merely happens to be imported.
    """
    first, *rest = path.split(".")
    value = vars(module).get(first)
    for name in rest:
        if not isinstance(value, type) or (name.startswith("__") and name != "__call__"):
            return None
        value = inspect.getattr_static(value, name, None)
    if value is None or isinstance(value, ModuleType):
        return None
    home = (getattr(value, "__module__", None) or getattr(type(value), "__module__", "")).partition(".")[0]
    if home == module.__name__.partition(".")[0] or path in getattr(module, "__all__", ()):
        return value
    return None if home in sys.stdlib_module_names else value


def find_by_name(name: str, modules: Sequence[ModuleType]) -> Any:
    """The class or function with this label. Nothing is imported."""
    home, _, path = name.partition(":")
    for module in modules:
        found = find_exported(module, path.rpartition("<locals>.")[2])
        if found is not None and (not hasattr(found, "__del__") or found.__module__ == module.__name__):
            return found
    if home == "builtins" and path in _BUILTINS:
        return _BUILTINS[path]
    found = sys.modules.get(home)
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    if found is None or not _is_harmless(found):
        raise Unsupported(f"the implementation's module does not define or import {name}")
    return found


_BUILTINS = {cls.__name__: cls for cls in (bool, int, float, complex, str)}


def _is_harmless(value: Any) -> bool:
    """Whether a stranger may set its attributes: it is plain data, or a class that has ops for methods."""
    if adapters.is_vouched_for(value):
        return True
    if not isinstance(value, type) or hasattr(value, "__del__"):
        return False
    has_ops = any(hasattr(member, "__optrace_op__") for member in vars(value).values())
    return has_ops or dataclasses.is_dataclass(value) or issubclass(value, enum.Enum | tuple)
