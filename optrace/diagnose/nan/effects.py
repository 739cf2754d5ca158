"""What one call did with NaNs and infinities, as far as its own inputs and outputs show.

A *mask* is a tensor that a program fills with -Inf on purpose, so that softmax ignores those positions. An *operand* is
one tensor or plain value among a call's inputs or outputs. It is *kept* if its values were recorded. Its *counts* say
how many of its values are NaN, +Inf and -Inf. `ContentIds` are hashes by which values are recognised in other calls.

The kind of a call's *effect* is "finite", "made" (a new NaN or Inf that cannot be a mask), "suspect" (a new infinity
that may be a mask), "mask", "passed on" (an input had it), "absorbed" (an infinity went in, and the outputs are finite)
or "unknown".
"""

import re
from collections.abc import Hashable

from optrace.diagnose.operands import CallOperands, Operand
from optrace.metrics.nonfinite.counts import NonFiniteCounts, count_non_finite
from optrace.metrics.nonfinite.effects import (
    CallEffect,
    ContentIds,
    CountsByName,
    describe_infinite_input,
    explain_outputs,
    find_worst,
)
from optrace.model.dtypes import DTYPES
from optrace.runtime.bounded_cache import BoundedCache

_ALL_FINITE = NonFiniteCounts()
_NEVER_FINISHED = "the call never finished"
_READS_ONLY_SHAPES = re.compile(r"_like\b|\bnew_(empty|zeros|ones|full)")  # the usual names, as in `zeros_like`


class EffectFinder:
    """Finds the effects of calls. It caches each value's counts, so that a weight is read once."""

    def __init__(self) -> None:
        self._counts: BoundedCache[Hashable, NonFiniteCounts] = BoundedCache(1 << 16)

    def find_effect(self, call: CallOperands) -> CallEffect:
        """Return the effect of a call that returned. Raises `CaseError` if its values are damaged."""
        outputs = self._count_kept(call.outputs)
        # This is the name of the first output with a NaN, or else with +Inf, or else with -Inf.
        worst_name = find_worst(outputs)
        if worst_name is None:
            return self._explain_finite_outputs(call)

        worst = outputs[worst_name]
        symptom = f"{worst_name} has {worst}"
        infinite_outputs = _ids_of_infinite(call.outputs, outputs)
        if missing := _find_missing_operand(call.outputs) or _find_missing_operand(call.inputs):
            has_only_minus_inf = not (worst.nan or worst.plus_inf)
            reason = f"{symptom}; {missing.name} was not kept"
            # The operand that was not kept may have had the NaN or Inf, so this call is not blamed for it.
            return CallEffect("passed on", reason, is_from_inf=has_only_minus_inf, infinite_outputs=infinite_outputs)
        input_tensors = self._count_kept(_tensors_among(call.inputs))
        # `explain_outputs` chooses the kind of effect, from the counts of the outputs and the inputs.
        effect = explain_outputs(outputs, dtypes_of(call.outputs), input_tensors, count_plain_inputs(call))
        infinite_inputs = _ids_of_infinite(call.inputs, input_tensors)
        return effect._replace(infinite_inputs=infinite_inputs, infinite_outputs=infinite_outputs)

    def _explain_finite_outputs(self, call: CallOperands) -> CallEffect:
        """Return the effect of a call whose kept outputs are all finite."""
        if missing := _find_missing_operand(call.outputs) or _find_missing_operand(_tensors_among(call.inputs)):
            return CallEffect("unknown", _why_not_kept(missing))
        input_tensors = self._count_kept(_tensors_among(call.inputs))
        return explain_finite_outputs(call, input_tensors, _ids_of_infinite(call.inputs, input_tensors))

    def find_effect_of_failure(self, call: CallOperands, has_raised: bool) -> CallEffect:
        """Return the effect of a call that raised or never finished. A NaN or an Inf in an input may be why."""
        input_tensors = self._count_kept(_tensors_among(call.inputs))
        if effect := explain_failure(input_tensors, _ids_of_infinite(call.inputs, input_tensors), has_raised):
            return effect
        if missing := _find_missing_operand(_tensors_among(call.inputs)):
            return CallEffect("unknown", _why_not_kept(missing))
        return CallEffect("finite") if has_raised else CallEffect("unknown", _NEVER_FINISHED)

    def _count_kept(self, operands: dict[str, Operand]) -> CountsByName:
        """Return the counts of the operands whose values were kept."""
        return {name: self._count(operand) for name, operand in operands.items() if operand.has_values}

    def _count(self, operand: Operand) -> NonFiniteCounts:
        tensor = operand.tensor
        can_be_non_finite = DTYPES[tensor.dtype].is_float_or_complex if tensor else operand.number is not None
        if not can_be_non_finite:
            return _ALL_FINITE
        key = operand.equality_key  # Operands with equal keys have equal values.
        if key not in self._counts:
            self._counts.put(key, count_non_finite(operand.read()))
        return self._counts[key]


def explain_finite_outputs(call: CallOperands, input_tensors: CountsByName, infinite_inputs: ContentIds) -> CallEffect:
    """Return the effect of a call whose outputs are all finite. An input may still have a NaN, as with `argmax`."""
    if _READS_ONLY_SHAPES.search(call.record.op):
        return CallEffect("finite")
    written = {output.name for output in call.outputs.values()}
    for name, counts in input_tensors.items():
        if counts.nan and name not in written:  # An input that the call wrote may have been uninitialised.
            return CallEffect("passed on", f"{name} has {counts}, which no output shows")
    # An op with uninitialised outputs, such as `empty`, reads no values, and so absorbs nothing.
    is_absorbed = infinite_inputs and not call.record.uninitialised
    return CallEffect("absorbed" if is_absorbed else "finite", infinite_inputs=infinite_inputs)


def explain_failure(input_tensors: CountsByName, infinite_inputs: ContentIds, has_raised: bool) -> CallEffect | None:
    """Return the effect of a call that raised or never finished, or None if it was given no NaN and no Inf."""
    ending = "the call raised" if has_raised else _NEVER_FINISHED
    for name, counts in input_tensors.items():
        if counts.nan:
            return CallEffect("passed on", f"{name} has {counts}, and {ending}")
    if infinite_input := describe_infinite_input(input_tensors):
        reason = f"{infinite_input}, and {ending}"
        return CallEffect("passed on", reason, is_from_inf=True, infinite_inputs=infinite_inputs)
    return None


def count_plain_inputs(call: CallOperands) -> list[NonFiniteCounts]:
    """Return the counts of the call's arguments that are plain numbers, such as the value to fill a mask with."""
    return [count_non_finite(operand.read()) for operand in call.inputs.values() if operand.number is not None]


def dtypes_of(operands: dict[str, Operand]) -> dict[str, str]:
    return {name: operand.tensor.dtype if operand.tensor else "float64" for name, operand in operands.items()}


def _tensors_among(operands: dict[str, Operand]) -> dict[str, Operand]:
    return {name: operand for name, operand in operands.items() if operand.tensor}


def _find_missing_operand(operands: dict[str, Operand]) -> Operand | None:
    """Return the first operand whose values were not kept and could have had a NaN or an Inf."""
    for operand in operands.values():
        if operand.has_values:
            continue
        tensor = operand.tensor
        # A tensor is `unsupported` if optrace cannot rebuild it. Its dtype may then be only a placeholder.
        if tensor is None or tensor.unsupported or DTYPES[tensor.dtype].is_float_or_complex:
            return operand
    return None


def _why_not_kept(operand: Operand) -> str:
    """Return the recorded reason why the operand's values were not kept, or else a general reason."""
    reason = None if operand.tensor is None else operand.tensor.stored_values.omitted
    return reason or f"{operand.name} was not kept"


def _ids_of_infinite(operands: dict[str, Operand], counts_by_name: CountsByName) -> ContentIds:
    return tuple([operands[name].stored_values_id for name, counts in counts_by_name.items() if counts.has_inf])
