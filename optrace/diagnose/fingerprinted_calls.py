"""The operands of a logged call, with the fingerprints that `--stats` has logged in place of their values.

An operand is one tensor or plain value among a call's inputs or outputs. A fingerprint is a few numbers that stand for
a tensor's values. A call's `stats` has the fingerprints and the tensors' addresses. The rest is in the call's case, or,
for a call that mode 3 logged, in its `event`. A `Record` is the content of a case.
"""

import dataclasses
from functools import lru_cache
from pathlib import Path

import msgspec

from optrace.diagnose.compact_calls import EventSignature, RecordedCall
from optrace.diagnose.operands import CallOperands, Operand, operands_of_case, read_operands
from optrace.model.dtypes import DTYPES
from optrace.model.errors import CaseError, UsageError
from optrace.model.fingerprints import ValueFingerprint, decode_fingerprints
from optrace.model.record import OLDEST_FORMAT, CallOutcome, JsonNode, Record, Tensor
from optrace.runtime.fingerprints.reader import fingerprint_array
from optrace.store.case import Case
from optrace.store.log.tensor_summary import TensorSummary

# A log does not say of which type a returned number was. It often comes from a float32 tensor's `item()`.
_RETURNED_NUMBER = Tensor("float32")


def read_fingerprinted(call: RecordedCall) -> CallOperands | None:
    """Return the call's operands, each with its `fingerprint` and its `address` if the log has them.

    Return None if the call's case is missing. Raises `CaseError` if the case or the fingerprints are damaged.
    """
    described = describe_operands(call)
    if described is None or call.logged_fingerprints is None:
        return described
    fingerprints = decode_fingerprints(call.logged_fingerprints.text)
    if fingerprints is None:
        raise CaseError("its fingerprints are damaged")
    record = described.record
    new_tensors = record.outcome.tensors if record.outcome else {}
    addresses = dict(zip([*record.tensors, *new_tensors], call.logged_fingerprints.addresses, strict=False))
    inputs = {
        path: _with_fingerprint(operand, fingerprints.inputs.get(operand.name), addresses)
        for path, operand in described.inputs.items()
    }
    # A case without values does not list the inputs that the call wrote, so the outputs are those of the log.
    outputs = {}
    for name, fingerprint in fingerprints.outputs.items():
        tensor = new_tensors.get(name) or record.tensors.get(name) or _RETURNED_NUMBER
        outputs[name] = Operand(described.case, name, None, tensor, None, fingerprint, addresses.get(name, 0))
    case = described.case
    if fingerprints.random and not record.random:  # An event log says so only here.
        case = dataclasses.replace(case, record=msgspec.structs.replace(record, random=True))
    return CallOperands(case, inputs, name_sole_result(outputs))


def name_sole_result(outputs: dict[str, Operand]) -> dict[str, Operand]:
    """Return the outputs, with the path "result" for a sole output. It may be an input that the call returned."""
    return {"result": next(iter(outputs.values()))} if len(outputs) == 1 else outputs


def fingerprint_of(operand: Operand) -> ValueFingerprint | None:
    """Return a numeric operand's fingerprint: from the log, or else from its values. None if there are neither."""
    if operand.fingerprint is not None or not operand.has_values or not operand.is_numeric:
        return operand.fingerprint
    values = operand.read()
    return fingerprint_array(values, DTYPES[operand.tensor.dtype if operand.tensor else values.dtype.name])


def describe_operands(call: RecordedCall) -> CallOperands | None:
    """Return the call's operands without fingerprints, or None if its case is missing."""
    if call.mode_3_signature is not None:
        return _operands_of_event(call.mode_3_signature)
    return read_operands(call.case_path) if call.logged_fingerprints is None else _read_shared_operands(call.case_path)


# A case without values stands for many calls, all through a run, so many such cases are worth keeping.
_read_shared_operands = lru_cache(4096)(read_operands.__wrapped__)


def _with_fingerprint(operand: Operand, fingerprint: ValueFingerprint | None, addresses: dict[str, int]) -> Operand:
    if operand.tensor is None:
        return operand
    address = addresses.get(operand.name, 0)
    return Operand(operand.case, operand.name, operand.stored_values_id, operand.tensor, None, fingerprint, address)


@lru_cache(4096)
def _operands_of_event(event: EventSignature) -> CallOperands:
    """Return the operands of a call in an event log, by way of a case that says as much as the log does."""
    try:
        arguments = msgspec.json.decode(event.arguments, type=dict[str, JsonNode])
        inputs = _describe_tensors(event.inputs)
        outputs = _describe_tensors(event.outputs)
    except (msgspec.DecodeError, UsageError) as error:
        raise CaseError(f"its line in the log is damaged: {error}") from error
    arguments |= {name: {"tensor": name} for name in inputs}
    outcome = CallOutcome([{"tensor": name} for name in outputs], outputs)
    record = Record(OLDEST_FORMAT, event.op, kwargs=arguments, tensors=inputs, outcome=outcome)
    return operands_of_case(Case(record, Path(event.op), event.op))


def _describe_tensors(summaries: tuple[TensorSummary, ...]) -> dict[str, Tensor]:
    return {
        summary.name: Tensor(summary.dtype, summary.shape, summary.strides, device=summary.device)
        for summary in summaries
    }
