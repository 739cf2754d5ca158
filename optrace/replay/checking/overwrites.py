"""Telling the in-place updates that an op must make from the inputs that a function merely uses as its workspace.

An `ObservedCall` holds all that one call returned, changed in its inputs or stored in its arguments. A `Record` is the
content of a case: its `tensors` are the inputs, and its `outcome` is what the recorded call did.

A tensor's role says how the op uses it: `in` is only read, `out` only written, `inout` both, and `scratch` is
workspace.
"""

from dataclasses import replace

import numpy as np

from optrace.model.nodes import find_tagged
from optrace.model.record import Record
from optrace.replay.checking.observation import ObservedCall
from optrace.runtime.memory import storage_groups


def inputs_the_op_must_update(record: Record) -> set[str]:
    """Return the inputs that the case shows to be outputs too: by their role, or by what the recorded call did."""
    by_role = {name for name, tensor in record.tensors.items() if tensor.role in ("out", "inout")}
    if record.outcome is None:
        return by_role
    return by_role | set(record.outcome.changed) | _returned_inputs(record)


def without_changes_to(actual: ObservedCall, overwritable_inputs: set[str]) -> ObservedCall:
    """Return the observation without the changes to inputs that the kernel is allowed to overwrite."""
    if not overwritable_inputs:
        return actual
    return replace(
        actual,
        changed_inputs={
            name: output for name, output in actual.changed_inputs.items() if name not in overwritable_inputs
        },
    )


def optionally_changed_inputs(record: Record, reference: ObservedCall) -> list[str]:
    """Return the inputs that the reference changed, although nothing says that the op has to change them."""
    if not reference.changed_inputs:
        return []
    required = inputs_the_op_must_update(record)
    gives_nothing_else = not (reference.returned_values or reference.stored_in_arguments or required)
    if gives_nothing_else:  # The changes are then the whole purpose of the op.
        required = {name for name in reference.changed_inputs if record.tensors[name].role != "in"}
    for group in storage_groups(record.tensors):  # Inputs that share memory with a required one change with it.
        if not required.isdisjoint(group):
            required.update(group)
    return [name for name in reference.changed_inputs if name not in required]


def _returned_inputs(record: Record) -> set[str]:
    """Return the inputs that the recorded call returned, themselves or as views."""
    assert record.outcome
    returned_names = find_tagged(record.outcome.result, "tensor")
    # A result's `group` names the tensor whose storage it shares.
    viewed_names = {tensor.group for tensor in record.outcome.tensors.values()}
    return {name for name in record.tensors if name in returned_names or name in viewed_names}


def is_known_to_be_read_only(record: Record, name: str, reference: ObservedCall) -> bool:
    """Return whether the case shows that the op leaves this input alone, although the reference changed it."""
    if record.tensors[name].role == "in":
        return True
    if record.outcome is None or record.status != "ok":  # The recorded call raised, or never ended.
        return False
    # Two kinds of case list every input that the op changes. One has the exact values of its inputs. The other is a
    # flat case, which was not recorded from a Python call, and consists of lists of inputs and outputs.
    if record.has_exact_inputs or record.flat:
        return True
    # The recorded call returned a new tensor, whereas the reference computed that same result in the input's memory.
    after = reference.changed_inputs[name].array
    results = (output.array for output in reference.returned_values.values() if output.is_returned_argument)
    return after is not None and any(result is not None and np.array_equal(result, after) for result in results)
