"""Describing a Python function as an `Op`, which has its name, its parameters and their defaults."""

import inspect
from collections.abc import Mapping
from typing import Any

from optrace.model.op import Op
from optrace.runtime.names import qualified_name

_POSITIONAL_KINDS = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def op_of_function(function: Any, name: str | None = None) -> Op:
    """Return an `Op` with the function's parameters and defaults. Without a `name`, it is named after the function."""
    source = qualified_name(function)  # `module:qualname`
    qualname = source.partition(":")[2]
    function_name = qualname.rpartition("<locals>.")[2]  # without the functions that it is defined inside
    parameters = parameters_of(function).values()
    return Op(
        name=name or function_name,
        source=source,
        parameters=tuple(parameter.name for parameter in parameters if parameter.kind in _POSITIONAL_KINDS),
        defaults={p.name: p.default for p in parameters if p.default is not inspect.Parameter.empty},
        class_name=_defining_class_name(function),
    )


def _defining_class_name(function: Any) -> str | None:
    """Return the qualified name of the class in whose body a Python function was defined, if there is one."""
    if not inspect.isfunction(inspect.unwrap(function)):
        return None
    scope: str = getattr(function, "__qualname__", "").rpartition(".")[0]
    return scope if scope and not scope.endswith("<locals>") else None


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """Return a callable's parameters by name. The result is empty if they are unknown, as for some builtins."""
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}
