"""Choosing which of a call's tensors `--stats` reads. The choice is made once for all the calls that are alike.

A signature describes a call's inputs, or its outputs, without their values. A `Tensor` is one description in it. Its
`role` says what the op does with the tensor, if that is known: it reads an "in", writes an "out", does both to an
"inout", and leaves nothing that matters in a "scratch".
"""

from typing import NamedTuple

from optrace.model.dtypes import DTYPES
from optrace.model.record import Tensor
from optrace.recording.observers.running_call import RunningCall
from optrace.recording.signature.signatures import OutputSignature, Signature

_MOST_SMALL_INPUT_VALUES = 1 << 18
_WRITING_ROLES = ("out", "inout")
_UNREAD_ROLES = ("out", "scratch")  # Such an input has no values that matter before the call.


class TensorSlot(NamedTuple):
    """Where the calls of one signature have a tensor."""

    name: str
    index_in_call: int  # among the call's tensors: its inputs, with repeats, and then its outputs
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
    """Return the tensors that a call has made, except for those without values of their own."""
    if signature.op.uninitialised:  # An allocation has no values, and a collective fills its buffers later.
        return []
    slots = [slot for slot in _slots_of(outputs, len(call.tensors)) if slot.description.role != "scratch"]
    return [slot for slot in slots if not _is_view_of_unchanged_input(slot.description, signature)]


def written_inputs(call: RunningCall, signature: Signature) -> list[TensorSlot]:
    """Return the inputs that count as outputs of a call that has returned, whether they have changed or not."""
    if signature.op.uninitialised:
        return []
    returned_ids = set(map(id, call.tensors[len(signature.descriptions) :]))
    return [slot for slot in _input_slots(signature) if _counts_as_output(slot, call, returned_ids)]


def _slots_of(table: Signature | OutputSignature, occurrence_count: int) -> list[TensorSlot]:
    occurrences = table.one_per_tensor(list(range(occurrence_count)))
    return list(map(TensorSlot, table.tensors, occurrences, table.tensors.values()))


def _input_slots(signature: Signature) -> list[TensorSlot]:
    return _slots_of(signature, len(signature.descriptions))


def _is_small_input(slot: TensorSlot) -> bool:
    """Return whether an input is quick to read. Those inside an object, such as a layer or a cache, are too many."""
    tensor = slot.description
    is_small = tensor.cut_to_touched_rows.count <= _MOST_SMALL_INPUT_VALUES
    return is_small and tensor.role not in _UNREAD_ROLES and "." not in slot.name


def _is_view_of_unchanged_input(result: Tensor, signature: Signature) -> bool:
    """Return whether a result only shows values that the op was given, as a transposed weight does."""
    base = signature.tensors.get(result.group or "")  # `group` names the tensor whose memory it shares.
    if base is None or base.role in _WRITING_ROLES:
        return False
    return signature.op.declares_writes or "parameter" in base.traits


def _counts_as_output(slot: TensorSlot, call: RunningCall, returned_ids: set[int]) -> bool:
    """Return whether an input is read after each call, because the op writes it, returns it, or may well write it."""
    tensor = slot.description
    if tensor.role is not None:
        return tensor.role in _WRITING_ROLES
    if call.signature.op.is_frameworks_own:  # Its roles say which inputs it writes.
        # PyTorch does not declare that batch norm writes its statistics.
        return slot.name.startswith("running_") and "backward" not in call.signature.op.name
    if id(call.tensors[slot.index_in_call]) in returned_ids:
        return True
    # An op that returns nothing must work in place. A small input is compared with what it was before the call.
    return call.result is None and not _is_small_input(slot) and "parameter" not in tensor.traits
