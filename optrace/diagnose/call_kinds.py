"""Telling the kinds of logged calls apart, and deciding from the kinds whether two runs can be compared call by call.

A call is of an ordinary op, or has one of these kinds:

- "layer": a call of a module, such as PyTorch's `nn.Module`.
- "tap": a value that the program recorded with `optrace.tap`.
- "gradient": a recorded gradient of a module.
- "hooks": a module's result after its forward hooks have run.

A call's *operands* are its arguments and results.
"""

import re
from collections.abc import Iterable

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.fingerprinted_calls import describe_operands
from optrace.diagnose.operands import CallOperands
from optrace.model.errors import CaseError
from optrace.runtime.layers import layer_or_tap_kind

_KINDS_BY_FIRST_ARGUMENT = {"tapped": "tap", "gradient": "gradient", "hooked": "hooks", "self": "layer"}


def kind_of_call(call: RecordedCall, operands: CallOperands) -> str | None:
    """Return the kind of a call, or None if it is a call of an ordinary op."""
    if call.event_log_summary is None:
        kind: str | None = layer_or_tap_kind(operands.record)
        return kind
    # The log has only a summary of this call, which does not say the kind. The name of the first argument shows it.
    names = {re.split(r"[.\[]", path)[0] for path in operands.inputs}
    return next((kind for name, kind in _KINDS_BY_FIRST_ARGUMENT.items() if name in names), None)


def can_pair_calls(a: Iterable[RecordedCall], b: Iterable[RecordedCall]) -> bool:
    """Return whether two runs can be compared call by call. If not, they must be compared tensor by tensor.

    They cannot if each run has ops that the other lacks, or if only one run has some tap. Runs without ordinary ops
    usually cannot either, since the same module may do its work in another way in each run.
    """
    calls_by_op_a = {call.context.op: call for call in a}
    calls_by_op_b = {call.context.op: call for call in b}
    ops_of_one_run = calls_by_op_a.keys() ^ calls_by_op_b.keys()
    if ops_of_one_run & calls_by_op_a.keys() and ops_of_one_run & calls_by_op_b.keys():
        return False
    kinds = {op: _read_kind(call) for op, call in (calls_by_op_a | calls_by_op_b).items()}
    if None in kinds.values():
        return all(kinds[op] != "tap" for op in ops_of_one_run)
    # The exception is runs of the same modules whose results have no stored values, as under `--stats`. Little is known
    # of their tensors, so it helps to compare them call by call, which also uses each call's inputs.
    return (
        "tap" not in kinds.values()
        and not ops_of_one_run
        and all(_have_same_outputs_without_values(call, calls_by_op_b[op]) for op, call in calls_by_op_a.items())
    )


def _have_same_outputs_without_values(a: RecordedCall, b: RecordedCall) -> bool:
    """Return whether two calls have outputs of the same names, and at least one call has no stored values for them."""
    results = [operands.outputs for operands in map(_read_operands_if_readable, (a, b)) if operands is not None]
    has_values = all(
        any(result.tensor and result.stored_values_id for result in outputs.values()) for outputs in results
    )
    return not has_values and len({tuple(outputs) for outputs in results}) == 1


def _read_kind(call: RecordedCall) -> str | None:
    """Return the kind of a call, or None if it is a call of an ordinary op or cannot be read."""
    operands = _read_operands_if_readable(call)
    return None if operands is None else kind_of_call(call, operands)


def _read_operands_if_readable(call: RecordedCall) -> CallOperands | None:
    try:
        return describe_operands(call)
    except CaseError:
        return None  # The damage is reported when the call is compared.
