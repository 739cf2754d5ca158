"""The observer behind `--stats`, which takes the fingerprints of each call's results for the log.

An observer is told when each call begins and ends. A fingerprint is a few numbers that stand for a tensor's values. A
signature describes a call's inputs, or its outputs, without their values, and an `OpenCall` is a call that is running.

Reading every input would mean reading a model's weights on each call. So only these inputs are read:

- Small ones, before each call of a user's op, because code that is not recorded may have made them.
- Small ones, before the first call of each signature of a framework's own op. That shows other data or weights. The
  later calls get their inputs from recorded calls, and a reader of the log finds those by their addresses.
- Those of a call whose result has a NaN or an Inf, to tell whether the call made it.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from msgspec import Raw

from optrace.model.dtypes import DTYPES
from optrace.model.errors import Unsupported
from optrace.model.fingerprints import CallFingerprints, ValueFingerprint
from optrace.model.record import Tensor
from optrace.recording.observers.open_call import OpenCall
from optrace.recording.settings import Settings
from optrace.recording.signature.caches import SignatureCache
from optrace.recording.signature.signatures import OutputSignature, Signature
from optrace.runtime import adapters
from optrace.runtime.fingerprints.reader import FingerprintReader, fingerprint_array
from optrace.store.case_file import encode_json

_Fingerprints: TypeAlias = dict[str, ValueFingerprint]  # by the tensors' names

_MOST_SMALL_INPUT_VALUES = 1 << 18
_CACHED_SIGNATURES = 4096
_WRITING_ROLES = ("out", "inout")  # A role says what the op does with a tensor.
_MEANINGLESS_ROLES = ("out", "scratch")  # Such an input has no values that matter before the call.
_NUMBER_TYPES = (int, float, complex, np.number, np.bool_)
_MOST_RESULT_NESTING = 4


class _TensorSlot(NamedTuple):
    """Where the calls of one signature have a tensor."""

    name: str
    occurrence: int  # its index in `OpenCall.tensors`
    description: Tensor


class _OutputPlan:
    """Which tensors to read after any call that has one signature of outputs."""

    def __init__(self, call: OpenCall) -> None:
        self.results: list[tuple[str, int, FingerprintReader]] = []  # each one's name and index in `call.tensors`
        self.written: list[_TensorSlot] = []  # the inputs that count as outputs, whether they have changed or not
        if call.signature.op.uninitialised:  # An allocation has no values, and a collective fills its buffers later.
            return
        for slot in _slots_of(call.outputs, len(call.tensors)):
            if slot.description.role != "scratch" and not _is_view_of_unchanged_input(slot.description, call.signature):
                self.results.append((slot.name, slot.occurrence, _reader_for(slot.description)))
        self.written = [slot for slot in _input_slots(call.signature) if _counts_as_output(slot, call)]


class Fingerprinter:
    """A `CallObserver` that sets each call's `stats`, which the observers after it write to the log."""

    def __init__(self, settings: Settings) -> None:
        self._records_all_ops = not settings.ops
        self._inputs_to_read: SignatureCache[Signature, list[_TensorSlot]] = SignatureCache(_CACHED_SIGNATURES)
        self._plans: SignatureCache[OutputSignature, _OutputPlan] = SignatureCache(_CACHED_SIGNATURES)

    def begin(self, call: OpenCall) -> _Fingerprints:
        """Return the fingerprints of the inputs that are read before the call."""
        signature = call.signature
        slots = self._inputs_to_read.get(signature)
        if slots is None:
            slots = [slot for slot in _input_slots(signature) if _is_small_input(slot)]
            is_read_once = self._records_all_ops and _is_built_in(signature)
            self._inputs_to_read.put(signature, [] if is_read_once else slots)
        if not slots:
            return {}
        with suppress(RuntimeError):  # If an earlier call has faulted the device, the program's own call will say so.
            call.wait_for_input_copies()
        return dict(_read_slots(slots, call))

    def end(self, call: OpenCall, inputs: _Fingerprints) -> None:
        if call.raised is None and call.outputs.device_occurrences:
            call.wait_for_outputs()  # If the device reports a fault, this sets `call.raised`.
        outputs = self._read_outputs(call, inputs) if call.raised is None else {}
        call.stats = Raw(encode_json(CallFingerprints(outputs, inputs, call.signature.op.random)))

    def abandon(self, call: OpenCall, inputs: _Fingerprints) -> None:
        """Do nothing, since this observer has written nothing."""

    def _read_outputs(self, call: OpenCall, inputs: _Fingerprints) -> dict[str, ValueFingerprint | None]:
        """Return the fingerprints of all that the call has produced. If one is not finite, add to `inputs`."""
        plan = self._plans.get(call.outputs) or self._plans.put(call.outputs, _OutputPlan(call))
        tensors = call.tensors
        outputs = {name: _read(reader, tensors[occurrence]) for name, occurrence, reader in plan.results}
        for slot in plan.written:
            outputs[slot.name] = _read_as_it_is(tensors[slot.occurrence])
        if call.outputs.only_new_tensor is None:  # The result is more than a single tensor.
            outputs.update(_read_numbers(call.result, "result", _MOST_RESULT_NESTING))
        if inputs and not call.signature.op.declares_writes:
            outputs.update(_read_changed_inputs(call, inputs, outputs))
        for output in outputs.values():
            if output is not None and output.gaps_hash and (output.nan or output.inf):
                _add_float_inputs(call, inputs, outputs)
                break
        return outputs


_reader_for_description = lru_cache(_CACHED_SIGNATURES)(FingerprintReader)


def _reader_for(description: Tensor) -> FingerprintReader:
    # Criteria are a dict, which cannot be hashed.
    return FingerprintReader(description) if description.criteria else _reader_for_description(description)


def _read(reader: FingerprintReader, live_tensor: Any) -> ValueFingerprint | None:
    try:
        return reader.read(live_tensor)
    except Unsupported:
        return None


def _read_as_it_is(live_tensor: Any) -> ValueFingerprint | None:
    """Return the fingerprint of an input after the call, which may have resized it."""
    return _read(_reader_for(adapters.describe(live_tensor)), live_tensor)


def _read_slots(slots: list[_TensorSlot], call: OpenCall) -> Iterator[tuple[str, ValueFingerprint]]:
    for slot in slots:
        fingerprint = _read_as_it_is(call.tensors[slot.occurrence])
        if fingerprint is not None:
            yield slot.name, fingerprint


def _slots_of(table: Signature | OutputSignature, occurrence_count: int) -> list[_TensorSlot]:
    occurrences = table.pick(list(range(occurrence_count)))  # This keeps one occurrence of each distinct tensor.
    return list(map(_TensorSlot, table.tensors, occurrences, table.tensors.values()))


def _input_slots(signature: Signature) -> list[_TensorSlot]:
    return _slots_of(signature, len(signature.descriptions))


def _is_built_in(signature: Signature) -> bool:
    """Return whether the op is a framework's own. The roles of its inputs then say which of them it writes."""
    return signature.op.framework is not None and signature.op.real_integers


def _is_small_input(slot: _TensorSlot) -> bool:
    """Return whether an input is quick to read. Those inside an object, such as a layer or a cache, are too many."""
    tensor = slot.description
    return tensor.role not in _MEANINGLESS_ROLES and tensor.count <= _MOST_SMALL_INPUT_VALUES and "." not in slot.name


def _is_view_of_unchanged_input(result: Tensor, signature: Signature) -> bool:
    """Return whether a result only shows values that the op was given, as a transposed weight does."""
    base = signature.tensors.get(result.group or "")  # `group` names the tensor whose memory it shares.
    if base is None or base.role in _WRITING_ROLES:
        return False
    return signature.op.declares_writes or "parameter" in base.traits


def _counts_as_output(slot: _TensorSlot, call: OpenCall) -> bool:
    """Return whether an input is read after each call, because the op writes it or may well do so."""
    role = slot.description.role
    if role is not None:
        return role in _WRITING_ROLES
    if _is_built_in(call.signature):
        return slot.name.startswith("running_")  # PyTorch does not declare that batch norm writes its statistics.
    returned = call.tensors[len(call.signature.descriptions) :]
    if any(tensor is call.tensors[slot.occurrence] for tensor in returned):
        return True
    # An op that returns nothing must work in place. A small input is compared with what it was before the call.
    return call.result is None and not _is_small_input(slot) and "parameter" not in slot.description.traits


def _read_changed_inputs(call: OpenCall, inputs: _Fingerprints, outputs: Mapping[str, object]) -> _Fingerprints:
    """Return the new fingerprints of those `inputs` that the call has written, though no role says so."""
    slots = _input_slots(call.signature)
    unknown = [slot for slot in slots if slot.name in inputs and slot.name not in outputs and not slot.description.role]
    return {name: after for name, after in _read_slots(unknown, call) if after.hash != inputs[name].hash}


def _add_float_inputs(call: OpenCall, inputs: _Fingerprints, outputs: Mapping[str, object]) -> None:
    """Add the fingerprints of the float inputs that the call has left unchanged, up to the first that has a NaN."""
    slots = [
        slot
        for slot in _input_slots(call.signature)
        if DTYPES[slot.description.dtype].inexact and slot.description.role not in _MEANINGLESS_ROLES
    ]
    # The small ones come first, so that a NaN which is only passed on seldom costs a reading of the weights.
    for slot in sorted(slots, key=lambda slot: slot.description.count):
        if any(fingerprint.nan for fingerprint in inputs.values()):
            return
        if slot.name not in inputs and slot.name not in outputs:
            inputs.update(_read_slots([slot], call))


def _read_numbers(result: Any, path: str, nesting: int) -> Iterator[tuple[str, ValueFingerprint]]:
    """Yield the path and the fingerprint of each plain number in a result. A list of numbers counts as one array."""
    is_list_of_numbers = type(result) is list and all(isinstance(item, _NUMBER_TYPES) for item in result)
    if is_list_of_numbers or isinstance(result, _NUMBER_TYPES):
        array = np.asarray(result)
        if array.size and array.dtype.name in DTYPES:
            yield path, fingerprint_array(array, DTYPES[array.dtype.name])
    elif nesting and isinstance(result, tuple | list):
        for index, item in enumerate(result):
            yield from _read_numbers(item, f"{path}[{index}]", nesting - 1)
    elif nesting and isinstance(result, dict):
        for index, item in enumerate(dict.values(result)):  # A key may be private text, so only its place is logged.
            yield from _read_numbers(item, f"{path}[{index}]", nesting - 1)
