"""Classes that users teach optrace, and which other classes and functions a case may refer to by name."""

import dataclasses
import enum
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from optrace.model.errors import Unsupported
from optrace.runtime import adapters
from optrace.runtime.bounded_cache import Memo

T = TypeVar("T")


class Codec(NamedTuple):
    name: str
    flatten: Callable[[Any], Any]
    unflatten: Callable[[Any], Any]


codecs: dict[type, Codec] = {}
walkers: Memo[type, Any] = Memo(4096)  # a cache of `optrace.runtime.flatten`, which a registration outdates


def register_type(
    cls: type[T], flatten: Callable[[T], Any], unflatten: Callable[[Any], T], name: str | None = None
) -> None:
    """Teach optrace to record instances of `cls`.

    `flatten` turns one into anything that optrace records, tensors included, and `unflatten` turns that back.
    Cases know the class by `name`, so the replaying module registers it too.
    """
    codecs[cls] = Codec(name or cls.__qualname__, flatten, unflatten)
    walkers.clear()


def label(value: Any) -> str:
    """`module:qualname`. A script goes by its file's name, which is what `--impl` will call it."""
    module = getattr(value, "__module__", None) or ""
    if module in ("__main__", "__mp_main__"):
        script = getattr(sys.modules.get(module), "__file__", None) or module
        module = os.path.splitext(os.path.basename(script))[0]
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None) or type(value).__name__
    return f"{module}:{name}"


def exported(module: ModuleType, path: str) -> Any:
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


def find(name: str, modules: Sequence[ModuleType]) -> Any:
    """The class or function with this label. Nothing is imported."""
    home, _, path = name.partition(":")
    for module in modules:
        found = exported(module, path.rpartition("<locals>.")[2])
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
    if adapters.vouch_for(value):
        return True
    if not isinstance(value, type) or hasattr(value, "__del__"):
        return False
    has_ops = any(hasattr(member, "__optrace_op__") for member in vars(value).values())
    return has_ops or dataclasses.is_dataclass(value) or issubclass(value, enum.Enum | tuple)
