"""Fitting a case's arguments to the parameters of an implementation.

A `Record` is the content of a case. Besides the arguments that the call passed, it has *params*: named values, such as
the recorded function's defaults, that are passed only to a function that names them. It may also have *contexts*:
arguments, such as a stream, that were not recorded because each implementation supplies its own.

A *node* is a value as the case file has it, in JSON, such as `{"tensor": "x"}`. `build` makes the real value from a
node. An `Implementation` wraps the kernel or the reference that is to be called.

An implementation's `parameters` are those of its Python signature.
"""

import math
from inspect import Parameter
from typing import Any

from optrace.model.record import JsonNode, Record
from optrace.replay.binding import flat
from optrace.replay.binding.implementation import Implementation
from optrace.runtime.flatten import ArgumentScanner
from optrace.runtime.key_to_json import to_node
from optrace.runtime.unflatten import ArgumentBuilder

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def bind_arguments(
    implementation: Implementation, record: Record, arguments: list[Any], build: ArgumentBuilder
) -> tuple[list[Any], dict[str, Any]]:
    """Return the `args` and `kwargs` for the call.

    `arguments` has the record's positional arguments and then its keyword arguments, already built.
    """
    if record.flat:  # The case only lists inputs, outputs and params, as a prototxt does. It was never a Python call.
        if implementation.is_builtin:  # A framework's own op has no Python signature, so it gets all the params.
            return arguments, {name: build(node) for name, node in record.params.items()}
        if call := flat.bind_flat_case(record, implementation.parameters, build):
            return call
    args = arguments[: len(record.args)]
    kwargs = dict(zip(record.kwargs, arguments[len(record.args) :], strict=True))
    _supply_positional_contexts(implementation, record, args)
    _supply_keyword_contexts(implementation, record, kwargs)
    for name in _wanted_params(implementation, record, len(args)):
        kwargs.setdefault(name, build(record.params[name]))
    return args, kwargs


def _wanted_params(implementation: Implementation, record: Record, positional_count: int) -> list[str]:
    """Return the names of the params that the function takes by keyword, and that no positional argument fills."""
    # A kernel that is launched, such as Triton's, takes all params, because no signature lists its options.
    if not record.params or implementation.takes_all_params:
        return list(record.params)
    parameters = implementation.parameters
    positional = [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
    by_keyword = {name for name, parameter in parameters.items() if parameter.kind in _BY_KEYWORD}
    free = by_keyword.difference(positional[:positional_count])
    # A function is not passed its own default, because some NumPy functions refuse two of their defaults together.
    return [name for name, node in record.params.items() if name in free and not _is_default(parameters[name], node)]


def _is_default(parameter: Parameter, node: JsonNode) -> bool:
    """Return whether the parameter's default, written as a node, is the same as this node."""
    # The default is encoded as recording would do it: first as a hashable summary, and from that as a node.
    (summary,) = ArgumentScanner().scan([parameter.default])
    return repr(to_node(summary)) == repr(node)  # `==` would take 1, 1.0 and True for the same value.


def _supply_positional_contexts(implementation: Implementation, record: Record, args: list[Any]) -> None:
    """Give each context the function's default for it. Drop one if the function cannot take so many arguments."""
    for position in reversed(range(len(record.args))):
        context = _context_name(record.args[position])
        if context is None:
            continue
        if context in implementation.parameters:
            args[position] = _default_or_none(implementation.parameters[context])
        elif len(args) > _positional_capacity(implementation, record):
            del args[position]


def _supply_keyword_contexts(implementation: Implementation, record: Record, kwargs: dict[str, Any]) -> None:
    """Give each context the function's default for it. Drop one that the function would refuse."""
    for keyword, node in record.kwargs.items():
        context = _context_name(node)
        if context is None:
            continue
        parameters = implementation.parameters
        if context in parameters:
            kwargs[keyword] = _default_or_none(parameters[context])
        elif not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values()):
            del kwargs[keyword]


def _context_name(node: JsonNode) -> str | None:
    """Return the argument's name if the node stands for a context, and else None."""
    return node.get("context") if isinstance(node, dict) else None


def _default_or_none(parameter: Parameter) -> Any:
    return None if parameter.default is parameter.empty else parameter.default


def _positional_capacity(implementation: Implementation, record: Record) -> float:
    """Return how many positional arguments the function takes, besides those that it will get by name."""
    given_by_name = {*record.params, *record.kwargs}
    if implementation.wants_output_buffers(record):  # It wants buffers for its results, in a parameter of this name.
        given_by_name.add("outputs")
    kinds = [parameter.kind for name, parameter in implementation.parameters.items() if name not in given_by_name]
    if Parameter.VAR_POSITIONAL in kinds:
        return math.inf
    return sum(kind in _POSITIONAL for kind in kinds)
