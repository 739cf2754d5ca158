"""The names by which a case file refers to classes and functions, and the rules for looking such a name up.

A name has the form `module:qualname`. A case file may come from a stranger, and must not be able to run code of its
choice. So a look-up imports nothing, and finds only two kinds of value:
- What one of the user's modules *offers*. Those are the modules on which the case is replayed. A module offers what it
  defines or assigns, what its `__all__` lists, and what it imports from its own package.
- What is known to be *harmless*, such as a dataclass or a framework's layer. `_is_harmless` has the list.
"""

import dataclasses
import enum
import inspect
import os
import symtable
import sys
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from optrace.model.errors import Unsupported
from optrace.runtime import adapters

LIBRARY_FOLDERS = {"site-packages", "dist-packages"}  # the folders that installed libraries lie in
_BUILTIN_CLASSES = {cls.__name__: cls for cls in (bool, int, float, complex, str)}


def qualified_name(value: Any) -> str:
    """Return the `module:qualname` of a class or a function.

    The main script is named after its file, because replay will import it under that name.
    """
    module = getattr(value, "__module__", type(value).__module__) or ""  # An older NumPy's ufunc names no module.
    if module in ("__main__", "__mp_main__"):
        script = getattr(sys.modules.get(module), "__file__", None) or module
        module = os.path.splitext(os.path.basename(script))[0]
    return f"{module}:{_name_within_module(value)}"


def _name_within_module(value: Any) -> str:
    for attribute in ("__qualname__", "__name__"):
        name: str | None = getattr(value, attribute, None)
        if name:
            return _name_of_local_layer(value, name) if "<locals>" in name and is_layer_class(value) else name
    return type(value).__name__


def is_layer_class(value: Any) -> bool:
    """Return whether the value is a class of a model's layers, which is any class that has a `forward` method."""
    return isinstance(value, type) and inspect.isfunction(inspect.getattr_static(value, "forward", None))


@lru_cache(1024)
def _name_of_local_layer(cls: type, qualname: str) -> str:
    """Return a name for a layer class that was defined inside a function.

    A decorator that turns functions into layers makes a class for each, and all those classes have the same `qualname`.
    So if the class's module has an instance of it in a variable `x`, the name is `type(x)`. Otherwise it is `qualname`.
    """
    members = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    return next((f"type({name})" for name, value in list(members.items()) if type(value) is cls), qualname)


def _get_member(members: Mapping[str, Any], name: str) -> Any:
    """Return the member of this name, or None. The name `type(x)` stands for the class of the layer `x`."""
    if not name.startswith("type("):
        return members.get(name)
    cls = type(members.get(name.removeprefix("type(").removesuffix(")")))
    return cls if is_layer_class(cls) else None


def find_allowed_in_module(module: ModuleType, path: str) -> Any:
    """Return the value that the user's module offers to cases as `name` or `Class.name`, or None.

    `path` comes from a case file. So it must not reach a function such as `numpy.savetxt`, which the module only
    imports.
    """
    value = follow_path(module, path)
    if value is None or isinstance(value, ModuleType):
        return None
    if path.partition(".")[0] in getattr(module, "__all__", ()) and not _is_inherited_from_a_library(module, path):
        return value
    if _package_of(value) == module.__name__.partition(".")[0] or _is_in_same_package_folder(value, module):
        return value
    if is_from_standard_library(value):
        return None
    symbols = _assigned_symbols(module)
    if symbols is None or path in symbols:  # as in `kernel = jax.jit(...)`
        return value
    # A module that defines no function or class can only be meant to pass on what it imports. So it offers that too,
    # except for what comes from an installed library.
    defines_something = any(symbol.is_namespace() for symbol in symbols.values())
    return None if defines_something or _is_installed(value) else value


def is_from_standard_library(value: Any) -> bool:
    """Return whether the standard library defines the value. A `functools.partial` counts as the user's own."""
    return _package_of(value) in sys.stdlib_module_names and not isinstance(value, partial)


def _is_inherited_from_a_library(module: ModuleType, path: str) -> bool:
    """Return whether the path names a method that its class only inherits from another package, such as `save`."""
    class_path, _, _ = path.rpartition(".")
    return bool(class_path) and _package_of(follow_path(module, path)) != _package_of(follow_path(module, class_path))


@cache
def _assigned_symbols(module: ModuleType) -> dict[str, symtable.Symbol] | None:
    """Return what the module defines or assigns, and does not import, by name. None means that it has no source."""
    try:
        symbols = symtable.symtable(inspect.getsource(module), module.__name__, "exec").get_symbols()
    except (OSError, TypeError):
        return None
    return {symbol.get_name(): symbol for symbol in symbols if symbol.is_assigned() and not symbol.is_imported()}


def _top_level_path(module: ModuleType | None) -> Path | None:
    """Return the folder of the outermost package that the module's file lies in, or else that file."""
    file = getattr(module, "__file__", None)
    if file is None:
        return None
    path = Path(file).resolve()
    while (path.parent / "__init__.py").is_file():
        path = path.parent
    return path


def _defining_path(value: Any) -> Path | None:
    """Return the top-level package folder, or else the file, in which the value is defined."""
    return _top_level_path(sys.modules.get(getattr(value, "__module__", None) or ""))


def _is_in_same_package_folder(value: Any, module: ModuleType) -> bool:
    """Return whether the value is defined in the module's top-level package.

    Folders are compared, because a module that was loaded by its path does not have the name of its package.
    """
    path = _defining_path(value)
    return path is not None and path == _top_level_path(module)


def _is_installed(value: Any) -> bool:
    """Return whether the value comes from an installed library, or from no file at all."""
    path = _defining_path(value)
    return path is None or not LIBRARY_FOLDERS.isdisjoint(path.parts)


def follow_path(module: ModuleType, path: str) -> Any:
    """Return the module's value at a path such as `name` or `Class.method`, or None.

    Every part but the last must be a class. None of the user's code runs, not even a property.
    """
    first_name, *other_names = path.split(".")
    value = _get_member(vars(module), first_name)
    for name in other_names:
        is_special = name.startswith("__") and name != "__call__"
        if not isinstance(value, type) or is_special:
            return None
        value = inspect.getattr_static(value, name, None)
    return value


def _package_of(value: Any) -> str:
    """Return the top-level package that defines the value. For an instance, that is the package of its class."""
    module_name: str = getattr(value, "__module__", None) or getattr(type(value), "__module__", "")
    return module_name.partition(".")[0]


def find_by_name(name: str, modules: Sequence[ModuleType]) -> Any:
    """Return the class or function with the name `module:qualname`. Raises `Unsupported` if a case may use none.

    The `qualname` is first looked up in the user's `modules`, even if `name` gives another module.
    """
    module_name, _, path = name.partition(":")
    for module in modules:
        value = _find_argument_in(module, path.rpartition("<locals>.")[2])
        # `__del__` would run on attributes that the case chose, so only the user's own classes may have it.
        if value is not None and (not hasattr(value, "__del__") or value.__module__ == module.__name__):
            return value
    if module_name == "builtins" and path in _BUILTIN_CLASSES:
        return _BUILTIN_CLASSES[path]
    value = find_in_imported_module(name)
    if value is None or not _is_harmless(value):
        raise Unsupported(_explain_absence(name, modules))
    return value


def _find_argument_in(module: ModuleType, path: str) -> Any:
    """Return the class or function at `path` in the user's module if a case may pass it as an argument, or None.

    Besides what the module offers, a case may use a class that it imports, in order to rebuild an object. It may not
    use an imported function, because the replayed code could call that function.
    """
    value = follow_path(module, path)
    if isinstance(value, type) and _package_of(value) not in sys.stdlib_module_names:
        return value
    return find_allowed_in_module(module, path)


def _explain_absence(name: str, modules: Sequence[ModuleType]) -> str:
    """Return the message that says why a case may not use this name, or why it was not found."""
    path = name.partition(":")[2]
    for module in modules:
        if follow_path(module, path) is not None:
            return f"{module.__name__} only imports {name}; to let a case use it, list {path!r} in its __all__"
    subject = f"the module {modules[0].__name__}" if modules else "the implementation's module"
    return f"{subject} does not define or import {name}"


def find_in_imported_module(name: str) -> Any:
    """Return the value with the name `module:qualname` if that module is imported already, or else None.

    This does not check whether a case may use the value.
    """
    module_name, _, path = name.partition(":")
    module = sys.modules.get(module_name)
    value = module
    for part in path.split("."):
        value = _get_member(getattr(value, "__dict__", {}), part)
    # The `qualname` of a C function, such as `torch.relu`, may start with a private class that is not in its module.
    if value is None:
        return getattr(module, "__dict__", {}).get(path.rpartition(".")[2]) if path.startswith("_") else None
    return value


def _is_harmless(value: Any) -> bool:
    """Return whether a case may use this value even though none of the user's modules offers it.

    That is true of:
    - A framework's class or function that optrace's plugin for that framework lists as safe.
    - A dataclass, an enum or a tuple class.
    - A class with a method that is decorated with `@optrace.op`.
    """
    if adapters.is_harmless_framework_value(value):
        return True
    if not isinstance(value, type) or hasattr(value, "__del__"):
        return False
    # `@optrace.op` sets this attribute on the functions that it wraps.
    has_ops = any(hasattr(member, "__optrace_op__") for member in vars(value).values())
    return has_ops or dataclasses.is_dataclass(value) or issubclass(value, enum.Enum | tuple)
