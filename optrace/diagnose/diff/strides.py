"""Finding the call that made a tensor with the right values but other strides, which a later call then misread.

Run A is trusted, and run B is examined. A call's *partner* is the same call in the other run. An *operand* is one
tensor or plain value among a call's arguments or results. An `OperandPair` has the same operand as `a` in run A and as
`b` in run B. `CallOperands` has all the operands of a call, and its `record`, which describes the call.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.operand_pairs import OperandPair, pair_inputs, pair_outputs
from optrace.diagnose.operands import CallOperands, read_operands
from optrace.model.errors import CaseError


class StrideChange(NamedTuple):
    """A call of run B, the `producer`, whose output has other strides than that of its partner in run A."""

    producer: RecordedCall
    description: str
    # True if only the strides can be to blame, because the call that misread the output is the same function, on the
    # same device, in both runs.
    are_strides_only_suspect: bool


def find_stride_change(consumer: RecordedCall, earlier_calls: Iterable[RecordedCall]) -> StrideChange | None:
    """Return the earlier call that gave an input of `consumer` other strides than in run A, or None if none did.

    All the calls are of run B. `earlier_calls` has the latest call first.
    """
    operands = _operands_of_both(consumer)
    if operands is None:
        return None
    inputs_with_other_strides = {pair.hash_of_both_values: pair for pair in _with_other_strides(pair_inputs(*operands))}
    if not inputs_with_other_strides:
        return None
    for call in earlier_calls:
        earlier_operands = _operands_of_both(call)
        for pair in _with_other_strides(pair_outputs(*earlier_operands) if earlier_operands else []):
            if pair.hash_of_both_values in inputs_with_other_strides:
                return StrideChange(call, f"{pair.name}: {pair.a} in A, {pair.b} in B", _is_same_function(*operands))
    return None


def _operands_of_both(call: RecordedCall) -> tuple[CallOperands, CallOperands] | None:
    """Return the operands in run A and in run B, given a call of run B. Return None if either is missing."""
    if call.partner is None:
        return None
    try:
        in_a, in_b = read_operands(call.partner.case_path), read_operands(call.case_path)
    except CaseError:  # The call's file is damaged. That was reported when the call was compared.
        return None
    return (in_a, in_b) if in_a and in_b else None


def _with_other_strides(pairs: list[OperandPair]) -> Iterator[OperandPair]:
    """Yield the pairs that are tensors in both runs, and whose strides differ."""
    for pair in pairs:
        in_a, in_b = (operand.tensor if operand else None for operand in (pair.a, pair.b))
        if in_a and in_b and in_a.has_other_strides_than(in_b):
            yield pair


def _is_same_function(in_a: CallOperands, in_b: CallOperands) -> bool:
    """Return whether both runs called the same function, on the same devices."""
    devices_a, devices_b = ({tensor.device for tensor in side.record.tensors.values()} for side in (in_a, in_b))
    # `source` names the function, as `module:qualname`.
    return in_a.record.source == in_b.record.source and devices_a == devices_b
