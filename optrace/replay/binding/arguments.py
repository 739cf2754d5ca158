"""Fitting a case's arguments to the parameters of an implementation, which is a kernel or a reference.

A `Record` is the content of a case. Besides the arguments that the call passed, it has `params`: named values, such as
the recorded function's defaults, that are passed only to a function that has a parameter of that name. It may also have
*contexts*: arguments, such as a stream, whose values were not recorded because each implementation supplies its own. An
implementation's `parameters` are those of its Python function.

A *node* is a value as the case file has it, in JSON, such as `{"tensor": "x"}`. `build` makes the real value from a
node.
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
    if record.flat:  # The case was not recorded from a Python call, and only lists inputs, outputs and params.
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
    # A kernel in a language such as Triton takes all params, because its Python signature does not list its options.
    if not record.params or implementation.takes_all_params:
        return list(record.params)
    parameters = implementation.parameters
    positional = [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
    by_keyword = {name for name, parameter in parameters.items() if parameter.kind in _BY_KEYWORD}
    unfilled = by_keyword.difference(positional[:positional_count])
    # A function is not passed its own default, because some NumPy functions refuse two of their defaults together.
    return [
        name for name, node in record.params.items() if name in unfilled and not _is_default(parameters[name], node)
    ]


def _is_default(parameter: Parameter, node: JsonNode) -> bool:
    """Return whether the parameter's default, written as a node, is the same as this node."""
    # A value becomes a node in two steps: it is first turned into a hashable summary, and the summary into a node.
    (summary,) = ArgumentScanner().scan([parameter.default])
    return repr(to_node(summary)) == repr(node)  # `==` would take 1, 1.0 and True for the same value.


def _supply_positional_contexts(implementation: Implementation, record: Record, args: list[Any]) -> None:
    """Set each positional context to the default of the function's parameter of that name.

    A context that the function does not name is dropped if the function cannot take so many arguments.
    """
    for position in reversed(range(len(record.args))):
        context = _context_name(record.args[position])
        if context is None:
            continue
        if context in implementation.parameters:
            args[position] = _default_or_none(implementation.parameters[context])
        elif len(args) > _positional_capacity(implementation, record):
            del args[position]


def _supply_keyword_contexts(implementation: Implementation, record: Record, kwargs: dict[str, Any]) -> None:
    """Set each keyword context to the default of the function's parameter of that name.

    A context that the function does not name is dropped, unless the function takes `**kwargs`.
    """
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
    if implementation.wants_output_buffers(record):  # The function takes buffers for its results as `outputs`.
        given_by_name.add("outputs")
    kinds = [parameter.kind for name, parameter in implementation.parameters.items() if name not in given_by_name]
    if Parameter.VAR_POSITIONAL in kinds:
        return math.inf
    return sum(kind in _POSITIONAL for kind in kinds)
