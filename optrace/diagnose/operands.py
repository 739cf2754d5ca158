"""What went into a logged call and what came out, as flat tables.

An operand is one tensor, or one plain value such as a number or a string, among a call's arguments or results.
The tables name each operand by its path in them, such as `x`, `options.scale` or `result[0]`.

A `Case` is the file of one recorded call, and its `Record` is that file's content. The record has each argument and
result as a `JsonNode`, which is nested JSON. A `Tensor` there is only a description. A tensor's `role` is "out" if the
call only writes it, and "scratch" if its values mean nothing.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from optrace.model.elements import Array, apply_conj_and_neg_flags
from optrace.model.errors import CaseError
from optrace.model.fingerprints import ValueFingerprint
from optrace.model.nodes import format_node, leaf_nodes
from optrace.model.record import CallOutcome, JsonNode, Record, Tensor
from optrace.store.case import Case
from optrace.store.files import digest
from optrace.store.log.logged_call import read_logged_case


@dataclass(slots=True)
class Operand:
    """A tensor or a plain value of one case."""

    case: Case
    name: str  # a tensor's name in the case, or a plain value's path
    # The hash of a tensor's stored bytes, or the text of a plain value. It is None if the values were not kept.
    # A reshaped or transposed view has the same bytes as its base, and so the same id.
    stored_values_id: str | None
    tensor: Tensor | None = None  # None for a plain value
    number: complex | None = None  # the plain value, if that is a number
    # These two are set only for a call that `--stats` logged. A fingerprint is a few numbers in place of the values.
    fingerprint: ValueFingerprint | None = None
    address: int = 0  # of a tensor's first element; 0 if it is not known

    @property
    def equality_key(self) -> Hashable:
        """A key that two operands share only if their values are equal. It is known without reading the values."""
        tensor = self.tensor
        if tensor is None:
            return self.stored_values_id
        # Flags such as conjugation (`traits`), and the order in which elements are stored, change what the bytes mean.
        layout = (tensor.shape, tensor.strides, tensor.stored_values.order, tensor.touched_rows)
        return self.stored_values_id, tensor.dtype, tensor.traits, layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape if self.tensor else ()

    @property
    def touched_rows(self) -> tuple[int, ...] | None:
        """The indices of the rows that `read` returns, or None if it returns all rows.

        Of a tensor such as a paged KV cache, a case stores only the rows that the call touches.
        """
        return self.tensor.touched_rows if self.tensor else None

    @property
    def has_values(self) -> bool:
        return self.stored_values_id is not None

    @property
    def is_numeric(self) -> bool:
        return self.tensor is not None or self.number is not None

    def read(self) -> Array:
        """Return the values of a numeric operand, as the program saw them."""
        if self.tensor is None:
            return np.asarray(self.number)
        if 0 in self.shape:
            return np.zeros(self.shape)
        # PyTorch may only flag a tensor as conjugated or negated. This applies those flags to the stored values.
        return apply_conj_and_neg_flags(self.case.read_tensor(self.name, self.tensor), self.tensor)

    def __str__(self) -> str:
        return str(self.tensor or self.stored_values_id)


class CallOperands(NamedTuple):
    """All the operands of one call, by their paths."""

    case: Case
    inputs: dict[str, Operand]  # without the buffers that the call only writes
    outputs: dict[str, Operand]  # the result, the inputs that the call changed, and tensors that it put in arguments

    @property
    def record(self) -> Record:
        """The content of the call's case file."""
        return self.case.record


@lru_cache(64)
def read_operands(case_path: str | None) -> CallOperands | None:
    """Return the operands of a logged call, or None if it has no case or if the case's file is gone."""
    case = read_logged_case(case_path)
    return None if case is None else operands_of_case(case)


def operands_of_case(case: Case) -> CallOperands:
    record = case.record
    # `params` are extra arguments, which are passed only to an implementation that names them.
    arguments = record.params | dict(record.named_arguments)
    read_tensors = {name: tensor for name, tensor in record.tensors.items() if tensor.role != "out"}
    inputs = _collect_operands(case, arguments, read_tensors)
    outputs = _collect_operands(case, _output_trees(record), record.tensors | record.outputs)
    return CallOperands(case, inputs, outputs)


def _output_trees(record: Record) -> dict[str, JsonNode]:
    """Return everything that the call produced, by name, as nested JSON.

    In that JSON, `{"tensor": "x"}` stands for the tensor named x.
    """
    outcome = record.outcome or CallOutcome()  # how the call ended
    # `uninitialised` says that the results mean nothing yet. That is so for an allocation such as `empty`, and for an
    # op such as an all-reduce, which returns before it has filled its buffers.
    if record.uninitialised:
        return {}
    trees = {}
    if outcome.result is not None:
        trees["result"] = outcome.result
    for name in outcome.changed:  # the inputs that the call wrote
        trees[name] = {"tensor": name}
    return trees | outcome.stored  # `stored` has the tensors that the call put into its arguments.


def _collect_operands(case: Case, trees: dict[str, JsonNode], tensors: dict[str, Tensor]) -> dict[str, Operand]:
    """Return an operand for each leaf of the trees, except for scratch buffers and tensors not in `tensors`."""
    operands = {}
    for name, tree in trees.items():
        if _is_dtype_or_device(tree):
            continue  # Two runs may differ in these on purpose, and their effect shows in the values.
        for path, leaf in leaf_nodes(tree, name):
            if isinstance(leaf, dict) and "tensor" in leaf:
                tensor = tensors.get(leaf["tensor"])
                if tensor is not None and tensor.role != "scratch":
                    operands[path] = Operand(case, leaf["tensor"], _stored_values_id(case, tensor), tensor)
            else:
                operands[path] = _plain_operand(case, path, leaf)
    return operands


def _is_dtype_or_device(node: JsonNode) -> bool:
    # The suffix ".class" marks a class that stands for a dtype, such as `numpy.float32`.
    return isinstance(node, dict) and str(node.get("type")).endswith((".dtype", ".device", ".class"))


def _stored_values_id(case: Case, tensor: Tensor) -> str | None:
    """Return a text that identifies the tensor's stored bytes, or None if its values were not kept."""
    if not tensor.has_values:
        is_empty = 0 in tensor.shape
        return "" if is_empty else None
    # The values are in a `file` whose hash is `xxh3`, in `hex` text, or in a list of `numbers`.
    stored = tensor.stored_values
    if stored.file is not None:
        return stored.xxh3 or str(case.path.parent / stored.file)
    text = repr(stored.numbers) if stored.hex is None else stored.hex
    return digest(text.encode())


def _plain_operand(case: Case, path: str, leaf: JsonNode) -> Operand:
    """Return the operand for a leaf that is not a tensor. The keys "omitted" and "unknown" mark a value not stored."""
    if isinstance(leaf, dict) and ("omitted" in leaf or "unknown" in leaf):
        return Operand(case, path, stored_values_id=None)
    try:
        return Operand(case, path, format_node(leaf), number=_as_number(leaf))
    except (TypeError, ValueError) as error:
        raise CaseError(f"{case.path}: {path} is no number: {error}") from error


def _as_number(leaf: JsonNode) -> complex | None:
    """Return the number that a leaf stands for, or None if it is not a number that NumPy can represent."""
    match leaf:
        case float():
            return leaf
        case int() if abs(leaf) < 2**63:
            return leaf
        case {"float": _}:
            return _as_float(leaf)
        case {"complex": [real, imaginary]}:
            return complex(_as_float(real), _as_float(imaginary))
        case {"type": _, "value": [_, scalar]}:  # a framework's scalar: its dtype and its value
            return _as_number(scalar)
    return None


def _as_float(node: JsonNode) -> float:
    """Return the float that a node stands for. A NaN or an Inf is written as in `{"float": "nan"}`."""
    return float(node["float"] if isinstance(node, dict) else node)
