"""Pairing each output of a kernel with the output that it is to be compared with.

An `ObservedCall` holds all that one call returned, changed in its inputs or stored in its arguments. Each such value is
an `ObservedValue`, with its `description` and its values (`array`). The *leaves* of a result are the values in it that
are not containers, and each has a path such as `result[0]` or `result.loss`.

A tensor's role says how the op uses it: `in` is only read, `out` only written, `inout` both, and `scratch` is
workspace.
"""

from dataclasses import replace
from typing import NamedTuple

from optrace.model.record import Tensor
from optrace.replay.checking.observation import CallInputs, ObservedCall, ObservedValue, output_name_of_input
from optrace.replay.checking.verdict import FailCause, Verdict
from optrace.runtime.memory import HostBlock, storage_groups
from optrace.runtime.tensor_set import BUFFER_SUFFIX

_WRITTEN_ROLES = {"out", "inout"}
_OUTPUTS_SHOWN = 6


class FormMismatch(Exception):
    """A failure that is found before values are compared. It ends the judging with its verdict."""

    def __init__(self, cause: FailCause, reason: str) -> None:
        super().__init__(reason)
        self.verdict = Verdict("fail", reason, cause=cause)


class OutputPair(NamedTuple):
    """An output of the kernel, the expected output, and the name by which messages call them."""

    name: str
    actual: ObservedValue
    expected: ObservedValue


def pair_results(actual: ObservedCall, expected: ObservedCall) -> list[OutputPair]:
    """Pair the leaves of two results. Raises `FormMismatch` if the results have different structures.

    Leaves pair by their paths. Tuples, lists and named tuples count as alike, so their leaves also pair by position.
    """
    if actual.returned_values.keys() == expected.returned_values.keys():
        return [
            OutputPair(path, actual.returned_values[path], output) for path, output in expected.returned_values.items()
        ]
    if not expected.returned_values and all(output.is_returned_argument for output in actual.returned_values.values()):
        return []  # An in-place kernel may return its buffer where the expected result is None.
    both_have_names = _has_named_leaves(actual) and _has_named_leaves(expected)
    if len(actual.returned_values) == len(expected.returned_values) and not both_have_names:
        pairs = zip(expected.returned_values, actual.returned_values.values(), strict=True)
        return [OutputPair(path, output, expected.returned_values[path]) for path, output in pairs]
    raise FormMismatch("structure", f"returned {_describe_result(actual)}, expected {_describe_result(expected)}")


def _has_named_leaves(observation: ObservedCall) -> bool:
    return any("." in path for path in observation.returned_values)


def _describe_result(observation: ObservedCall) -> str:
    shown = [f"{path.removeprefix('result')} {output}".strip() for path, output in observation.returned_values.items()]
    if len(shown) > _OUTPUTS_SHOWN:
        shown[_OUTPUTS_SHOWN:] = ["..."]
    return ", ".join(shown) or "nothing"


def pair_changed_inputs(actual: ObservedCall, expected: ObservedCall, inputs: CallInputs) -> list[OutputPair]:
    """Pair the inputs that either call wrote to. Raises `FormMismatch` if the kernel wrote to a read-only one."""
    # A recording may have kept too little to tell which inputs changed.
    knows_expected_changes = expected.lists_all_changes
    output_pairs = []
    for name in actual.changed_inputs | expected.changed_inputs:
        role = inputs.tensors[name].role
        # These are all the inputs that share memory with this one, itself included.
        sharing_tensors = next(group for group in storage_groups(inputs.tensors) if name in group)
        overlaps_output = any(tensor.role in _WRITTEN_ROLES for tensor in sharing_tensors.values())
        actual_output = actual.changed_inputs.get(name) or _unchanged_input(name, inputs, would_change_be_seen=True)
        if name in expected.changed_inputs or role in _WRITTEN_ROLES or (knows_expected_changes and overlaps_output):
            expected_output = expected.changed_inputs.get(name) or _unchanged_input(
                name, inputs, would_change_be_seen=knows_expected_changes
            )
            if role not in _WRITTEN_ROLES:
                actual_output = _ignoring_overlap(name, actual_output, expected_output, sharing_tensors, {"scratch"})
            output_pairs.append(OutputPair(output_name_of_input(name), actual_output, expected_output))
        elif knows_expected_changes or role == "in":
            before = _unchanged_input(name, inputs, would_change_be_seen=True)
            after = _ignoring_overlap(name, actual_output, before, sharing_tensors, {"scratch", *_WRITTEN_ROLES})
            if after is actual_output or not _have_same_bits(after, before):
                raise FormMismatch("input changed", f"the input {name} changed, and should not have")
    return output_pairs


def _ignoring_overlap(
    name: str, actual: ObservedValue, expected: ObservedValue, sharing_tensors: dict[str, Tensor], roles: set[str]
) -> ObservedValue:
    """Return the input `actual` with the expected values wherever it shares memory with a tensor of these roles."""
    # A name that ends in `BUFFER_SUFFIX` is a buffer into which several tensors are packed. It has the role "scratch"
    # only so that those tensors are compared in its place.
    others = [
        other for other, tensor in sharing_tensors.items() if tensor.role in roles and not other.endswith(BUFFER_SUFFIX)
    ]
    if not others or actual.array is None or expected.array is None or actual.array.shape != expected.array.shape:
        return actual
    # Lay the tensors out in new memory that is all zeros, and set the other tensors' bytes to 1.
    block = HostBlock(sharing_tensors)
    for other in others:
        block.mark(other)
    is_shared = block.find_marked(name)
    values = actual.array.copy()
    values[is_shared] = expected.array[is_shared]
    return replace(actual, array=values)


def _have_same_bits(first: ObservedValue, second: ObservedValue) -> bool:
    if first.array is None or second.array is None:
        return False
    return first.array.astype(second.array.dtype).tobytes() == second.array.tobytes()


def _unchanged_input(name: str, inputs: CallInputs, would_change_be_seen: bool) -> ObservedValue:
    """Return an input that a call is not seen to have changed. It has values only if a change would have been seen."""
    tensor = inputs.tensors[name]
    if would_change_be_seen and tensor.role != "out":
        return ObservedValue(tensor, inputs.values_before(name), declared_in_case=tensor)
    return ObservedValue(tensor, why_no_values="its values after the call were not kept", declared_in_case=tensor)


def pair_stored_tensors(actual: ObservedCall, expected: ObservedCall) -> list[OutputPair]:
    """Pair the tensors that should have been put into the arguments. A kernel may put more there, such as a cache."""
    output_pairs = []
    for path, output in expected.stored_in_arguments.items():
        if path not in actual.stored_in_arguments:
            raise FormMismatch("structure", f"{path} was not set, expected {output}")
        output_pairs.append(OutputPair(path, actual.stored_in_arguments[path], output))
    return output_pairs
