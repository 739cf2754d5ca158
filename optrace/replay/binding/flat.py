"""Calling a function on a flat case.

A *flat* case, such as one from a prototxt file, only lists inputs, outputs and params. It was not recorded from a call
of a Python function. So it does not say where the params go, or whether an output is returned, written to a buffer or
left in an input. That is inferred from the function's parameters, and from what the function does.

A `Record` is the content of a case. Its `args` are the inputs, its `params` are named settings such as `axis`, and its
`outcome` has the expected result. A *node* is a value as the case file has it, in JSON, such as `{"tensor": "x"}`.
`build` makes the real value from a node.
"""

from collections.abc import Iterable, Mapping
from inspect import Parameter
from typing import Any, TypeAlias

from optrace.formats.spelling import intended_name
from optrace.model.nodes import find_tagged
from optrace.model.record import JsonNode, Record
from optrace.replay.binding.implementation import MistypedName
from optrace.runtime import adapters
from optrace.runtime.memory import key_and_unique_address
from optrace.runtime.unflatten import ArgumentBuilder

Parameters: TypeAlias = Mapping[str, Parameter]


def outputs_taken_as_buffers(record: Record, parameters: Parameters) -> list[str]:
    """Return the outputs for which the function has a required parameter of the same name.

    Return an empty list if the other parameters are too few to take the inputs.
    """
    if not record.flat:
        return []
    outputs = [name for name in _output_names(record) if name in parameters and _is_required(parameters[name])]
    left_for_inputs = _positional_parameters(parameters, excluding=[*record.params, *outputs])
    return outputs if len(left_for_inputs) >= len(record.args) else []


def bind_flat_case(
    record: Record, parameters: Parameters, build: ArgumentBuilder
) -> tuple[list[Any], dict[str, Any]] | None:
    """Return the `args` and `kwargs` for the call, or None if the inputs do not fit the parameters.

    Params and output buffers go to the parameters of their names. The inputs fill the other parameters in order.
    """
    if record.kwargs or any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in parameters.values()):
        return None
    nodes: dict[str, JsonNode] = {name: {"tensor": name} for name in outputs_taken_as_buffers(record, parameters)}
    nodes |= {name: node for name, node in record.params.items() if name in parameters}
    free_parameters = _positional_parameters(parameters, excluding=nodes)
    inputs = _without_surplus_absent_inputs(record.args, len(free_parameters))
    if len(inputs) > len(free_parameters):
        return None
    for name, node in zip(free_parameters, inputs, strict=False):
        # An input that is None is absent, so its parameter keeps its default if it has one.
        if node is not None or _is_required(parameters[name]):
            nodes[name] = node
    _check_for_misspelt_params(record, parameters, unfilled=parameters.keys() - nodes.keys())

    kwargs = {name: build(node) for name, node in nodes.items()}
    args = []
    for name in _positional_parameters(parameters):
        if name not in kwargs:
            break
        args.append(kwargs.pop(name))
    return args, kwargs


def _check_for_misspelt_params(record: Record, parameters: Parameters, unfilled: set[str]) -> None:
    """Raise `MistypedName` if a param looks like a misspelling of a parameter that got no value.

    A param that the function does not name is dropped, so the function would silently use its default value.
    """
    for name in record.params:
        if name not in parameters and (intended := intended_name(name, sorted(unfilled))):
            raise MistypedName(f"the case has the param {name!r}, and the function takes {intended!r}")


def _without_surplus_absent_inputs(inputs: list[JsonNode], parameter_count: int) -> list[JsonNode]:
    """Drop inputs that are None, starting from the last, until there are no more inputs than parameters."""
    remaining = list(inputs)
    for position in reversed(range(len(inputs))):
        if len(remaining) > parameter_count and inputs[position] is None:
            del remaining[position]
    return remaining


def collect_outputs(record: Record, returned: Any, buffers: Mapping[str, Any], changed_inputs: Iterable[Any]) -> Any:
    """Return the call's outputs, in the order in which the case lists them.

    They are what the function returned. If it returned too few, the output buffers and the inputs that it changed
    make up the rest.
    """
    names = _output_names(record)
    returned_items = [item for item in _as_list(returned) if item is not None]
    if len(returned_items) >= len(names):
        return returned_items if names and isinstance(returned, list | tuple) else returned

    buffer_ids = {id(buffer) for buffer in buffers.values()}
    candidates = {id(item): item for item in (*returned_items, *changed_inputs) if id(item) not in buffer_ids}
    unassigned = list(candidates.values())
    outputs = []
    for name in names:
        if name in buffers:
            outputs.append(buffers[name])
        elif unassigned:
            outputs.append(unassigned.pop(0))
    return outputs or None


def contains_an_output(tensor: Any, outputs: Any) -> bool:
    """Return whether one of the outputs lies in this input's memory, so that the input was meant to change."""
    low, high = adapters.describe(tensor).relative_byte_range  # the range of its bytes, counted from its first element
    start = _address_of(tensor)

    def lies_in_tensor(output: Any) -> bool:
        return output is tensor or (start != 0 and low <= _address_of(output) - start < high)

    return any(map(lies_in_tensor, _as_list(outputs)))


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _address_of(value: Any) -> int:
    """Return the address of a tensor's first element, or 0 if the value has none."""
    adapter = adapters.adapter_of(type(value))
    if adapter is None:
        return 0
    _, address = key_and_unique_address(adapter, value, adapters.describe(value).device)
    return address


def _output_names(record: Record) -> list[str]:
    """Return the names of the tensors in the case's result."""
    return find_tagged(record.outcome.result, "tensor") if record.outcome else []


def _positional_parameters(parameters: Parameters, excluding: Iterable[str] = ()) -> list[str]:
    """Return the names of the positional parameters, without `outputs`, which is reserved for a list of buffers."""
    excluded = {"outputs", *excluding}
    positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    return [name for name, parameter in parameters.items() if parameter.kind in positional and name not in excluded]


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is parameter.empty
