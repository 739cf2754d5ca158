"""Calling a function on a flat case: one that lists inputs, outputs and params, but was no call of that function.

Such a case does not say where the params go, or whether an output is returned, written to a buffer or left in an input.
"""

from collections.abc import Iterable, Mapping
from inspect import Parameter
from itertools import takewhile
from typing import Any

from optrace.model.nodes import find_tagged
from optrace.model.record import Record
from optrace.runtime import adapters
from optrace.runtime.unflatten import ArgumentBuilder

Parameters = Mapping[str, Parameter]


def named_outputs(record: Record, parameters: Parameters) -> list[str]:
    """The outputs that required parameters are named after, where no input needs those parameters."""
    required = [name for name in _declared(record) if name in parameters and _is_required(parameters[name])]
    return required if record.flat and len(_slots(parameters, [*record.params, *required])) >= len(record.args) else []


def bind(record: Record, parameters: Parameters, unflatten: ArgumentBuilder) -> tuple[list[Any], dict[str, Any]] | None:
    """Params and outputs go by name, and the inputs fill the other parameters in order. None if they do not fit."""
    named = {name: {"tensor": name} for name in named_outputs(record, parameters)}
    named |= {name: node for name, node in record.params.items() if name in parameters}
    inputs, slots = list(record.args), _slots(parameters, named)
    while len(inputs) > len(slots) and None in inputs:  # an absent tensor needs no parameter
        del inputs[~inputs[::-1].index(None)]
    if record.kwargs or len(inputs) > len(slots) or any(p.kind is p.VAR_POSITIONAL for p in parameters.values()):
        return None
    given = zip(slots, inputs, strict=False)
    named |= {name: node for name, node in given if node is not None or _is_required(parameters[name])}
    kwargs = {name: unflatten(node) for name, node in named.items()}
    return [kwargs.pop(name) for name in takewhile(named.__contains__, _slots(parameters, ()))], kwargs


def results(record: Record, returned: Any, buffers: Mapping[str, Any], changed: Iterable[Any]) -> Any:
    """What was returned. If that is too little, the buffers and then the inputs that changed make it up."""
    declared = _declared(record)
    items = [item for item in (returned if isinstance(returned, list | tuple) else [returned]) if item is not None]
    if len(items) >= len(declared):
        return items if declared and isinstance(returned, list | tuple) else returned
    others = {id(item): item for item in (*items, *changed) if not any(item is it for it in buffers.values())}
    remaining = iter(others.values())
    found = (buffers[name] if name in buffers else next(remaining, None) for name in declared)
    return [item for item in found if item is not None] or None


def holds(tensor: Any, result: Any) -> bool:
    """Whether an input is where one of the results lies, and so was meant to change."""
    (low, high), start = adapters.describe(tensor).extent, _address(tensor)
    items = result if isinstance(result, list | tuple) else [result]
    return any(item is tensor or (start and low <= _address(item) - start < high) for item in items)


def _address(value: Any) -> int:
    adapter = adapters.adapter_of(type(value))
    return adapter.locate(value)[1] if adapter else 0


def _declared(record: Record) -> list[str]:
    return find_tagged(record.outcome and record.outcome.result, "tensor")


def _slots(parameters: Parameters, taken: Iterable[str]) -> list[str]:
    """The parameters that an input can be passed to."""
    others = {"outputs", *taken}
    return [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD and name not in others]


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is parameter.empty
