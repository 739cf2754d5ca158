"""Calling a function with the arguments of the program's call, in which the tensors are replaced by copies.

A *signature* is one op with one set of shapes, dtypes and other arguments. Its `record` has each argument as a *node*:
a JSON value, in which a tensor is `{"tensor": name}`. The record's *params* are further named values, such as defaults,
that a function gets only if it has parameters with those names. A *context* is an argument, such as a stream or a
generator, that the record leaves out.
"""

from typing import Any, NamedTuple

from msgspec.structs import replace

from optrace.live.live_call import DescribedInputs, LiveCall
from optrace.model.nodes import find_tagged
from optrace.model.record import Record
from optrace.recording.signature.signatures import Signature
from optrace.replay.binding.arguments import bind_arguments
from optrace.replay.binding.implementation import Implementation
from optrace.runtime.stored_tensors import StoredTensors
from optrace.runtime.unflatten import ArgumentBuilder


class _TensorPlaces(NamedTuple):
    """Where a call's tensors go among its positional arguments. A tensor's index counts the call's distinct tensors."""

    arguments: list[tuple[int, int]]  # the position of each argument that is a tensor, with the tensor's index
    lists: list[tuple[int, list[tuple[int, int]]]]  # the position of each list, with such pairs for its items


class LiveCaller:
    """Calls one function on the running program's calls of one signature, as `optrace replay` would on test cases."""

    def __init__(self, implementation: Implementation, signature: Signature) -> None:
        self.implementation = implementation  # a kernel, a reference or the program's function, with facts about it
        self._record = signature.record
        # `op.framework` is set for a framework's built-in ops. They are called very often, so only their tensors are
        # replaced. For any other op, all the arguments are built again from the record.
        self._tensor_places = None if signature.op.framework is None else _find_tensor_places(signature)
        # These are the params that the function takes, or None until they are known.
        self._params: dict[str, Any] | None = None if signature.record.params else {}

    def call_on(self, call: LiveCall, inputs: DescribedInputs, tensors: list[Any]) -> tuple[Any, dict[str, Any] | None]:
        """Call the function with these tensors in place of the call's, and with new copies of any lists or objects.

        Return its result, and the tensors that it stored in its arguments, by paths such as "cache.keys[0]".
        """
        places = self._tensor_places
        if places is None:
            return self._call_on_rebuilt_arguments(inputs, tensors)
        args = list(call.args)
        for position, index in places.arguments:
            args[position] = tensors[index]
        for position, item_places in places.lists:
            items = args[position] = list(args[position])
            for item_position, index in item_places:
                items[item_position] = tensors[index]
        params = self._find_params(call) if self._params is None else self._params
        return self.implementation.function(*args, **call.kwargs, **params), None

    def _find_params(self, call: LiveCall) -> dict[str, Any]:
        """Return the record's params that the function takes, as keyword arguments."""
        if self._params is None:
            _, kwargs = self._bind(self._record, [*call.args, *call.kwargs.values()], {})
            self._params = {name: value for name, value in kwargs.items() if name not in call.kwargs}
        return self._params

    def _call_on_rebuilt_arguments(
        self, inputs: DescribedInputs, tensors: list[Any]
    ) -> tuple[Any, dict[str, Any] | None]:
        """Do what `call_on` does, but build every argument from the record."""
        record = self._record
        containers = inputs.signature.container_positions  # of the arguments in which a tensor could be stored
        tensors_by_name = dict(zip(record.tensors, tensors, strict=True))
        build_value = ArgumentBuilder(tensors_by_name, self.implementation.modules_with_classes)
        arguments = [build_value(node) for _, node in record.named_arguments]
        args, kwargs = self._bind(record, arguments, tensors_by_name)
        stored_tensors = StoredTensors(containers, arguments) if containers else None
        result = self.implementation.function(*args, **kwargs)
        return result, stored_tensors.stored() if stored_tensors else None

    def bind_programs_arguments(self, call: LiveCall, arguments: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return `args` and `kwargs` for a kernel that runs in the op's place, on the program's own arguments.

        `arguments` has the call's positional arguments, and then its keyword arguments. The kernel gets the contexts
        too, if it accepts all the arguments.
        """
        if self._tensor_places is not None:
            return arguments[: len(call.args)], call.kwargs | self._find_params(call)
        record = self._record
        if _has_context(record) and self.implementation.accepts(list(call.args), call.kwargs):
            # With the nodes blanked, no argument is marked as a context, so none is left out.
            record = replace(record, args=[None] * len(record.args), kwargs=dict.fromkeys(record.kwargs))
        return self._bind(record, arguments, {})

    def _bind(self, record: Record, arguments: list[Any], tensors: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the `args` and `kwargs` that fit the function's parameters. `tensors` has the tensors by name."""
        return bind_arguments(
            self.implementation, record, arguments, ArgumentBuilder(tensors, self.implementation.modules_with_classes)
        )


def _has_context(record: Record) -> bool:
    return bool(find_tagged([*record.args, *record.kwargs.values()], "context"))


def _find_tensor_places(signature: Signature) -> _TensorPlaces | None:
    """Return where the tensors go among the positional arguments and the lists in those.

    Return None if a tensor lies anywhere else, or if the call has a context.
    """
    record = signature.record
    if not signature.op.has_plain_arguments and _has_context(record):
        return None
    index_by_name = {name: index for index, name in enumerate(record.tensors)}
    places = _TensorPlaces(_tensors_among(record.args, index_by_name), [])
    placed_count = len(places.arguments)
    for position, node in enumerate(record.args):
        if isinstance(node, list):
            item_places = _tensors_among(node, index_by_name)
            places.lists.append((position, item_places))
            placed_count += len(item_places)
    # `descriptions` has an item for each occurrence of a tensor in the arguments.
    return places if placed_count == len(signature.descriptions) else None


def _tensors_among(nodes: list[Any], index_by_name: dict[str, int]) -> list[tuple[int, int]]:
    """Return the position of each node that names a tensor, with that tensor's index among the inputs."""
    return [
        (position, index_by_name[node["tensor"]])
        for position, node in enumerate(nodes)
        if isinstance(node, dict) and "tensor" in node
    ]
