"""Turning live values, and the outcome that a case has recorded, into values that can be judged.

A *live* value is a real Python object. A *node* is a value as the case file has it, in JSON, and its *tag* tells its
kind, as in `{"tensor": "x"}`. The *leaves* of a result are the values in it that are not containers, and each has a
path such as `result[0]`.

An `ObservedValue` is one value that a call gave, with its `description` (a `Tensor`) and its values (`array`). An
`ObservedCall` holds all such values of one call. If a call touches only some `Rows` of a tensor, the description has
the full shape, and the array has just those rows.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import apply_conj_and_neg_flags
from optrace.model.errors import Unsupported
from optrace.model.nodes import find_tagged, format_node, leaf_nodes, tag_of
from optrace.model.record import CallOutcome, JsonNode, Rows, Tensor
from optrace.replay.checking.observation import ObservedCall, ObservedValue
from optrace.runtime import adapters
from optrace.runtime.flatten import ArgumentScanner
from optrace.runtime.key_to_json import to_node
from optrace.runtime.memory import key_and_unique_address
from optrace.runtime.rows.live import read_elements
from optrace.runtime.types import type_cache
from optrace.runtime.unflatten import ArgumentBuilder
from optrace.store.case import Case

_INPUTS_NOT_KEPT = "not all inputs were kept"
_NUMBER_TAGS = ("float", "int", "complex")
_SCALAR_TAG = "type"  # Among a result's leaves, this tag marks a framework's scalar, such as `np.float32(1)`.


def observe_result(
    result: Any,
    arguments: Iterable[Any] = (),
    copy: bool = False,
    find_rows: Callable[[dict[str, Any]], dict[str, Rows]] | None = None,
) -> dict[str, ObservedValue]:
    """Return the leaves of a live result, by path. `arguments` are the tensors that the call was given.

    `find_rows` takes the result's live tensors by path, and returns the touched rows of those that are not to be read
    whole. Unless `copy` is set, the values may share the tensors' memory.
    """
    if find_rows is None and _is_known_tensor_class(type(result)):  # The usual result is one tensor.
        return {"result": _observe_result_tensor(result, arguments, copy, None)}
    # The scanner collects the result's tensors in order, and `scan` returns a description of the structure around them.
    scanner = ArgumentScanner()
    (structure,) = scanner.scan((result,))
    rows: list[Rows | None] = [None] * len(scanner.tensors)
    if find_rows is not None:
        paths: list[str] = []
        to_node(structure, "result", name_tensor=paths.append)  # This appends the path of each tensor, in order.
        rows = list(map(find_rows(dict(zip(paths, scanner.tensors, strict=True))).get, paths))
    outputs = iter(
        [_observe_result_tensor(live, arguments, copy, rows[index]) for index, live in enumerate(scanner.tensors)]
    )
    return _observe_leaves(to_node(structure), lambda _name: next(outputs))


def _is_known_tensor_class(cls: type) -> bool:
    """Return whether an instance of this class has been met before, and was a tensor."""
    known = type_cache.get(cls)
    return known is not None and known.key_and_address_of is not None


def _observe_result_tensor(live: Any, arguments: Iterable[Any], copy: bool, rows: Rows | None) -> ObservedValue:
    output = observe_tensor(live, copy, rows)
    output.is_returned_argument = id(live) in map(id, arguments)
    return output


def observe_tensor(live: Any, copy: bool = False, rows: Rows | None = None) -> ObservedValue:
    """Return the description and the values of a live tensor. Unless `copy` is set, they may share its memory.

    With `rows`, only those rows are read.
    """
    tensor = adapters.describe(live)
    if tensor.unsupported:  # This names a kind of tensor that optrace cannot read, such as "sparse".
        return ObservedValue(tensor, why_no_values=f"it is {tensor.unsupported}")
    adapter = adapters.load(tensor.framework)
    if rows is not None:
        tensor = replace(tensor, rows=rows)
    try:
        array = apply_conj_and_neg_flags(adapter.read(live) if rows is None else read_elements(live, tensor), tensor)
    except Unsupported as reason:
        return ObservedValue(tensor, why_no_values=str(reason))
    _, address = key_and_unique_address(adapter, live, tensor.device)
    return ObservedValue(tensor, array.copy("K") if copy else array, address=address)


def observe_recording(case: Case, with_values: bool) -> ObservedCall:
    """Return what the recorded call did. Without `with_values`, that is only the structure, dtypes and shapes."""
    record = case.record
    outcome = record.outcome or CallOutcome()
    observe_recorded_tensor = partial(_observe_recorded_tensor, case, record.tensors | record.outputs, with_values)
    with case.errors_as_unreadable():
        result = _observe_leaves(outcome.result, observe_recorded_tensor)
        stored_in_arguments = {
            path: _observe_leaf(node, observe_recorded_tensor) for path, node in outcome.stored.items()
        }
    if not with_values:
        for output in result.values():
            if not output.why_no_values and not output.is_none:
                output.why_no_values = _INPUTS_NOT_KEPT
    changed = {name: observe_recorded_tensor(name) for name in outcome.changed}
    return ObservedCall(result, changed, stored_in_arguments, lists_all_changes=with_values)


def _observe_recorded_tensor(case: Case, tensors: dict[str, Tensor], with_values: bool, name: str) -> ObservedValue:
    tensor, outcome = tensors[name], case.record.outcome
    if with_values:
        if 0 in tensor.shape:
            return ObservedValue(tensor, np.empty(tensor.cut_to_touched_rows.shape, numpy_dtype(tensor.dtype)))
        # If `ignored` is set, it says why the recorded values must not be used as the expected ones.
        if outcome and outcome.ignored:
            return ObservedValue(tensor, why_no_values=outcome.ignored)
        if tensor.has_values:
            return ObservedValue(tensor, apply_conj_and_neg_flags(case.read_tensor(name, tensor), tensor))
    # `omitted` says why capture did not keep the values.
    return ObservedValue(tensor, why_no_values=tensor.stored_values.omitted or _INPUTS_NOT_KEPT)


def _observe_leaves(node: JsonNode, tensor_named: Callable[[str], ObservedValue]) -> dict[str, ObservedValue]:
    """Return the leaves of a result by path. `tensor_named` gives the value of the tensor that has a given name."""
    if node is None:
        return {}
    if tag_of(node) == "tensor":  # The usual result is one tensor, which needs no search for leaves.
        return {"result": tensor_named(node["tensor"])}
    return {path: _observe_leaf(leaf, tensor_named) for path, leaf in leaf_nodes(node, "result")}


def _observe_leaf(leaf: JsonNode, tensor_named: Callable[[str], ObservedValue]) -> ObservedValue:
    tag = tag_of(leaf)
    if tag == "tensor":
        return tensor_named(leaf[tag])
    if tag == "unknown":
        return ObservedValue(why_no_values=f"a {leaf[tag]} cannot be compared")
    if tag == "omitted" or (tag == _SCALAR_TAG and find_tagged(leaf["value"], "omitted")):
        return ObservedValue(why_no_values="its value was not kept")
    if isinstance(leaf, int | float) or tag in (*_NUMBER_TAGS, _SCALAR_TAG):
        array = np.asarray(ArgumentBuilder({})(leaf))
        if array.dtype.name in DTYPES:
            return ObservedValue(Tensor(array.dtype.name), array, is_python_number=tag != _SCALAR_TAG)
    return ObservedValue(printed_form=format_node(leaf))
