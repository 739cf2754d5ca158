"""Computing the fingerprints that the option `--stats` logs for each call.

A fingerprint is a few statistics of a tensor's values, such as their norm and a hash. A signature describes a call
without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other arguments. A *slot* is the
name, position and description of one tensor in the calls of a signature. A *new* tensor is a result that shares no
memory with the call's inputs.

Every result is read. Reading every input would mean reading a model's weights on each call, so only these inputs are
read:
- The small inputs of each call of a decorated op, because code that is not recorded may have made them.
- The small inputs of a framework's built-in op, but only on the first call with each signature. That shows whether two
  runs started from different data or weights.
- The inputs of a call whose result has a NaN or an Inf, to tell whether the call made it or only passed it on.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from msgspec import Raw

from optrace.model.dtypes import DTYPES
from optrace.model.errors import Unsupported
from optrace.model.fingerprints import CallFingerprints, ValueFingerprint
from optrace.recording.observers.running_call import RunningCall
from optrace.recording.observers.stats import slots
from optrace.recording.observers.stats.slots import TensorSlot
from optrace.recording.settings import Settings
from optrace.recording.signature.caches import SignatureCache
from optrace.recording.signature.rows import CallRows
from optrace.recording.signature.signatures import OutputSignature, Signature
from optrace.runtime import adapters
from optrace.runtime.fingerprints.reader import FingerprintReader, fingerprint_array
from optrace.runtime.layers import LayerOp
from optrace.store.case_file import encode_json

_Inputs: TypeAlias = dict[str, ValueFingerprint]  # by the tensors' names
_Outputs: TypeAlias = dict[str, ValueFingerprint | None]  # None for a tensor that cannot be read
# What was read before a call: the fingerprints of some inputs, and which rows of its inputs the call touches. The rows
# are None unless the user has named them with `Arg(rows=...)`, as for the pages of a KV cache.
CallState: TypeAlias = tuple[_Inputs, CallRows | None]
# The name of each result, and the function that takes its fingerprint or else raises `Unsupported`.
ResultReaders: TypeAlias = list[tuple[str, Callable[[Any], ValueFingerprint]]]

_CACHED_SIGNATURES = 4096
_NUMBER_TYPES = (int, float, complex, np.number, np.bool_)
_MOST_RESULT_NESTING = 4  # how many levels of containers in a result are searched for numbers

# The addresses of the latest results that have -Inf but no NaN or +Inf, as an attention mask does.
_recent_mask_addresses: deque[int] = deque(maxlen=4)
_reader_for = lru_cache(_CACHED_SIGNATURES)(FingerprintReader)


class _OutputReader:
    """Reads the outputs of all calls with one signature and one form of result. It is made from one such call."""

    def __init__(self, call: RunningCall, signature: Signature, outputs: OutputSignature) -> None:
        self._signature = signature
        results = slots.new_results(call, signature, outputs)
        self._results = [(slot.name, slot.index_in_call, _reader_for(slot.description).read) for slot in results]
        self._written_inputs = slots.written_inputs(call, signature)
        self._reads_every_result = len(results) == len(outputs.tensors)
        self._may_return_numbers = not outputs.has_only_new_tensors
        # A decorated op may write to an input without declaring it, so its small inputs are compared after the call.
        # That is not needed for a `LayerOp`, a whole layer of a model: such a write shows in the next layer's inputs.
        may_write_any_input = not (signature.op.is_dispatched_by_framework or isinstance(signature.op, LayerOp))
        small_inputs = slots.small_inputs(signature) if may_write_any_input else []
        # An input has a `role` if the user or the op has declared whether the op writes it.
        undeclared_inputs = [slot for slot in small_inputs if not slot.description.role]
        self._maybe_written_inputs = [slot for slot in undeclared_inputs if slot not in self._written_inputs]

    def result_readers(self) -> ResultReaders | None:
        """Return a reader for each result. Return None unless all results are new tensors, and nothing else is read."""
        if not self._results or self._written_inputs or self._maybe_written_inputs or self._may_return_numbers:
            return None
        return [(name, read) for name, _, read in self._results] if self._reads_every_result else None

    def read(self, call: RunningCall, inputs: _Inputs) -> _Outputs:
        """Return the fingerprints of the call's results, and of the inputs that it has written.

        If one of them has a NaN or an Inf, the fingerprints of more inputs are added to `inputs`.
        """
        outputs: _Outputs = {}
        for name, index, read in self._results:  # This is all that most calls need.
            try:
                outputs[name] = read(call.tensors[index])
            except Unsupported:
                outputs[name] = None
        for slot in self._written_inputs:
            outputs[slot.name] = _read_slot(slot, call)
        if self._may_return_numbers:
            outputs.update(_read_numbers(call.result, "result", _MOST_RESULT_NESTING))
        if self._maybe_written_inputs:
            after = _read_slots(self._maybe_written_inputs, call)
            outputs.update({name: after[name] for name in after if after[name] != inputs.get(name)})
        for output in outputs.values():
            # `gaps_hash` is a hash of the places of NaN, Inf and mask values. It is empty if there are none, which is
            # quicker to test than the two counts.
            if output is not None and output.gaps_hash and (output.nan or output.inf):
                self._add_float_inputs(call, inputs, outputs)
                break
        return outputs

    def _add_float_inputs(self, call: RunningCall, inputs: _Inputs, outputs: _Outputs) -> None:
        """Add the fingerprints of the float inputs that the call has left unchanged, up to the first that has a NaN.

        The small inputs are read first. So if the call only passes a NaN on, the large weights are seldom read.
        """
        if _passes_on_attention_mask(call, outputs) or any(fingerprint.nan for fingerprint in inputs.values()):
            return
        for slot in slots.float_inputs(self._signature):
            fingerprint = None if slot.name in inputs or slot.name in outputs else _read_slot(slot, call)
            if fingerprint is not None:
                inputs[slot.name] = fingerprint
                if fingerprint.nan:
                    return


class Fingerprinter:
    """An observer that puts each call's fingerprints into `call.stats`, from where later observers log them.

    For each call, optrace calls `begin`, and then either `end` or `abandon` with what `begin` returned.
    """

    def __init__(self, settings: Settings) -> None:
        self._records_all_ops = not settings.ops  # `ops` is the user's list of ops to record, and empty means all
        self._inputs_to_read: SignatureCache[Signature, list[TensorSlot]] = SignatureCache(_CACHED_SIGNATURES)
        self._output_readers: SignatureCache[OutputSignature, _OutputReader] = SignatureCache(_CACHED_SIGNATURES)

    def begin(self, call: RunningCall) -> CallState:
        """Return the fingerprints of the inputs that are read before the call, and the rows that the call touches."""
        signature = call.signature
        rows = call.find_rows() if signature.has_row_hints else None
        input_slots = self._inputs_to_read.get(signature) if rows is None else slots.small_inputs(rows.signature)
        if input_slots is None:
            input_slots = slots.small_inputs(signature)
            is_read_once = self._records_all_ops and signature.op.is_dispatched_by_framework
            self._inputs_to_read.put(signature, [] if is_read_once else input_slots)
        if not input_slots:
            return {}, rows
        with suppress(RuntimeError):  # If the device reports an earlier error, the program will get it from the op.
            call.wait_for_copies_into_inputs()
        return _read_slots(input_slots, call), rows

    def end(self, call: RunningCall, state: CallState) -> None:
        inputs, rows = state
        if call.raised is None and call.outputs.tensor_index_for_each_accelerator:
            call.wait_for_outputs()  # If the device reports an error, this sets `call.raised`.
        outputs: _Outputs = {}
        if call.raised is None:
            reader = self._output_readers.get(call.outputs) or self._make_output_reader(call, rows)
            outputs = reader.read(call, inputs)
        draws_random_numbers = call.signature.record.random
        call.stats = Raw(encode_json(CallFingerprints(outputs, inputs, draws_random_numbers)))

    def abandon(self, call: RunningCall, state: CallState) -> None:
        """Do nothing, since this observer has written nothing."""

    def reads_no_inputs(self, signature: Signature) -> bool:
        """Return whether `begin` has seen this signature, and reads no inputs for its later calls."""
        return self._inputs_to_read.get(signature) == []

    def result_readers_of(self, outputs: OutputSignature) -> ResultReaders | None:
        """Return a reader for each of these outputs, or None unless they are known to be new tensors on the CPU."""
        reader = self._output_readers.get(outputs)
        return None if reader is None or outputs.tensor_index_for_each_accelerator else reader.result_readers()

    def _make_output_reader(self, call: RunningCall, rows: CallRows | None) -> _OutputReader:
        if rows is not None:  # The next call may name other rows, so this reader is not kept.
            return _OutputReader(call, rows.signature, rows.describe_outputs(call.outputs, call.output_tensors()))
        return self._output_readers.put(call.outputs, _OutputReader(call, call.signature, call.outputs))


def _passes_on_attention_mask(call: RunningCall, outputs: _Outputs) -> bool:
    """Return whether the outputs have -Inf but no NaN or +Inf, and an input is a recent result of the same kind.

    The inputs then need not be read: whoever reads the log can find that earlier result by its address. Attention masks
    are common, so reading them again would be costly.
    """
    if any(output is not None and (output.nan or output.plus_inf) for output in outputs.values()):
        return False
    input_addresses = call.signature.without_repeated_tensors(call.addresses)
    has_masked_input = any(address in _recent_mask_addresses for address in input_addresses)
    _recent_mask_addresses.extend(filter(None, call.output_addresses))
    return has_masked_input


def _read_slot(slot: TensorSlot, call: RunningCall) -> ValueFingerprint | None:
    """Return the fingerprint of an input as it is now, or None if it cannot be read.

    The tensor is described again, because the call may have resized it.
    """
    live_tensor = call.tensors[slot.index_in_call]
    description = adapters.describe(live_tensor) if slot.description.rows is None else slot.description
    try:
        return _reader_for(description).read(live_tensor)
    except Unsupported:
        return None


def _read_slots(input_slots: Iterable[TensorSlot], call: RunningCall) -> _Inputs:
    """Return the fingerprints of those of the inputs that can be read."""
    fingerprints = {slot.name: _read_slot(slot, call) for slot in input_slots}
    return {name: fingerprint for name, fingerprint in fingerprints.items() if fingerprint is not None}


def _read_numbers(result: Any, path: str, nesting: int) -> Iterator[tuple[str, ValueFingerprint]]:
    """Yield the path and the fingerprint of each plain number in a result. A list of numbers counts as one array."""
    is_list_of_numbers = type(result) is list and all(isinstance(item, _NUMBER_TYPES) for item in result)
    if is_list_of_numbers or isinstance(result, _NUMBER_TYPES):
        array = np.asarray(result)
        if array.size and array.dtype.name in DTYPES:
            yield path, fingerprint_array(array, DTYPES[array.dtype.name])
    elif nesting and isinstance(result, tuple | list | dict):
        items = dict.values(result) if isinstance(result, dict) else result  # Keys may be the user's data.
        for index, item in enumerate(items):
            yield from _read_numbers(item, f"{path}[{index}]", nesting - 1)
