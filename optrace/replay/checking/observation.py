"""What came of a call, in one form, whether it has just run or was recorded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array, resolve_conj_neg
from optrace.model.errors import Unsupported
from optrace.model.nodes import format_node, leaves, tag_of
from optrace.model.record import Node, Outcome, Tensor
from optrace.runtime import adapters
from optrace.runtime.flatten import ArgumentWalk, to_node
from optrace.runtime.unflatten import ArgumentBuilder
from optrace.store.case import Case

_OTHER_INPUTS = "not all inputs were kept"
_NUMBERS = ("float", "int", "complex")


@dataclass(slots=True)
class Output:
    """One leaf of a result, or one input after the call."""

    tensor: Tensor | None = None
    array: Array | None = None
    plain: str | None = None  # for what is neither a tensor nor a number
    missing: str | None = None  # why there is nothing to compare
    is_python_number: bool = False
    is_argument: bool = False
    declared: Tensor | None = None  # what the case says of it, such as its criteria

    def __str__(self) -> str:
        return f"{self.tensor.dtype}{list(self.tensor.shape)}" if self.tensor else self.plain or "a value"


@dataclass(slots=True)
class Observed:
    result: dict[str, Output]  # by path
    changed: dict[str, Output] = field(default_factory=dict)  # by the input's name
    breach: str | None = None  # a write outside the tensors
    was_poisoned: bool = False
    stored: dict[str, Output] = field(default_factory=dict)  # tensors that the call put into its arguments, by path


def of_value(value: Any, arguments: Any = (), copy: bool = False) -> dict[str, Output]:
    """The leaves of a live result."""
    walk, outputs = ArgumentWalk(), list[Output]()
    (key,) = walk.keys((value,))
    for live in walk.tensors:
        outputs.append(of_tensor(live, copy))
        outputs[-1].is_argument = any(live is argument for argument in arguments)
    if len(outputs) == 1 and walk.tensors[0] is value:
        return {"result": outputs[0]}
    remaining = iter(outputs)
    return _of_node(to_node(key), lambda _: next(remaining))


def of_tensor(live: Any, copy: bool) -> Output:
    tensor = adapters.describe(live)
    try:
        if tensor.unsupported:
            raise Unsupported(f"it is {tensor.unsupported}")
        array = resolve_conj_neg(adapters.load(tensor.framework).read(live), tensor)
    except Unsupported as reason:
        return Output(tensor, missing=str(reason))
    return Output(tensor, array.copy("K") if copy else array)


def of_recording(case: Case, with_values: bool) -> Observed:
    outcome = case.record.outcome or Outcome()
    after = case.record.tensors | case.record.outputs

    def output(name: str) -> Output:
        tensor = after[name]
        if with_values and 0 in tensor.shape:
            return Output(tensor, np.empty(tensor.shape, numpy_dtype(tensor.dtype)))
        if with_values and outcome.ignored:
            return Output(tensor, missing=outcome.ignored)
        if with_values and tensor.has_values:
            return Output(tensor, resolve_conj_neg(case.read_tensor(name, tensor), tensor))
        return Output(tensor, missing=tensor.encoded.omitted or _OTHER_INPUTS)

    with case.errors_as_unreadable():
        result = _of_node(outcome.result, output)
        stored = {path: _of_leaf(node, output) for path, node in outcome.stored.items()}
    for leaf in () if with_values else result.values():
        leaf.missing = leaf.missing or (None if leaf.plain == "None" else _OTHER_INPUTS)
    return Observed(result, {name: output(name) for name in outcome.changed}, stored=stored)


def _of_node(node: Node, of_name: Callable[[str], Output]) -> dict[str, Output]:
    return {} if node is None else {path: _of_leaf(leaf, of_name) for path, leaf in leaves(node, "result")}


def _of_leaf(leaf: Node, of_name: Callable[[str], Output]) -> Output:
    tag = tag_of(leaf)
    if tag == "tensor":
        return of_name(leaf[tag])
    if tag == "unknown":
        return Output(missing=f"a {leaf[tag]} cannot be compared")
    if tag == "omitted" or (tag == "type" and "omitted" in str(leaf["value"])):
        return Output(missing="its value was not kept")
    if isinstance(leaf, int | float) or tag in (*_NUMBERS, "type"):
        array = np.asarray(ArgumentBuilder({})(leaf))
        if array.dtype.name in DTYPES:
            return Output(Tensor(array.dtype.name), array, is_python_number=tag != "type")
    return Output(plain=format_node(leaf))
