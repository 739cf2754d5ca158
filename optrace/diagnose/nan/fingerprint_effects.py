"""What each call did with NaNs and infinities, from the fingerprints that `--stats` has logged.

A *fingerprint* is a few numbers that stand for a tensor's values, among them its counts of NaN and Inf, and a hash. An
*operand* is one tensor or plain value among a call's inputs or outputs. A `CallEffect` says what a call did with NaNs
and infinities. Its kind is "finite" if the call had nothing to do with any.

A result is *unusual* if it has NaN, Inf or *mask values*, which are the hugely negative numbers of an attention mask.
The log has the fingerprints of a call's inputs if a result is not finite. It lacks them for a call such as softmax,
which takes an infinity in and gives finite results. Such an input is recognised by its address: an unusual result was
written there.
"""

from typing import NamedTuple

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.fingerprinted_calls import read_fingerprinted
from optrace.diagnose.memory_map import MemoryMap
from optrace.diagnose.nan.effects import count_plain_inputs, dtypes_of, explain_failure, explain_finite_outputs
from optrace.diagnose.operands import CallOperands, Operand
from optrace.metrics.nonfinite.counts import NonFiniteCounts, counts_in_fingerprint
from optrace.metrics.nonfinite.effects import CallEffect, ContentIds, CountsByName, explain_outputs
from optrace.model.fingerprints import is_finite_and_unmasked

_FINITE = CallEffect("finite")


class _CountedValues(NamedTuple):
    """One tensor's counts of NaN and Inf."""

    counts: NonFiniteCounts
    hash: str  # by which the values are recognised when they reach another call


class FingerprintEffects:
    """Finds the effects of the calls that have fingerprints. It must be given them in the order that they ended."""

    def __init__(self) -> None:
        self._unusual_results: MemoryMap[_CountedValues] = MemoryMap()  # by their addresses

    def find_effect(self, call: RecordedCall) -> CallEffect:
        """Return the effect of a call. Raises `CaseError` if its case or its fingerprints are damaged."""
        assert call.logged_fingerprints is not None
        if call.status == "ok" and not self._unusual_results and is_finite_and_unmasked(call.logged_fingerprints.text):
            return _FINITE  # This is nearly every call, and its fingerprints need no decoding.
        operands = read_fingerprinted(call)
        if operands is None:
            return CallEffect("unknown", "a case is missing")
        pid = call.context.pid
        outputs = {name: _count(operand) for name, operand in operands.outputs.items() if operand.fingerprint}
        has_nan_output = any(values.counts.nan for values in outputs.values())
        inputs = self._count_inputs(pid, operands, has_nan_output)
        for name, operand in operands.outputs.items():
            # `gaps_hash` is a hash of the places of NaN, Inf and mask values. It is empty if there are none.
            is_unusual = operand.fingerprint is not None and operand.fingerprint.gaps_hash
            self._unusual_results.write(pid, operand, outputs[name] if is_unusual else None)
        if call.status != "ok":
            return explain_failure(_counts_of(inputs), _ids_of_infinite(inputs), has_raised=True) or _FINITE
        return _explain(operands, inputs, outputs)

    def _count_inputs(self, pid: int, operands: CallOperands, has_nan_output: bool) -> dict[str, _CountedValues]:
        """Return the counts of the inputs that have a fingerprint, or that lie where an unusual result was written.

        That result may have been freed since, and its memory reused. So its NaN counts only if the call has a NaN too.
        """
        inputs = {}
        for name, operand in operands.inputs.items():
            sources = self._unusual_results.read(pid, operand)
            source = max(sources, key=lambda values: values.counts.has_inf, default=None)
            if operand.fingerprint is not None:
                own = _count(operand)
                # A slice or a transpose has a hash of its own, but must be recognised as the result that it views.
                inputs[name] = own._replace(hash=source.hash) if source and source.counts.has_inf else own
            elif source is not None and (has_nan_output or not source.counts.nan):
                inputs[name] = source
        return inputs


def _explain(call: CallOperands, inputs: dict[str, _CountedValues], outputs: dict[str, _CountedValues]) -> CallEffect:
    """Return the effect of a call that returned."""
    input_counts = _counts_of(inputs)
    # `count_plain_inputs` counts NaN and Inf in the arguments that are Python numbers.
    effect = explain_outputs(_counts_of(outputs), dtypes_of(call.outputs), input_counts, count_plain_inputs(call))
    if effect.kind != "finite":
        return effect._replace(infinite_inputs=_ids_of_infinite(inputs), infinite_outputs=_ids_of_infinite(outputs))
    for name in call.outputs:
        if name not in outputs:
            return CallEffect("unknown", f"{name} could not be read")
    return explain_finite_outputs(call, input_counts, _ids_of_infinite(inputs))


def _count(operand: Operand) -> _CountedValues:
    assert operand.fingerprint is not None and operand.tensor is not None
    return _CountedValues(counts_in_fingerprint(operand.fingerprint, operand.tensor.count), operand.fingerprint.hash)


def _counts_of(tensors: dict[str, _CountedValues]) -> CountsByName:
    return {name: values.counts for name, values in tensors.items()}


def _ids_of_infinite(tensors: dict[str, _CountedValues]) -> ContentIds:
    """Return the hashes of the tensors that have an infinity."""
    return tuple(values.hash for values in tensors.values() if values.counts.has_inf)
