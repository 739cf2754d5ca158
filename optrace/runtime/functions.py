"""Describing a Python function as an op."""

import inspect
from collections.abc import Mapping
from typing import Any

from optrace.model.op import Op
from optrace.runtime.names import qualified_name


def op_of_function(function: Any, name: str | None = None) -> Op:
    """The op that a function is, by default under its own name."""
    source, parameters = qualified_name(function), parameters_of(function).values()
    return Op(
        name or source.partition(":")[2].rpartition("<locals>.")[2],
        source,
        tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)),
        {p.name: p.default for p in parameters if p.default is not p.empty},
    )


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # a builtin may have none
        return {}
