"""What one call did with NaNs and infinities, as far as its own inputs and outputs show.

A mask is a tensor that a program fills with -Inf on purpose, so that softmax ignores those positions. An operand
is one tensor or plain value among a call's inputs or outputs. Its counts say how many of its values are NaN, +Inf and
-Inf. They are known only if capture kept its values. If it did not, the operand's `content_id` is None. If it did,
that id is a hash of the values. An operand's `tensor` is a tensor's description, or None for a plain value.
"""

import math
import re
from collections.abc import Hashable
from typing import Literal, NamedTuple, TypeAlias

from optrace.diagnose.nan.counts import NonFiniteCounts, count_non_finite
from optrace.diagnose.operands import CallOperands, Operand
from optrace.model.dtypes import DTYPES
from optrace.runtime.bounded_cache import BoundedCache

EffectKind: TypeAlias = Literal[
    "finite",  # Its outputs are finite, and it was given no infinity.
    "absorbed",  # Its outputs are finite, though it was given an infinity.
    "unknown",  # Its outputs were not kept.
    "made",  # It made a NaN or an Inf that cannot be meant as a mask.
    "suspect",  # It made an infinity that may be a fault or a mask. Only later calls can tell.
    "mask",  # It made a mask.
    "passed on",  # An input is not finite, or may not be, and so an output is not finite or the call raised.
]
ContentIds: TypeAlias = tuple[str | None, ...]  # hashes by which values are recognised when they reach other calls
_CountsByName: TypeAlias = dict[str, NonFiniteCounts]

_ALL_FINITE = NonFiniteCounts()
_READS_ONLY_SHAPES = re.compile(r"_like\b|\bnew_(empty|zeros|ones|full)")  # the usual names, as in `zeros_like`


class CallEffect(NamedTuple):
    """What one call did with NaNs and infinities."""

    kind: EffectKind
    reason: str = ""
    is_from_inf: bool = False  # An infinity among the inputs may be the reason for what the output has.
    infinite_inputs: ContentIds = ()  # the input tensors that contain an infinity
    infinite_outputs: ContentIds = ()
    negates_inf: bool = False  # It made +Inf out of -Inf, as a loss does with a log-probability.
    infinite_loss: float = 0.0  # +Inf or -Inf if it turned an infinite input into such a single number, as a loss does


class EffectFinder:
    """Finds the effects of calls. It caches each value's counts, so that a weight is read once."""

    def __init__(self) -> None:
        self._counts: BoundedCache[Hashable, NonFiniteCounts] = BoundedCache(1 << 16)

    def find_effect(self, call: CallOperands) -> CallEffect:
        """Return the effect of a call that returned. Raises `CaseError` if its values are damaged."""
        outputs = self._count_kept(call.outputs)
        worst_name = _find_worst(outputs)
        if worst_name is None:
            return self._explain_finite_outputs(call)

        worst = outputs[worst_name]
        symptom = f"{worst_name} has {worst}"
        infinite_outputs = _ids_of_infinite(call.outputs, outputs)
        if missing := _find_missing_operand(call.outputs) or _find_missing_operand(call.inputs):
            has_only_minus_inf = not (worst.nan or worst.plus_inf)
            reason = f"{symptom}; {missing.name} was not kept"
            return CallEffect("passed on", reason, is_from_inf=has_only_minus_inf, infinite_outputs=infinite_outputs)
        input_tensors = self._count_kept(_tensors_among(call.inputs))
        if worst.nan:
            effect = _explain_nan(symptom, input_tensors)
        else:
            plain_inputs = [self._count(operand) for operand in call.inputs.values() if operand.tensor is None]
            effect = _explain_inf(symptom, call.outputs[worst_name], worst, input_tensors, plain_inputs)
        infinite_inputs = _ids_of_infinite(call.inputs, input_tensors)
        return effect._replace(infinite_inputs=infinite_inputs, infinite_outputs=infinite_outputs)

    def _explain_finite_outputs(self, call: CallOperands) -> CallEffect:
        """Return the effect of a call whose kept outputs are all finite. It may still hide a NaN, as `argmax` does."""
        if missing := _find_missing_operand(call.outputs) or _find_missing_operand(_tensors_among(call.inputs)):
            return CallEffect("unknown", _why_not_kept(missing))
        if _READS_ONLY_SHAPES.search(call.record.op):
            return CallEffect("finite")
        input_tensors = self._count_kept(_tensors_among(call.inputs))
        for name, counts in input_tensors.items():
            if counts.nan and name not in call.outputs:  # An input that the call wrote may have been uninitialised.
                return CallEffect("passed on", f"{name} has {counts}, which no output shows")
        infinite_inputs = _ids_of_infinite(call.inputs, input_tensors)
        is_absorbed = infinite_inputs and not call.record.uninitialised  # An op like `empty` reads no values.
        return CallEffect("absorbed" if is_absorbed else "finite", infinite_inputs=infinite_inputs)

    def find_effect_of_failure(self, call: CallOperands, has_raised: bool) -> CallEffect:
        """Return the effect of a call that raised or never finished. A NaN or an Inf in an input may be why."""
        ending = "the call raised" if has_raised else "the call never finished"
        input_tensors = self._count_kept(_tensors_among(call.inputs))
        for name, counts in input_tensors.items():
            if counts.nan:
                return CallEffect("passed on", f"{name} has {counts}, and {ending}")
        if infinite_input := _describe_infinite_input(input_tensors):
            infinite_inputs = _ids_of_infinite(call.inputs, input_tensors)
            reason = f"{infinite_input}, and {ending}"
            return CallEffect("passed on", reason, is_from_inf=True, infinite_inputs=infinite_inputs)
        if missing := _find_missing_operand(_tensors_among(call.inputs)):
            return CallEffect("unknown", _why_not_kept(missing))
        return CallEffect("finite") if has_raised else CallEffect("unknown", ending)

    def _count_kept(self, operands: dict[str, Operand]) -> _CountsByName:
        """Return the counts of the operands whose values were kept."""
        return {name: self._count(operand) for name, operand in operands.items() if operand.content_id is not None}

    def _count(self, operand: Operand) -> NonFiniteCounts:
        can_be_non_finite = DTYPES[operand.tensor.dtype].inexact if operand.tensor else operand.number is not None
        if not can_be_non_finite:
            return _ALL_FINITE
        key = operand.value_key  # Operands with equal keys have equal values.
        if key not in self._counts:
            self._counts.put(key, count_non_finite(operand.read()))
        return self._counts[key]


def _find_worst(outputs: _CountsByName) -> str | None:
    """Return the name of the first output with a NaN, or else with +Inf, or else with -Inf. None if all are finite."""
    names = [name for name, counts in outputs.items() if counts.nan]
    names += [name for name, counts in outputs.items() if counts.plus_inf]
    names += [name for name, counts in outputs.items() if counts.minus_inf]
    return names[0] if names else None


def _tensors_among(operands: dict[str, Operand]) -> dict[str, Operand]:
    return {name: operand for name, operand in operands.items() if operand.tensor}


def _find_missing_operand(operands: dict[str, Operand]) -> Operand | None:
    """Return the first operand whose values were not kept and could have had a NaN or an Inf."""
    for operand in operands.values():
        tensor = operand.tensor
        # A tensor is `unsupported` if optrace cannot rebuild it. Its dtype may then be only a placeholder.
        if operand.content_id is None and (tensor is None or tensor.unsupported or DTYPES[tensor.dtype].inexact):
            return operand
    return None


def _why_not_kept(operand: Operand) -> str:
    """Return the reason that the case gives for omitting the operand's values, or else a general one."""
    reason = None if operand.tensor is None else operand.tensor.encoded.omitted
    return reason or f"{operand.name} was not kept"


def _ids_of_infinite(operands: dict[str, Operand], counts_by_name: _CountsByName) -> ContentIds:
    return tuple([operands[name].content_id for name, counts in counts_by_name.items() if counts.has_inf])


def _explain_nan(symptom: str, input_tensors: _CountsByName) -> CallEffect:
    """Return the effect of a call that has a NaN in an output. `symptom` says which output, and how many."""
    for name, counts in input_tensors.items():
        if counts.nan:
            return CallEffect("passed on", f"{name} has {counts}")
    for name, counts in input_tensors.items():
        if counts.has_masked_row and counts.total > 1:
            return CallEffect("made", f"{symptom}; a whole row of {name} is -Inf, as when a mask hides every position")
    if infinite_input := _describe_infinite_input(input_tensors):
        return CallEffect("made", f"{symptom}; {infinite_input}", is_from_inf=True)
    return CallEffect("made", symptom)


def _explain_inf(
    symptom: str,
    output: Operand,
    output_counts: NonFiniteCounts,
    input_tensors: _CountsByName,
    plain_inputs: list[NonFiniteCounts],
) -> CallEffect:
    """Return the effect of a call that has an Inf in `output`, and no NaN in any output.

    `symptom` says which output, and how many. `plain_inputs` has the counts of the inputs that are not tensors.
    """
    was_given_plus_inf = any(counts.plus_inf for counts in input_tensors.values())
    was_given_minus_inf = any(counts.minus_inf for counts in input_tensors.values())
    negates_a_mask = was_given_minus_inf and not output_counts.minus_inf
    if output_counts.plus_inf and not was_given_plus_inf and not negates_a_mask:
        was_asked_for = any(counts.has_inf for counts in plain_inputs)  # as in `masked_fill(x, mask, inf)`
        return CallEffect("suspect" if was_asked_for else "made", symptom)
    if infinite_input := _describe_infinite_input(input_tensors):
        negates_inf = output_counts.plus_inf > 0 and not was_given_plus_inf
        effect = CallEffect("passed on", infinite_input, is_from_inf=True, negates_inf=negates_inf)
        has_larger_input = any(counts.has_inf and counts.total > 1 for counts in input_tensors.values())
        if output_counts.total == 1 and (has_larger_input or negates_inf):
            return effect._replace(infinite_loss=math.inf if output_counts.plus_inf else -math.inf)
        return effect
    # An additive mask has both zeros and -Inf, and nothing else.
    if output_counts.is_additive_mask or _has_mask_value([*plain_inputs, *input_tensors.values()], output):
        return CallEffect("mask", symptom)
    return CallEffect("suspect", symptom)


def _has_mask_value(inputs: list[NonFiniteCounts], output: Operand) -> bool:
    """Return whether an input has -Inf, or a hugely negative fill value that may overflow in the output's dtype.

    That happens when two masks are added, and when a mask is cast to a narrower dtype.
    """
    largest = DTYPES[output.tensor.dtype].max if output.tensor else math.inf
    return any(counts.minus_inf or counts.mask_value <= -largest / 2 for counts in inputs)


def _describe_infinite_input(input_tensors: _CountsByName) -> str:
    """Describe the first input with +Inf, or else with -Inf. Return an empty text if there is none."""
    names = [name for name, counts in input_tensors.items() if counts.plus_inf]
    names += [name for name, counts in input_tensors.items() if counts.minus_inf]
    return f"{names[0]} has {input_tensors[names[0]]}" if names else ""
