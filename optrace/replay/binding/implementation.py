"""An implementation of an op, and how a case's arguments are passed to it."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from types import ModuleType
from typing import Any

from optrace.model.protocols import Function
from optrace.model.record import Node, Record
from optrace.replay.binding import flat
from optrace.runtime import adapters
from optrace.runtime.flatten import ArgumentWalk, to_node
from optrace.runtime.names import qualified_name
from optrace.runtime.unflatten import ArgumentBuilder

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Implementation:
    def __init__(
        self, function: Any, modules: Sequence[ModuleType] = (), framework: str | None = None, is_builtin: bool = False
    ) -> None:
        kernels = adapters.kernels_of(function)
        self.function: Function = kernels.launcher(function) if kernels else function
        self.source = qualified_name(kernels.function_of(function) if kernels else function)
        self.modules = modules  # the user's, where the classes of arguments are looked for
        self.framework = framework
        self.is_builtin = is_builtin

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        with suppress(TypeError, ValueError):  # a builtin may have no signature
            return inspect.signature(self.function).parameters
        return {}

    @cached_property
    def likely_framework(self) -> str:
        """For cases that name none: the one that the function's code mentions, or else its module."""
        function = inspect.unwrap(self.function)
        home = self.source.partition(":")[0].partition(".")[0]
        scope = getattr(function, "__globals__", {})
        mentioned = [scope.get(name) for name in getattr(getattr(function, "__code__", None), "co_names", ())]
        for values in ([sys.modules.get(home), *mentioned], scope.values()):
            found = {v.__name__.partition(".")[0] for v in values if isinstance(v, ModuleType)} & {
                *adapters.frameworks()
            }
            if found:
                return min(found, key=lambda name: (name == "numpy", name))
        return "numpy"

    def takes_outputs(self, record: Record) -> bool:
        return "outputs" in self.parameters and "outputs" not in (*record.names, *record.kwargs, *record.params)

    def bind(self, record: Record, passed: list[Any], unflatten: ArgumentBuilder) -> tuple[list[Any], dict[str, Any]]:
        """The arguments as the call passed them, with the params that this function names."""
        if record.flat and self.is_builtin:  # it has no signature to name its params
            return passed, {name: unflatten(node) for name, node in record.params.items()}
        if record.flat and (call := flat.bind(record, self.parameters, unflatten)):
            return call
        args, kwargs = passed[: len(record.args)], dict(zip(record.kwargs, passed[len(record.args) :], strict=True))
        self._settle_contexts(record, args, kwargs)
        if record.params:
            filled = [name for name, p in self.parameters.items() if p.kind in _POSITIONAL][: len(args)]
            for name, node in record.params.items():
                if name not in filled and self._needs(name, node):
                    kwargs.setdefault(name, unflatten(node))
        return args, kwargs

    def _needs(self, name: str, node: Node) -> bool:
        """Its own default is not passed to it: NumPy's functions, for one, refuse some of theirs together."""
        parameter = self.parameters.get(name)
        if parameter is None or parameter.kind not in _BY_KEYWORD:
            return False
        return repr(to_node(ArgumentWalk().keys([parameter.default])[0])) != repr(node)

    def _settle_contexts(self, record: Record, args: list[Any], kwargs: dict[str, Any]) -> None:
        """A context is the function's to supply: it gets its own default, or None, or no such argument."""
        places: list[tuple[Any, Any, Any]] = [(args, i, node) for i, node in reversed(list(enumerate(record.args)))]
        places += [(kwargs, name, node) for name, node in record.kwargs.items()]
        for passed, place, node in places:
            if isinstance(node, dict) and "context" in node:
                parameter = self.parameters.get(node["context"])
                if parameter is not None:
                    passed[place] = None if parameter.default is parameter.empty else parameter.default
                elif (not self._takes_any_keyword) if passed is kwargs else len(args) > self._positional_room(record):
                    del passed[place]

    @property
    def _takes_any_keyword(self) -> bool:
        return any(p.kind is Parameter.VAR_KEYWORD for p in self.parameters.values())

    def _positional_room(self, record: Record) -> float:
        by_name = {*record.params, *record.kwargs, *["outputs"] * self.takes_outputs(record)}
        kinds = [p.kind for p in self.parameters.values() if p.name not in by_name]
        return float("inf") if Parameter.VAR_POSITIONAL in kinds else sum(kind in _POSITIONAL for kind in kinds)
