"""Telling modules, taps and ordinary ops apart, and deciding from those whether two runs can be compared call by call.

A *tap* is a value that the program recorded with `optrace.tap`. A call's *operands* are its arguments and results. A
*fingerprint* is the few numbers that `--stats` logs in place of a tensor's values.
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
    """Return "layer" for a module's call, "tap", "gradient", "hooks", or None for any other op."""
    if call.mode_3_signature is None:
        kind: str | None = layer_or_tap_kind(operands.record)
        return kind
    # The log of mode 3 does not say the kind, but the name of the first argument shows it.
    names = {re.split(r"[.\[]", path)[0] for path in operands.inputs}
    return next((kind for name, kind in _KINDS_BY_FIRST_ARGUMENT.items() if name in names), None)


def can_pair_calls(a: Iterable[RecordedCall], b: Iterable[RecordedCall]) -> bool:
    """Return whether two runs make the same kinds of calls, so that each call can be compared with its like.

    They do not if each has ops that the other lacks, or if only one has some tap. Runs of nothing but modules
    and taps are compared by their tensors too, since one module may do its work in several ways.
    """
    calls_by_op_a = {call.context.op: call for call in a}
    calls_by_op_b = {call.context.op: call for call in b}
    one_sided = calls_by_op_a.keys() ^ calls_by_op_b.keys()
    if one_sided & calls_by_op_a.keys() and one_sided & calls_by_op_b.keys():
        return False
    kinds = {op: _read_kind(call) for op, call in (calls_by_op_a | calls_by_op_b).items()}
    if None in kinds.values():
        return all(kinds[op] != "tap" for op in one_sided)
    # Fingerprints show little of a tensor, so the calls' inputs are worth more here, if the modules do the same work.
    return (
        "tap" not in kinds.values()
        and not one_sided
        and all(_have_like_results_without_values(call, calls_by_op_b[op]) for op, call in calls_by_op_a.items())
    )


def _have_like_results_without_values(a: RecordedCall, b: RecordedCall) -> bool:
    results = [operands.outputs for operands in map(_describe, (a, b)) if operands is not None]
    has_values = all(
        any(result.tensor and result.stored_values_id for result in outputs.values()) for outputs in results
    )
    return not has_values and len({tuple(outputs) for outputs in results}) == 1


def _read_kind(call: RecordedCall) -> str | None:
    """Return what the call records, such as "layer" (a module) or "tap". It is None for an ordinary op."""
    operands = _describe(call)
    return None if operands is None else kind_of_call(call, operands)


def _describe(call: RecordedCall) -> CallOperands | None:
    try:
        return describe_operands(call)
    except CaseError:
        return None  # The damage is reported when the call is compared.
