"""Keys by which a call can be recognised in another run: calls with equal keys may be the same call.

An operand is one tensor or plain value among a call's arguments or results. The trend of a tensor says, for a few
sampled elements, whether each is larger than the one before. A call's module is the `nn.Module` that made it.

A `RecordedCall` is one call as its run's log lists it. Its `stats` has the *fingerprints* that `--stats` logs: a
few numbers in place of each tensor's values. Its `event` is the summary that mode 3 logs in place of a case. An
operand's `stored_values_id` is None if its values were not kept.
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
        self._input_hashes: dict[Hashable, _InputHashes] = {}  # by the call's case, or by what mode 3 logs in its place
        self._file_name = cache(_file_name)  # so that calls share the names, to save memory
        self._trends_by_case: dict[str | None, int | None] = {}
        self._trends_by_value: BoundedCache[Hashable, bytes] = BoundedCache(1 << 16)

    def case_name(self, call: RecordedCall) -> Hashable:
        """Return the name of the call's case, which is a digest of its inputs and its outputs.

        If the log has fingerprints, which are a few numbers in place of the values, return their hashes instead.
        """
        if call.logged_fingerprints is not None:
            return hash((call.context.op, *[output.hash for output in _read_fingerprints(call)]))
        return None if call.case_path is None else self._file_name(call.case_path)

    def input_values(self, call: RecordedCall) -> Hashable:
        """Return a hash of the op and of the exact values of its inputs."""
        return self._hash_inputs(call).values

    def input_trends(self, call: RecordedCall) -> Hashable:
        """Return a hash of how a few elements of each input rise and fall, which rounding seldom changes."""
        if call.logged_fingerprints is not None:
            return self._output_trends(call)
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
        key = call.mode_3_signature or call.case_path
        if key not in self._input_hashes:
            self._input_hashes[key] = _hash_inputs(call)
        return self._input_hashes[key]

    def _output_trends(self, call: RecordedCall) -> Hashable:
        """Return a hash of each result's rough norm, and of the order of its projections, which are sums of values."""
        trends = [
            (f"{output.norm:.1e}", *np.argsort(output.read_projections()).tolist())
            for output in _read_fingerprints(call)
        ]
        return hash((self.op_and_shapes(call), *trends)) if trends else None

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
    return operand.tensor.cut_to_touched_rows.count >= _MIN_ELEMENTS  # That counts only the rows that were kept.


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
        return None  # The damage is reported later, when the call is compared with its partner.
