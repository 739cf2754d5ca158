"""Choosing the tensors of a call whose statistics the option `--stats` logs.

A signature describes a call without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other
arguments. An `OutputSignature` describes a result in the same way. The choice is made once for all the calls that share
those.

A `Tensor` is the description of one tensor. Its `role` says what the op does with the tensor, if that was declared. The
op reads an "in", writes an "out", does both to an "inout", and leaves nothing that matters in a "scratch".
"""

from typing import NamedTuple

from optrace.model.dtypes import DTYPES
from optrace.model.record import Tensor
from optrace.recording.observers.running_call import RunningCall
from optrace.recording.signature.signatures import OutputSignature, Signature

_MAX_VALUES_IN_SMALL_INPUT = 1 << 18
_WRITING_ROLES = ("out", "inout")
_UNREAD_ROLES = ("out", "scratch")  # Such an input has no values that matter before the call.


class TensorSlot(NamedTuple):
    """The name, the position and the description of one tensor, which are the same in all calls of a signature."""

    name: str
    index_in_call: int  # in `call.tensors`, which lists each occurrence of an input and then of an output
    description: Tensor


def small_inputs(signature: Signature) -> list[TensorSlot]:
    """Return the inputs that are quick enough to read before a call."""
    return [slot for slot in _input_slots(signature) if _is_small_input(slot)]


def float_inputs(signature: Signature) -> list[TensorSlot]:
    """Return the inputs that could bring a NaN or an Inf into a call, smallest first."""
    slots = [slot for slot in _input_slots(signature) if slot.description.role not in _UNREAD_ROLES]
    floats = [slot for slot in slots if DTYPES[slot.description.dtype].is_float_or_complex]
    return sorted(floats, key=lambda slot: slot.description.count)


def new_results(call: RunningCall, signature: Signature, outputs: OutputSignature) -> list[TensorSlot]:
    """Return the tensors that a call has made, except for scratch buffers and views of unchanged inputs."""
    # Such an op's outputs have no values yet. It only allocates, or it starts a transfer that fills them later.
    if signature.op.uninitialised:
        return []
    slots = [slot for slot in _slots_of(outputs, len(call.tensors)) if slot.description.role != "scratch"]
    return [slot for slot in slots if not _is_view_of_unchanged_input(slot.description, signature)]


def written_inputs(call: RunningCall, signature: Signature) -> list[TensorSlot]:
    """Return the inputs that the call may have written. They are logged as outputs, even if they have not changed."""
    if signature.op.uninitialised:
        return []
    input_count = len(signature.descriptions)  # It has a description for each occurrence of an input.
    returned_ids = set(map(id, call.tensors[input_count:]))
    return [slot for slot in _input_slots(signature) if _counts_as_output(slot, call, returned_ids)]


def _slots_of(table: Signature | OutputSignature, occurrence_count: int) -> list[TensorSlot]:
    """Return a slot for each distinct tensor of `table`.

    `occurrence_count` is the number of tensors among the inputs, and among the outputs if `table` has those. A tensor
    that occurs twice counts twice.
    """
    occurrences = table.without_repeated_tensors(list(range(occurrence_count)))
    return list(map(TensorSlot, table.tensors, occurrences, table.tensors.values()))


def _input_slots(signature: Signature) -> list[TensorSlot]:
    return _slots_of(signature, occurrence_count=len(signature.descriptions))


def _is_small_input(slot: TensorSlot) -> bool:
    """Return whether an input is small enough to read before each call, and has values that matter.

    A tensor inside an object, such as a layer or a cache, does not count, because there are too many of them. Its name
    has a dot, as in `self.weight`.
    """
    tensor = slot.description
    # If the user has named the only rows that the call touches, the other rows are not read.
    is_small = tensor.cut_to_touched_rows.count <= _MAX_VALUES_IN_SMALL_INPUT
    return is_small and tensor.role not in _UNREAD_ROLES and "." not in slot.name


def _is_view_of_unchanged_input(result: Tensor, signature: Signature) -> bool:
    """Return whether a result is only a view of an input that the op does not write, as a transposed weight is."""
    base = signature.tensors.get(result.group or "")  # `group` names the tensor whose memory it shares.
    if base is None or base.role in _WRITING_ROLES:
        return False
    # An input without a role is unchanged if the op declares all its writes, or if the input is a model's parameter.
    return signature.op.declares_writes or "parameter" in base.traits


def _counts_as_output(slot: TensorSlot, call: RunningCall, returned_ids: set[int]) -> bool:
    """Return whether an input is read after each call: the op writes it, returns it, or probably writes it."""
    tensor = slot.description
    if tensor.role is not None:
        return tensor.role in _WRITING_ROLES
    if call.signature.op.is_dispatched_by_framework:  # A built-in op declares the inputs that it writes.
        # The exception is PyTorch's batch norm, which writes `running_mean` and `running_var` without declaring it.
        return slot.name.startswith("running_") and "backward" not in call.signature.op.name
    if id(call.tensors[slot.index_in_call]) in returned_ids:
        return True
    # An op that returns nothing must write to an input. Small inputs are left out, because the caller reads them before
    # and after the call, and so knows whether they have changed.
    return call.result is None and not _is_small_input(slot) and "parameter" not in tensor.traits
