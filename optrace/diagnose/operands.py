"""What went into a logged call and what came out, as flat tables of tensors and plain values."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from optrace.model.elements import Array, resolve_conj_neg
from optrace.model.errors import CaseError
from optrace.model.nodes import format_node, leaves
from optrace.model.record import Node, Outcome, Record, Tensor
from optrace.store.case import Case
from optrace.store.files import digest
from optrace.store.log.calls import case_at


@dataclass(slots=True)
class Operand:
    """A tensor or a plain value. Its content is None if it was not kept."""

    case: Case
    name: str
    content: str | None  # equal for equal bytes, so a reshaped or transposed view has that of its base
    tensor: Tensor | None = None
    number: complex | None = None

    @property
    def key(self) -> Hashable:
        """Equal only for equal values. Known without reading them."""
        t = self.tensor
        return (self.content, t.dtype, t.shape, t.strides, t.traits, t.encoded.order) if t else self.content

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape if self.tensor else ()

    @property
    def is_numeric(self) -> bool:
        return self.tensor is not None or self.number is not None

    def read(self) -> Array:
        if self.tensor is None:
            return np.asarray(self.number)
        if 0 in self.shape:
            return np.zeros(self.shape)
        return resolve_conj_neg(self.case.read_tensor(self.name, self.tensor), self.tensor)

    def __str__(self) -> str:
        return str(self.tensor or self.content)


class Operands(NamedTuple):
    record: Record
    inputs: dict[str, Operand]
    outputs: dict[str, Operand]  # the result, the inputs that the call changed, and what it stored in them


@lru_cache(64)
def operands_at(path: str | None) -> Operands | None:
    """None if the call has no case, or no longer."""
    case = case_at(path) if path else None
    if case is None:
        return None
    record, outcome = case.record, case.record.outcome or Outcome()
    arguments = record.params | dict(record.named_arguments)
    read = {name: tensor for name, tensor in record.tensors.items() if tensor.role != "out"}
    results = {"result": outcome.result} if outcome.result is not None and not record.uninitialised else {}
    results |= {name: {"tensor": name} for name in outcome.changed} | outcome.stored
    return Operands(
        record, dict(_flat(case, arguments, read)), dict(_flat(case, results, record.tensors | record.outputs))
    )


def _flat(case: Case, trees: dict[str, Node], tensors: dict[str, Tensor]) -> Iterator[tuple[str, Operand]]:
    for name, tree in trees.items():
        for path, leaf in () if _is_setting(tree) else leaves(tree, name):
            if not (isinstance(leaf, dict) and "tensor" in leaf):
                yield path, _plain(case, path, leaf)
            elif (tensor := tensors.get(leaf["tensor"])) and tensor.role != "scratch":
                yield path, Operand(case, leaf["tensor"], _content(case, tensor), tensor)


def _is_setting(node: Node) -> bool:
    """A dtype or a device, which a port changes on purpose. What it does to the values is seen in them."""
    return isinstance(node, dict) and str(node.get("type")).endswith((".dtype", ".device", ".class"))


def _content(case: Case, tensor: Tensor) -> str | None:
    stored = tensor.encoded
    if not tensor.has_values:
        return "" if 0 in tensor.shape else None
    if stored.file is not None:
        return stored.xxh3 or str(case.path.parent / stored.file)
    return digest((repr(stored.numbers) if stored.hex is None else stored.hex).encode())


def _plain(case: Case, path: str, leaf: Node) -> Operand:
    if isinstance(leaf, dict) and ("omitted" in leaf or "unknown" in leaf):
        return Operand(case, path, None)
    try:
        return Operand(case, path, format_node(leaf), number=_number(leaf))
    except (TypeError, ValueError) as error:
        raise CaseError(f"{case.path}: {path} is no number: {error}") from error


def _number(leaf: Node) -> complex | None:
    match leaf:
        case int() | float() if abs(leaf) < 2**63 or isinstance(leaf, float):
            return leaf
        case {"float": text}:
            return float(text)
        case {"complex": [real, imaginary]}:
            return complex(*(float(part["float"] if isinstance(part, dict) else part) for part in (real, imaginary)))
        case {"type": _, "value": [_, scalar]}:
            return _number(scalar)
    return None
