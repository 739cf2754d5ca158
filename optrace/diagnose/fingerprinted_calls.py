"""The operands of a logged call, with the fingerprints that `--stats` has logged in place of their values.

An *operand* is one tensor or plain value among a call's inputs or outputs. A *fingerprint* is a few numbers that stand
for a tensor's values. The log has the fingerprints and the tensors' addresses. All else is in the call's *case*, which
is a file whose content is a `Record`. A run with `--mode 3` writes no cases, and its *event log* has a summary of each
call instead.
"""

import dataclasses
from functools import lru_cache
from pathlib import Path

import msgspec

from optrace.diagnose.compact_calls import CallFromEvents, RecordedCall
from optrace.diagnose.operands import CallOperands, Operand, operands_of_case, read_operands
from optrace.model.dtypes import DTYPES
from optrace.model.errors import CaseError, UsageError
from optrace.model.fingerprints import ValueFingerprint, decode_fingerprints
from optrace.model.record import OLDEST_FORMAT_VERSION, CallOutcome, JsonNode, Record, Tensor
from optrace.runtime.fingerprints.reader import fingerprint_array
from optrace.store.case import Case
from optrace.store.log.tensor_summary import TensorSummary

# The description to assume for a number that a call returned. The log does not give its type, but such a number often
# comes from a float32 tensor's `item()`.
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
        # Each None stands for values that were not stored: those of a tensor, and that of a plain number.
        outputs[name] = Operand(described.case, name, None, tensor, None, fingerprint, addresses.get(name, 0))
    case = described.case
    if fingerprints.random and not record.random:  # In an event log, only the fingerprints say that an op is random.
        case = dataclasses.replace(case, record=msgspec.structs.replace(record, random=True))
    return CallOperands(case, inputs, name_sole_result(outputs))


def name_sole_result(outputs: dict[str, Operand]) -> dict[str, Operand]:
    """Return the outputs. If there is only one, rename it to "result", even if it is an input that the call wrote."""
    return {"result": next(iter(outputs.values()))} if len(outputs) == 1 else outputs


def fingerprint_of(operand: Operand) -> ValueFingerprint | None:
    """Return an operand's fingerprint from the log, or else compute it from the values. None if neither is possible."""
    if operand.fingerprint is not None or not operand.has_values or not operand.is_numeric:
        return operand.fingerprint
    values = operand.read()
    return fingerprint_array(values, DTYPES[operand.tensor.dtype if operand.tensor else values.dtype.name])


def describe_operands(call: RecordedCall) -> CallOperands | None:
    """Return the call's operands without fingerprints, or None if its case is missing."""
    if call.event_log_summary is not None:
        return _operands_of_summary(call.event_log_summary)
    return read_operands(call.case_path) if call.logged_fingerprints is None else _read_shared_operands(call.case_path)


# `read_operands` with a larger cache. Under `--stats`, a case has no values, so calls all through a run share it.
_read_shared_operands = lru_cache(4096)(read_operands.__wrapped__)


def _with_fingerprint(operand: Operand, fingerprint: ValueFingerprint | None, addresses: dict[str, int]) -> Operand:
    if operand.tensor is None:
        return operand
    address = addresses.get(operand.name, 0)
    return Operand(operand.case, operand.name, operand.stored_values_id, operand.tensor, None, fingerprint, address)


@lru_cache(4096)
def _operands_of_summary(summary: CallFromEvents) -> CallOperands:
    """Return the operands of a call in an event log. They belong to a case that is built in memory from the summary."""
    try:
        arguments = msgspec.json.decode(summary.arguments, type=dict[str, JsonNode])
        inputs = _describe_tensors(summary.inputs)
        outputs = _describe_tensors(summary.outputs)
    except (msgspec.DecodeError, UsageError) as error:
        raise CaseError(f"its line in the log is damaged: {error}") from error
    arguments |= {name: {"tensor": name} for name in inputs}
    outcome = CallOutcome(result=[{"tensor": name} for name in outputs], tensors=outputs)
    record = Record(format=OLDEST_FORMAT_VERSION, op=summary.op, kwargs=arguments, tensors=inputs, outcome=outcome)
    return operands_of_case(Case(record, path=Path(summary.op), id=summary.op))


def _describe_tensors(summaries: tuple[TensorSummary, ...]) -> dict[str, Tensor]:
    return {
        summary.name: Tensor(summary.dtype, summary.shape, summary.strides, device=summary.device)
        for summary in summaries
    }
