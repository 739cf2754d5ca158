"""Calling a function with the arguments of a live call, in which the tensors are replaced by copies.

An `Implementation` wraps a kernel or a reference. A `Record` is the content of a case, and has each argument as a
*node* of JSON. Its *params* are named values, such as defaults, that a function gets only if it names them. A *context*
is an argument, such as a stream or a generator, that a case leaves out.

A `LiveCall` is a call that the running program is making. Its `DescribedInputs` are its distinct tensors and its
signature, whose `containers` say which arguments, such as lists, could be given new tensors. `StoredTensors` finds the
tensors that a function puts there. `tag_of` gives a node's kind, and `find_tagged` finds the nodes of one kind. An
implementation's `modules` are where the classes of arguments are looked up.
"""

from typing import Any

from msgspec.structs import replace

from optrace.live.live_call import DescribedInputs, LiveCall
from optrace.model.nodes import find_tagged, tag_of
from optrace.model.record import JsonNode, Record
from optrace.replay.binding.arguments import bind_arguments
from optrace.replay.binding.implementation import Implementation
from optrace.runtime.stored_tensors import StoredTensors
from optrace.runtime.unflatten import ArgumentBuilder


class LiveCaller:
    """Calls one function for the calls of one signature, as replay would call it on their cases."""

    def __init__(self, implementation: Implementation, record: Record, is_frameworks_op: bool) -> None:
        self.implementation = implementation
        self._record = record
        self._is_flat = is_frameworks_op and _has_flat_arguments(record)
        self._extra_kwargs: dict[str, Any] | None = None  # the params that the function takes, once they are known

    def call_on(self, call: LiveCall, inputs: DescribedInputs, tensors: list[Any]) -> tuple[Any, dict[str, Any] | None]:
        """Call the function with these tensors in place of the call's. Return its result, and any tensors it stored.

        The function gets none of the program's lists or objects, so it can change none.
        """
        if not self._is_flat:
            return self._call_on_rebuilt_arguments(inputs, tensors)
        # A framework's own ops are called so often that it pays not to build their plain arguments again.
        copy_of = dict(zip(map(id, inputs.tensors), tensors, strict=True)).get
        args = [
            [copy_of(id(item), item) for item in value] if type(value) is list else copy_of(id(value), value)
            for value in call.args
        ]
        return self.implementation.function(*args, **call.kwargs, **self._params(call)), None

    def _params(self, call: LiveCall) -> dict[str, Any]:
        if self._extra_kwargs is None:
            _, kwargs = self._bind(self._record, [*call.args, *call.kwargs.values()], {})
            self._extra_kwargs = {name: value for name, value in kwargs.items() if name not in call.kwargs}
        return self._extra_kwargs

    def _call_on_rebuilt_arguments(
        self, inputs: DescribedInputs, tensors: list[Any]
    ) -> tuple[Any, dict[str, Any] | None]:
        record, signature = self._record, inputs.signature
        tensors_by_name = dict(zip(record.tensors, tensors, strict=True))
        build = ArgumentBuilder(tensors_by_name, self.implementation.modules)  # turns a node into the real value
        arguments = [build(node) for _, node in record.named_arguments]
        args, kwargs = self._bind(record, arguments, tensors_by_name)
        stored = StoredTensors(signature.container_positions, arguments) if signature.container_positions else None
        result = self.implementation.function(*args, **kwargs)
        return result, stored.stored() if stored else None

    def bind_programs_arguments(self, call: LiveCall, arguments: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return `args` and `kwargs` for a kernel that runs in the op's place. It gets any contexts that it can take.

        `arguments` has the call's positional arguments, and then its keyword arguments.
        """
        if self._is_flat:
            return arguments[: len(call.args)], call.kwargs | self._params(call)
        record = self._record
        if find_tagged([*record.args, *record.kwargs.values()], "context") and self._takes(call):
            record = replace(record, args=[None] * len(record.args), kwargs=dict.fromkeys(record.kwargs))
        return self._bind(record, arguments, {})

    def _takes(self, call: LiveCall) -> bool:
        return self.implementation.accepts(list(call.args), call.kwargs)

    def _bind(self, record: Record, arguments: list[Any], tensors: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return bind_arguments(
            self.implementation, record, arguments, ArgumentBuilder(tensors, self.implementation.modules)
        )


def _has_flat_arguments(record: Record) -> bool:
    """Return whether the only tensors are positional arguments or items of lists there, and there is no context."""
    items = [item for node in record.args for item in (node if isinstance(node, list) else [node])]
    others: list[JsonNode] = [item for item in items if isinstance(item, dict | list) and tag_of(item) != "tensor"]
    others += record.kwargs.values()
    return not (others and (find_tagged(others, "tensor") or find_tagged(others, "context")))
