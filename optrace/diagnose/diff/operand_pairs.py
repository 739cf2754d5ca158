"""Pairing the operands of a call in run A with those of the same call in run B.

An operand is one tensor or plain value among the call's arguments or results. `CallOperands` has a call's `inputs` and
`outputs` by name, and its `record`, which has the op and the descriptions of the input tensors.
"""

import msgspec

from optrace.diagnose.operands import CallOperands, Operand
from optrace.runtime import adapters


class OperandPair(msgspec.Struct):
    """One operand as run A and run B have it. Either is None if that run's call has no such operand."""

    name: str
    a: Operand | None
    b: Operand | None

    @property
    def hash_of_both_values(self) -> int:
        """A hash by which the same two values are recognised when they reach a later call."""
        content_a = None if self.a is None else self.a.stored_values_id  # This id identifies the stored bytes.
        content_b = None if self.b is None else self.b.stored_values_id
        return hash((content_a, content_b))


def pair_inputs(a: CallOperands, b: CallOperands) -> list[OperandPair]:
    return _without_device_specific(_pair_operands(a.inputs, b.inputs), a, b)


def pair_outputs(a: CallOperands, b: CallOperands) -> list[OperandPair]:
    """Pair the outputs. An input that only one run changed is paired with the other run's unchanged input."""
    return _without_device_specific(_pair_operands(_outputs_to_compare(a, b), _outputs_to_compare(b, a)), a, b)


def _without_device_specific(pairs: list[OperandPair], a: CallOperands, b: CallOperands) -> list[OperandPair]:
    """If the calls ran on different kinds of device, leave out the buffers that each device fills in its own way."""
    # `portable_ops` knows how this framework's ops differ between devices. It is None if optrace has no such knowledge.
    portable_ops = adapters.portable_ops(a.record.op) if _device_kinds(a) != _device_kinds(b) else None
    if portable_ops is None:
        return pairs
    # This says, by position, how each result may differ between devices. An "unused" result may have any values.
    freedoms = portable_ops.device_dependent_results(a.record)
    unused = [f"result[{position}]" for position, freedom in freedoms.items() if freedom == "unused"]
    unused += portable_ops.unused_arguments(a.record)  # These arguments receive an earlier op's unused results.
    return [pair for pair in pairs if pair.name not in unused]


def _device_kinds(call: CallOperands) -> set[str]:
    return {tensor.device.partition(":")[0] for tensor in call.record.tensors.values()}


def _outputs_to_compare(call: CallOperands, other_call: CallOperands) -> dict[str, Operand]:
    """Return the call's outputs, and those of its inputs that the other call changed."""
    inputs_that_other_changed = {name: call.inputs[name] for name in other_call.outputs if name in call.inputs}
    return inputs_that_other_changed | call.outputs


def _pair_operands(a: dict[str, Operand], b: dict[str, Operand]) -> list[OperandPair]:
    """Pair operands by name, and the rest by position, since the runs may name their parameters differently."""
    pairs = [OperandPair(name, a[name], b[name]) for name in a if name in b]
    only_in_a = [name for name in a if name not in b]
    only_in_b = [name for name in b if name not in a]
    if len(only_in_a) != len(only_in_b):
        # An option that only one implementation has, such as a block size, is not a difference between the runs.
        only_in_a = [name for name in only_in_a if not _is_option(name, a[name])]
        only_in_b = [name for name in only_in_b if not _is_option(name, b[name])]
    if len(only_in_a) == len(only_in_b):
        for name_a, name_b in zip(only_in_a, only_in_b, strict=True):
            pairs.append(OperandPair(name_a, a[name_a], b[name_b]))
    else:
        for name in only_in_a + only_in_b:
            pairs.append(OperandPair(name, a.get(name), b.get(name)))
    return pairs


def _is_option(path: str, operand: Operand) -> bool:
    """Return whether an operand is a plain value that is neither part of the result nor an item of a sequence."""
    return operand.tensor is None and not path.startswith("result") and "[" not in path
