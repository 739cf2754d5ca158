"""The places where a call says how large something is: the axes of its tensors, and its integer arguments."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from optrace.model.record import Node, Record, Tensor
from optrace.runtime.tensor_set import BUFFER_SUFFIX

LARGEST_SETTING = 4  # Up to this, an integer argument is more likely an axis, a stride or a padding than a size.
_ARGUMENT_FIELDS = ("args", "kwargs", "params")

_NodePath: TypeAlias = tuple[str | int, ...]


class TensorAxis(NamedTuple):
    tensor: str
    dim: int


class IntArgument(NamedTuple):
    """An integer among a call's plain arguments, known by the keys that lead to it, such as `("args", 2, 0)`."""

    path: _NodePath


Size: TypeAlias = TensorAxis | IntArgument


class DerivedInt(NamedTuple):
    """What an integer argument is a copy of: a tensor's stride along `dim`, or else its number of elements."""

    tensor: str
    dim: int | None = None

    def value_for(self, tensors: Mapping[str, Tensor]) -> int:
        tensor = tensors[self.tensor]
        return tensor.count if self.dim is None else tensor.element_strides[self.dim]


def int_arguments(record: Record) -> dict[IntArgument, int]:
    """Return the value of each integer among the record's arguments."""
    values: dict[IntArgument, int] = {}
    for field in _ARGUMENT_FIELDS:
        values.update(_ints_below(getattr(record, field), (field,)))
    return values


def _ints_below(node: Node, path: _NodePath) -> Iterator[tuple[IntArgument, int]]:
    if type(node) is int:
        yield IntArgument(path), node
    elif isinstance(node, list):
        for index, item in enumerate(node):
            yield from _ints_below(item, (*path, index))
    elif isinstance(node, dict) and not _has_fixed_ints(node):
        for key, item in node.items():
            yield from _ints_below(item, (*path, key))


def _has_fixed_ints(node: dict[str, Node]) -> bool:
    """Return whether this is an enum's member or a `TensorSet`, whose integers must not change."""
    return "enum" in node or BUFFER_SUFFIX.removeprefix(".") in node


def with_int_arguments(record: Record, values: Mapping[IntArgument, int]) -> Record:
    """Return the record with these values in place of its own."""

    def rebuild(node: Node, path: _NodePath) -> Node:
        if isinstance(node, list):
            return [rebuild(item, (*path, index)) for index, item in enumerate(node)]
        if isinstance(node, dict):
            return {key: rebuild(item, (*path, key)) for key, item in node.items()}
        return values.get(IntArgument(path), node)

    return replace(record, **{field: rebuild(getattr(record, field), (field,)) for field in _ARGUMENT_FIELDS})


def find_derived_ints(record: Record) -> dict[IntArgument, DerivedInt]:
    """Return the integer arguments that equal a tensor's number of elements, or one of its strides.

    Low-level kernels are passed such numbers. A reference ignores them, so it cannot tell when they are out of date.
    """
    meanings: dict[int, DerivedInt] = {}
    for name, tensor in record.tensors.items():
        for dim, stride in enumerate(tensor.element_strides):
            meanings[stride] = DerivedInt(name, dim)
    for name, tensor in reversed(record.tensors.items()):  # A count wins over a stride, and the first tensor's wins.
        meanings[tensor.count] = DerivedInt(name)

    values = int_arguments(record)
    axis_sizes = {size for tensor in record.tensors.values() for size in tensor.shape}
    derived = {
        argument: meanings[value]
        for argument, value in values.items()
        if value in meanings and value > LARGEST_SETTING and value not in axis_sizes
    }
    derived.update(_find_lists_of_strides(record, values))
    return derived


def _find_lists_of_strides(
    record: Record, values: Mapping[IntArgument, int]
) -> Iterator[tuple[IntArgument, DerivedInt]]:
    """Yield consecutive arguments that spell out a tensor's strides, as in `kernel(a, b, *a.stride(), *b.stride())`."""
    unclaimed = [argument for argument in values if len(argument.path) == 2]  # those that lie in no container
    for name, tensor in record.tensors.items():
        strides = list(tensor.element_strides)
        if len(strides) < 2 or max(strides) <= LARGEST_SETTING:
            continue
        start = _index_of_sublist(strides, [values[argument] for argument in unclaimed])
        if start is not None:
            for dim in range(len(strides)):
                yield unclaimed[start + dim], DerivedInt(name, dim)
            unclaimed = unclaimed[start + len(strides) :]


def _index_of_sublist(part: list[int], whole: list[int]) -> int | None:
    return next((start for start in range(len(whole)) if whole[start : start + len(part)] == part), None)
