"""The places where a call says how large something is: the axes of its tensors, and its integer arguments.

A `Record` is the content of a case file, which describes one call. A `JsonNode` is one of the call's arguments, or a
part of one, as JSON.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from optrace.model.nodes import DICT_TAGS, SEQUENCE_TAGS
from optrace.model.record import JsonNode, Record, Tensor
from optrace.runtime.tensor_set import BUFFER_SUFFIX

# An integer argument up to this value is more likely a setting, such as an axis or a padding, than a size.
LARGEST_AXIS_OR_MODE = 4
# The fields of a record that hold arguments. `params` are optional values, which are passed only to a function that has
# a parameter of the same name.
_ARGUMENT_FIELDS = ("args", "kwargs", "params")
# These keys say what kind of container a node is. They are in the JSON, but not in the call.
_STRUCTURAL_KEYS = (*SEQUENCE_TAGS, *DICT_TAGS, "fields", "value")

NodePath: TypeAlias = tuple[str | int, ...]  # the keys that lead to a node, such as `("args", 2, 0)`


class TensorAxis(NamedTuple):
    """One axis of the tensor with this name."""

    tensor: str
    dim: int


class IntArgumentPath(NamedTuple):
    """An integer among a call's arguments, known by the keys that lead to it in the record, such as `("args", 2)`."""

    path: NodePath


SizeLocation: TypeAlias = TensorAxis | IntArgumentPath  # the place where a size stands, and not its value


class StrideOrCount(NamedTuple):
    """The source of an integer argument: a tensor's stride along `dim`, or its element count if `dim` is None."""

    tensor: str
    dim: int | None = None

    def value_for(self, tensors: Mapping[str, Tensor]) -> int:
        tensor = tensors[self.tensor]
        return tensor.count if self.dim is None else tensor.element_strides[self.dim]


def int_arguments(record: Record) -> dict[IntArgumentPath, int]:
    """Return the value of each integer among the record's arguments."""
    return {IntArgumentPath(path): value for path, value in number_arguments(record).items() if type(value) is int}


def number_arguments(record: Record) -> dict[NodePath, float]:
    """Return the value of each integer, finite float and boolean among the record's arguments."""
    values: dict[NodePath, float] = {}
    for field in _ARGUMENT_FIELDS:
        values.update(_numbers_in(getattr(record, field), (field,)))
    return values


def name_of_argument(record: Record, path: NodePath) -> str:
    """Return the name that messages give the argument at this path, such as `eps` or `stride[1]`."""
    field, key, *inner_keys = path
    name = record.named_arguments[key][0] if field == "args" and isinstance(key, int) else str(key)
    inner_keys = [key for key in inner_keys if key not in _STRUCTURAL_KEYS]
    return name + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in inner_keys)


def name_of_size(record: Record, size: SizeLocation) -> str:
    """Return the name that messages give a size, such as `x.shape[1]` or `n`."""
    if isinstance(size, TensorAxis):
        return f"{size.tensor}.shape[{size.dim}]"
    return name_of_argument(record, size.path)


def _numbers_in(node: JsonNode, path: NodePath) -> Iterator[tuple[NodePath, float]]:
    if isinstance(node, int | float):
        yield path, node
    elif isinstance(node, list):
        for index, item in enumerate(node):
            yield from _numbers_in(item, (*path, index))
    elif isinstance(node, dict) and not _has_fixed_ints(node):
        for key, item in node.items():
            yield from _numbers_in(item, (*path, key))


def _has_fixed_ints(node: dict[str, JsonNode]) -> bool:
    """Return whether the node's integers must not change.

    That is so for a member of an enum. It is also so for a `TensorSet`: an argument that packs several tensors into one
    buffer, and whose integers say where they lie. Its node has a key that is named after `BUFFER_SUFFIX`.
    """
    return "enum" in node or BUFFER_SUFFIX.removeprefix(".") in node


def with_arguments(record: Record, nodes: Mapping[NodePath, JsonNode]) -> Record:
    """Return the record with these nodes in place of its numbers at the same paths."""

    def rebuild(node: JsonNode, path: NodePath) -> JsonNode:
        if isinstance(node, list):
            return [rebuild(item, (*path, index)) for index, item in enumerate(node)]
        if isinstance(node, dict):
            return {key: rebuild(item, (*path, key)) for key, item in node.items()}
        return nodes.get(path, node)

    return replace(record, **{field: rebuild(getattr(record, field), (field,)) for field in _ARGUMENT_FIELDS})


def find_strides_and_counts(record: Record) -> dict[IntArgumentPath, StrideOrCount]:
    """Return the integer arguments that equal a tensor's number of elements, or one of its strides.

    Low-level kernels are passed such numbers, so they must be updated when the tensor changes. The trusted reference
    that a kernel is compared with usually ignores them, so it cannot show that they are out of date.
    """
    source_by_value: dict[int, StrideOrCount] = {}
    for name, tensor in record.tensors.items():
        for dim, stride in enumerate(tensor.element_strides):
            source_by_value[stride] = StrideOrCount(name, dim)
    # If numbers are equal, an element count is preferred to a stride, and an earlier tensor's count to a later one's.
    for name, tensor in reversed(record.tensors.items()):
        source_by_value[tensor.count] = StrideOrCount(name)

    values = int_arguments(record)
    axis_sizes = {size for tensor in record.tensors.values() for size in tensor.shape}
    derived = {
        argument: source_by_value[value]
        for argument, value in values.items()
        if value in source_by_value and value > LARGEST_AXIS_OR_MODE and value not in axis_sizes
    }
    derived.update(_find_lists_of_strides(record, values))
    return derived


def _find_lists_of_strides(
    record: Record, values: Mapping[IntArgumentPath, int]
) -> Iterator[tuple[IntArgumentPath, StrideOrCount]]:
    """Yield consecutive arguments that spell out a tensor's strides, as in `kernel(a, b, *a.stride(), *b.stride())`."""
    unmatched = [argument for argument in values if len(argument.path) == 2]  # those not inside a list or a dict
    for name, tensor in record.tensors.items():
        strides = list(tensor.element_strides)
        if len(strides) < 2 or max(strides) <= LARGEST_AXIS_OR_MODE:
            continue
        start = _index_of_sublist(strides, [values[argument] for argument in unmatched])
        if start is not None:
            for dim in range(len(strides)):
                yield unmatched[start + dim], StrideOrCount(name, dim)
            unmatched = unmatched[start + len(strides) :]


def _index_of_sublist(part: list[int], whole: list[int]) -> int | None:
    return next((start for start in range(len(whole)) if whole[start : start + len(part)] == part), None)
