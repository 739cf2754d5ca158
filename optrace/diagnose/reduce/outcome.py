"""Making the outcome of a resized case from a run of its reference, since the recorded outcome has the old shapes.

An *outcome* is the part of a case that says what the call returned and which inputs it changed. The *reference* is the
op's trusted implementation. An `ObservedCall` holds all the outputs of one run of it. An `ObservedValue` is one of
those outputs, with its `description` and its values (`array`).

A *leaf* is one tensor or other value in a nested result. A `JsonNode` is a leaf, or a whole result, as JSON.
"""

from collections.abc import Container
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from optrace.model.dtypes import numpy_dtype
from optrace.model.inline import with_inline_values
from optrace.model.record import CallOutcome, JsonNode, Tensor
from optrace.replay.calling.observing import observe_recording
from optrace.replay.checking.matching import FormMismatch, pair_results
from optrace.replay.checking.observation import ObservedCall, ObservedValue
from optrace.replay.checking.overwrites import optionally_changed_inputs
from optrace.runtime.flatten import ArgumentScanner
from optrace.runtime.key_to_json import to_node
from optrace.store.case import Case, map_tensors

# The name and the description that a case gives to each of the reference's outputs, by the `id` of that output.
_Declarations: TypeAlias = dict[int, tuple[str, Tensor]]


def without_result_values(case: Case) -> Case:
    """Return the case without the values of its outputs. For a framework's own op, that op is then the reference."""
    without_any_values = map_tensors(case.record, lambda _, tensor: replace(tensor, values=None))
    return Case(replace(case.record, outcome=without_any_values.outcome), case.path, case.id, source=case.source)


def expected_outcome(case: Case, expected: ObservedCall, is_builtin: bool, with_values: bool) -> CallOutcome:
    """Return an outcome with the reference's shapes and the case's dtypes, since a reference may return wider dtypes.

    `is_builtin` says that the reference is a framework's own op. With `with_values`, the outcome has its values too.

    If the case declares no dtypes, the outcome is marked as unfinished, and the kernel is not judged by it. It then
    only tells replay the sizes of the results. Replay fills new memory of those sizes with NaN, to show elements that
    the kernel does not write.
    """
    declarations = _find_declarations(case, expected)
    # The leaves are by their path in the result, such as `result[0]`.
    leaves: dict[str, JsonNode] = {}
    tensors: dict[str, Tensor] = {}
    for path, output in expected.returned_values.items():
        if output.description is None or output.is_python_number:
            leaves[path] = _plain_node(output)
            continue
        name, declared = (declarations or {}).get(id(output), (path, output.description))
        name = _unused_name(name, case.record.tensors | tensors)
        leaves[path] = {"tensor": name}
        tensors[name] = _describe_output(output, declared, with_values)
    inputs = case.record.tensors
    # The reference may have used an input as working memory. The kernel need not change that input too.
    workspaces = [] if is_builtin else optionally_changed_inputs(case.record, expected)
    changed = {
        name: _describe_output(output, inputs[name], with_values)
        for name, output in expected.changed_inputs.items()
        if name not in workspaces
    }
    return CallOutcome(_result_tree(leaves), tensors, changed, unfinished=declarations is None)


def _find_declarations(case: Case, expected: ObservedCall) -> _Declarations | None:
    """Return the case's name and description for each of the reference's outputs.

    Return None if the case describes no outputs, or if they do not pair up with the reference's.
    """
    if case.record.outcome is None or case.status != "ok":
        return None
    try:
        # Each match pairs an output of the reference (`actual`) with the one that the case recorded (`expected`).
        matches = pair_results(expected, observe_recording(case, with_values=False))
    except FormMismatch:
        return None
    declarations = {}
    for match in matches:
        for name, tensor in case.record.all_tensors:
            if tensor is match.expected.description:
                declarations[id(match.actual)] = (name, tensor)
    return declarations


def _describe_output(output: ObservedValue, declared: Tensor, with_values: bool) -> Tensor:
    """Return a description with the shape of the reference's output, and with the rest as the case declares it."""
    assert output.description
    tensor = Tensor(declared.dtype, output.description.shape, device=declared.device, framework=declared.framework)
    # Traits are a framework's flags on a tensor. This one is kept, since replay starts the backward pass only from the
    # results that have it.
    traits = tuple(trait for trait in declared.traits if trait == "requires_grad")
    tensor = replace(
        tensor, criteria=declared.criteria, role=declared.role, traits=traits, rows=output.description.rows
    )
    if not with_values or output.array is None:
        return tensor
    with np.errstate(all="ignore"):
        return with_inline_values(tensor, output.array.astype(numpy_dtype(tensor.dtype)))


def _unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _plain_node(output: ObservedValue) -> JsonNode:
    """Return the JSON for a leaf that is no tensor. Any value but a number or None is marked as omitted."""
    if output.array is not None:
        # The number is encoded as a recorded argument is: first as a hashable key, and then as JSON.
        (key,) = ArgumentScanner().scan([output.array.item()])
        return to_node(key)
    return None if output.is_none else {"omitted": "value"}


def _result_tree(leaves: dict[str, JsonNode]) -> JsonNode:
    """Return a result that has these leaves, which are given by their paths.

    It is a dict if the leaves have names, since replay compares those by name. Otherwise replay compares them by
    position, so a flat tuple will do.
    """
    if leaves.keys() <= {"result"}:
        return leaves.get("result")
    if all(path.startswith("result.") for path in leaves):
        return {"dict": {path.removeprefix("result."): leaf for path, leaf in leaves.items()}}
    return {"tuple": list(leaves.values())}
