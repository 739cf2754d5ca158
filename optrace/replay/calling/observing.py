"""Turning live values, and the outcome that a case has recorded, into outputs that can be judged.

A *live* value is a real Python object. A *node* is a value as the case file has it, in JSON, and its *tag* tells its
kind, as in `{"tensor": "x"}`. The *leaves* of a result are the values in it that are not containers, and each has a
path such as `result[0]`.
An `ObservedValue` is one value that a call gave, with its description (`tensor`) and its values (`array`). An
`ObservedCall` holds all the outputs of one call. If a call touches only some rows of a tensor, its *named* rows, then
the description has the full shape, and the values are just those rows.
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

    `find_rows` takes the result's live tensors by path, and returns the named rows of those that have any.
    """
    if find_rows is None and _is_known_tensor_class(type(result)):  # This is the usual case, and it needs no tree.
        return {"result": _observe_result_tensor(result, arguments, copy, None)}
    # This collects the result's tensors in order. `keys` gives a hashable description of the structure around them.
    flattener = ArgumentScanner()
    (structure,) = flattener.scan((result,))
    rows: list[Rows | None] = [None] * len(flattener.tensors)
    if find_rows is not None:
        paths: list[str] = []
        to_node(structure, "result", name_tensor=paths.append)  # This reports the path of each tensor, in order.
        rows = list(map(find_rows(dict(zip(paths, flattener.tensors, strict=True))).get, paths))
    outputs = iter(
        [_observe_result_tensor(live, arguments, copy, rows[index]) for index, live in enumerate(flattener.tensors)]
    )
    return _observe_tree(to_node(structure), lambda _name: next(outputs))


def _is_known_tensor_class(cls: type) -> bool:
    """Return whether an instance of this class has been met before, and was a tensor."""
    known = type_cache.get(cls)
    return known is not None and known.key_and_address_of is not None


def _observe_result_tensor(live: Any, arguments: Iterable[Any], copy: bool, rows: Rows | None) -> ObservedValue:
    output = observe_tensor(live, copy, rows)
    output.is_returned_argument = id(live) in map(id, arguments)
    return output


def observe_tensor(live: Any, copy: bool = False, rows: Rows | None = None) -> ObservedValue:
    """Return a live tensor as an output. Unless `copy` is set, the output may share the tensor's memory.

    With `rows`, only those rows are read.
    """
    tensor = adapters.describe(live)
    if tensor.unsupported:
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
    recorded_tensor = partial(_observe_recorded_tensor, case, record.tensors | record.outputs, with_values)
    with case.errors_as_unreadable():
        result = _observe_tree(outcome.result, recorded_tensor)
        stored = {path: _observe_leaf(node, recorded_tensor) for path, node in outcome.stored.items()}
    if not with_values:
        for output in result.values():
            if not output.why_no_values and not output.is_none:
                output.why_no_values = _INPUTS_NOT_KEPT
    changed = {name: recorded_tensor(name) for name in outcome.changed}
    return ObservedCall(result, changed, stored, lists_all_changes=with_values)


def _observe_recorded_tensor(case: Case, tensors: dict[str, Tensor], with_values: bool, name: str) -> ObservedValue:
    tensor, outcome = tensors[name], case.record.outcome
    if with_values:
        if 0 in tensor.shape:
            return ObservedValue(tensor, np.empty(tensor.cut_to_touched_rows.shape, numpy_dtype(tensor.dtype)))
        # `ignored` says why the recorded values are not the expected ones.
        if outcome and outcome.ignored:
            return ObservedValue(tensor, why_no_values=outcome.ignored)
        if tensor.has_values:
            return ObservedValue(tensor, apply_conj_and_neg_flags(case.read_tensor(name, tensor), tensor))
    # `omitted` says why capture did not keep the values.
    return ObservedValue(tensor, why_no_values=tensor.stored_values.omitted or _INPUTS_NOT_KEPT)


def _observe_tree(node: JsonNode, tensor_named: Callable[[str], ObservedValue]) -> dict[str, ObservedValue]:
    if node is None:
        return {}
    if tag_of(node) == "tensor":  # This is the usual case, and it needs no search for leaves.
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
