"""Where a call says how large something is: the axes of its tensors, and integers among its plain arguments."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from optrace.model.record import Node, Record
from optrace.runtime.tensor_set import BUFFER_SUFFIX

LARGEST_SETTING = 4  # up to here an integer is more likely an axis, a stride or a padding than a size

_TREES = ("args", "kwargs", "params")


class Axis(NamedTuple):
    tensor: str
    dim: int


class Number(NamedTuple):
    path: tuple[Any, ...]  # of keys, from the record down


Size: TypeAlias = Axis | Number


class DerivedInt(NamedTuple):
    """What an integer repeats: the stride of one of a tensor's axes, or else its number of elements."""

    tensor: str
    dim: int | None = None


def numbers_of(record: Record) -> dict[Number, int]:
    return {number: value for tree in _TREES for number, value in _integers(getattr(record, tree), (tree,))}


def _integers(node: Node, path: tuple[Any, ...]) -> Iterator[tuple[Number, int]]:
    if type(node) is int:
        yield Number(path), node
    elif isinstance(node, list) or (isinstance(node, dict) and "enum" not in node and BUFFER_SUFFIX[1:] not in node):
        for key, item in enumerate(node) if isinstance(node, list) else node.items():
            yield from _integers(item, (*path, key))


def with_numbers(record: Record, numbers: Mapping[Number, int]) -> Record:
    def rebuilt(node: Node, path: tuple[Any, ...]) -> Node:
        if isinstance(node, list):
            return [rebuilt(item, (*path, i)) for i, item in enumerate(node)]
        if isinstance(node, dict):
            return {key: rebuilt(item, (*path, key)) for key, item in node.items()}
        return numbers.get(Number(path), node)

    return replace(record, **{tree: rebuilt(getattr(record, tree), (tree,)) for tree in _TREES})


def echoes_of(record: Record) -> dict[Number, DerivedInt]:
    """Low-level kernels are passed counts and strides. References ignore those, so would not miss them."""
    numbers, tensors = numbers_of(record), record.tensors
    facts = {t.count: DerivedInt(name) for name, t in reversed(tensors.items())}
    facts = {s: DerivedInt(name, dim) for name, t in tensors.items() for dim, s in enumerate(t.element_strides)} | facts
    sizes = {size for tensor in tensors.values() for size in tensor.shape}
    lone = {n: facts[v] for n, v in numbers.items() if v in facts and v > LARGEST_SETTING and v not in sizes}
    return lone | dict(_runs_of_strides(record, numbers))


def _runs_of_strides(record: Record, numbers: Mapping[Number, int]) -> Iterator[tuple[Number, DerivedInt]]:
    """As in `kernel(a, b, *a.stride(), *b.stride())`."""
    rest = [number for number in numbers if len(number.path) == 2]
    for name, tensor in record.tensors.items():
        strides, values = list(tensor.element_strides), [numbers[number] for number in rest]
        start = next((i for i in range(len(rest)) if values[i : i + len(strides)] == strides), None)
        if start is not None and max(strides, default=0) > LARGEST_SETTING and len(strides) > 1:
            yield from ((rest[start + dim], DerivedInt(name, dim)) for dim in range(len(strides)))
            rest = rest[start + len(strides) :]
