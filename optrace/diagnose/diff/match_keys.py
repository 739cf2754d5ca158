"""Keys by which a call can be recognised in another run: calls with equal keys may be the same call.

An *operand* is one tensor or plain value among a call's arguments or results. The *trend* of a tensor says, for a few
sampled elements, whether each is larger than the one before. A call's *module* is the model's layer that made it.

A call's *case* is the file with its operands. A run with `--mode 3` has no cases, only an `event_log_summary` of each
call. A run with `--stats` has *fingerprints*: a few numbers in place of each tensor's values.
"""

import os
from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

import numpy as np

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.fingerprinted_calls import describe_operands
from optrace.diagnose.operands import CallOperands, Operand
from optrace.model.errors import CaseError
from optrace.model.fingerprints import ValueFingerprint, decode_fingerprints
from optrace.runtime.bounded_cache import BoundedCache

_SAMPLED_ELEMENTS = 24
_MIN_ELEMENTS = _SAMPLED_ELEMENTS // 3  # The trend of a smaller tensor would too often match by chance.
_SAMPLING_STEP = 1_000_003  # a prime, so that the samples do not all fall in one column


class _InputHashes(NamedTuple):
    """Two hashes of a call's inputs. Both are None if its case cannot be read."""

    values: int | None
    shapes: int | None


class MatchKeys:
    """The functions that give a call's keys, from the strongest evidence to the weakest.

    A key is None if the call lacks what that key is made from. A case is read only when a key needs it.
    A call's `context` has its op, its module, and its `site`, which is the calling `file:line`.
    """

    def __init__(self) -> None:
        self._input_hashes: dict[Hashable, _InputHashes] = {}  # by the call's case path, or by its `event_log_summary`
        self._file_name = cache(_file_name)  # so that calls share the names, to save memory
        self._trends_by_case: dict[str | None, int | None] = {}
        self._trends_by_value: BoundedCache[Hashable, bytes] = BoundedCache(1 << 16)

    def content_digest(self, call: RecordedCall) -> Hashable:
        """Return a hash of the call's inputs and outputs. The file name of the call's case is such a hash.

        If the call has fingerprints, its case has no values. Then return a hash of the op and of the outputs' values.
        """
        if call.logged_fingerprints is not None:
            return hash((call.context.op, *[output.hash for output in _read_fingerprints(call)]))
        return None if call.case_path is None else self._file_name(call.case_path)

    def input_values(self, call: RecordedCall) -> Hashable:
        """Return a hash of the op and of the exact values of its inputs."""
        return self._hash_inputs(call).values

    def value_trends(self, call: RecordedCall) -> Hashable:
        """Return a hash of the trends of the call's inputs, which rounding seldom changes.

        If the call has only fingerprints, return a hash of some rough features of its outputs.
        """
        if call.logged_fingerprints is not None:
            return self._hash_rough_outputs(call)
        if call.case_path not in self._trends_by_case:
            trends = self._read_trends(call)
            self._trends_by_case[call.case_path] = hash((self.op_and_shapes(call), *trends)) if trends else None
        return self._trends_by_case[call.case_path]

    def call_site(self, call: RecordedCall) -> Hashable:
        """Return the op, the module, and the calling file's name and line. The file's folder may differ."""
        return call.context.op, call.context.module, os.path.basename(call.context.site)

    def module_and_shapes(self, call: RecordedCall) -> Hashable:
        return call.context.module, self.op_and_shapes(call)

    def op_and_shapes(self, call: RecordedCall) -> Hashable:
        return call.context.op, self._hash_inputs(call).shapes

    def op(self, call: RecordedCall) -> Hashable:
        return call.context.op

    def _hash_inputs(self, call: RecordedCall) -> _InputHashes:
        key = call.event_log_summary or call.case_path
        if key not in self._input_hashes:
            self._input_hashes[key] = _hash_inputs(call)
        return self._input_hashes[key]

    def _hash_rough_outputs(self, call: RecordedCall) -> Hashable:
        """Return a hash of each output's norm to two digits, and of the order by size of its projections.

        A fingerprint's projections are sums of the values with fixed random weights.
        """
        features = [
            (f"{output.norm:.1e}", *np.argsort(output.read_projections()).tolist())
            for output in _read_fingerprints(call)
        ]
        return hash((self.op_and_shapes(call), *features)) if features else None

    def _read_trends(self, call: RecordedCall) -> list[bytes]:
        """Return the trend of each input that has one. Return none at all if any input cannot be read."""
        operands = _read_operands_if_readable(call)
        if operands is None:
            return []
        try:
            return [self._read_trend(operand) for operand in operands.inputs.values() if _has_trend(operand)]
        except CaseError:
            return []

    def _read_trend(self, operand: Operand) -> bytes:
        """Return a byte for each sampled element after the first, which says whether it is above the one before."""
        if operand.equality_key not in self._trends_by_value:  # Operands with equal keys have equal values.
            values = operand.read()
            indices = np.arange(_SAMPLED_ELEMENTS) * _SAMPLING_STEP % values.size
            samples = values.flat[indices].astype(complex).real  # Every dtype can be converted to complex.
            self._trends_by_value.put(operand.equality_key, (samples[1:] > samples[:-1]).tobytes())
        return self._trends_by_value[operand.equality_key]


def _file_name(path: str) -> str:
    return path.rpartition("/")[2]


def _has_trend(operand: Operand) -> bool:
    """Return whether the operand is a tensor whose values were kept, and that is large enough to have a trend."""
    if operand.tensor is None or not operand.has_values:
        return False
    stored_part = operand.tensor.cut_to_touched_rows  # A case may store only the rows that the call touched.
    return stored_part.count >= _MIN_ELEMENTS


def _hash_inputs(call: RecordedCall) -> _InputHashes:
    """Hash a call's inputs without reading their values."""
    operands = _read_operands_if_readable(call)
    if operands is None:
        return _InputHashes(None, None)
    value_keys = [operand.equality_key for operand in operands.inputs.values()]
    shapes = [operand.shape for operand in operands.inputs.values() if operand.tensor]
    return _InputHashes(values=hash((operands.record.op, *value_keys)), shapes=hash(tuple(shapes)))


def _read_fingerprints(call: RecordedCall) -> list[ValueFingerprint]:
    fingerprints = None if call.logged_fingerprints is None else decode_fingerprints(call.logged_fingerprints.text)
    return [] if fingerprints is None else list(filter(None, fingerprints.outputs.values()))


def _read_operands_if_readable(call: RecordedCall) -> CallOperands | None:
    try:
        return describe_operands(call)
    except CaseError:
        return None  # The damage is reported later, when the call is compared with that of the other run.
