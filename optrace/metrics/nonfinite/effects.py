"""What one call did with NaNs and infinities, as far as their counts in its inputs and outputs show.

A mask is a tensor that a program fills with -Inf on purpose, so that softmax ignores those positions. A tensor's counts
say how many of its values are NaN, +Inf and -Inf.
"""

import math
from typing import Literal, NamedTuple, TypeAlias

from optrace.metrics.nonfinite.counts import NonFiniteCounts
from optrace.model.dtypes import DTYPES

EffectKind: TypeAlias = Literal[
    "finite",  # Its outputs are finite, and it was given no infinity.
    "absorbed",  # Its outputs are finite, though it was given an infinity.
    "unknown",  # Its outputs were not recorded.
    "made",  # It made a NaN or an Inf that cannot be meant as a mask.
    "suspect",  # It made an infinity that may be a fault or a mask. Only later calls can tell.
    "mask",  # It made a mask.
    "passed on",  # An output is not finite, or the call raised, because an input is not finite or may not be.
]
ContentIds: TypeAlias = tuple[str | None, ...]  # hashes of tensors' values, which identify them in other calls
CountsByName: TypeAlias = dict[str, NonFiniteCounts]


class CallEffect(NamedTuple):
    """What one call did with NaNs and infinities."""

    kind: EffectKind
    reason: str = ""
    is_from_inf: bool = False  # An infinity among the inputs may be the reason for what the output has.
    infinite_inputs: ContentIds = ()  # the input tensors that contain an infinity
    infinite_outputs: ContentIds = ()
    negates_inf: bool = False  # The call made +Inf out of -Inf, as a loss does with a log-probability.
    # If the call turned an infinite input into a single infinite number, as a loss does, this is that number.
    infinite_loss: float = 0.0


def explain_outputs(
    outputs: CountsByName,
    output_dtypes: dict[str, str],
    input_tensors: CountsByName,
    plain_inputs: list[NonFiniteCounts],
) -> CallEffect:
    """Return the effect of a call that returned, without its `infinite_inputs` and `infinite_outputs`.

    `plain_inputs` has the counts of the arguments that are numbers. The kind is "finite" if all outputs are.
    """
    worst_name = find_worst(outputs)
    if worst_name is None:
        return CallEffect("finite")
    worst = outputs[worst_name]
    symptom = f"{worst_name} has {worst}"
    if worst.nan:
        return _explain_nan(symptom, input_tensors)
    return _explain_inf(symptom, output_dtypes[worst_name], worst, input_tensors, plain_inputs)


def find_worst(outputs: CountsByName) -> str | None:
    """Return the name of the first output with a NaN, or else with +Inf, or else with -Inf. None if all are finite."""
    names = [name for name, counts in outputs.items() if counts.nan]
    names += [name for name, counts in outputs.items() if counts.plus_inf]
    names += [name for name, counts in outputs.items() if counts.minus_inf]
    return names[0] if names else None


def _explain_nan(symptom: str, input_tensors: CountsByName) -> CallEffect:
    """Return the effect of a call that has a NaN in an output. `symptom` says which output, and how many."""
    for name, counts in input_tensors.items():
        if counts.nan:
            return CallEffect("passed on", f"{name} has {counts}")
    for name, counts in input_tensors.items():
        if counts.has_masked_row and counts.total > 1:
            return CallEffect("made", f"{symptom}; a whole row of {name} is -Inf, as when a mask hides every position")
    if infinite_input := describe_infinite_input(input_tensors):
        return CallEffect("made", f"{symptom}; {infinite_input}", is_from_inf=True)
    return CallEffect("made", symptom)


def _explain_inf(
    symptom: str,
    output_dtype: str,
    output_counts: NonFiniteCounts,
    input_tensors: CountsByName,
    plain_inputs: list[NonFiniteCounts],
) -> CallEffect:
    """Return the effect of a call that has an Inf in an output of this dtype, and no NaN in any output.

    `symptom` says which output, and how many. `plain_inputs` has the counts of the inputs that are not tensors.
    """
    was_given_plus_inf = any(counts.plus_inf for counts in input_tensors.values())
    was_given_minus_inf = any(counts.minus_inf for counts in input_tensors.values())
    negates_a_mask = was_given_minus_inf and not output_counts.minus_inf
    if output_counts.plus_inf and not was_given_plus_inf and not negates_a_mask:
        was_asked_for = any(counts.has_inf for counts in plain_inputs)  # as in `masked_fill(x, mask, inf)`
        return CallEffect("suspect" if was_asked_for else "made", symptom)
    if infinite_input := describe_infinite_input(input_tensors):
        negates_inf = output_counts.plus_inf > 0 and not was_given_plus_inf
        effect = CallEffect("passed on", infinite_input, is_from_inf=True, negates_inf=negates_inf)
        has_larger_input = any(counts.has_inf and counts.total > 1 for counts in input_tensors.values())
        if output_counts.total == 1 and (has_larger_input or negates_inf):
            return effect._replace(infinite_loss=math.inf if output_counts.plus_inf else -math.inf)
        return effect
    # An additive mask has both zeros and -Inf, and nothing else.
    if output_counts.is_additive_mask or _has_mask_value([*plain_inputs, *input_tensors.values()], output_dtype):
        return CallEffect("mask", symptom)
    return CallEffect("suspect", symptom)


def _has_mask_value(inputs: list[NonFiniteCounts], output_dtype: str) -> bool:
    """Return whether an input has -Inf, or a hugely negative fill value that may overflow in the output's dtype.

    That happens when two masks are added, and when a mask is cast to a narrower dtype.
    """
    largest = DTYPES[output_dtype].max
    return any(counts.minus_inf or counts.mask_value <= -largest / 2 for counts in inputs)


def describe_infinite_input(input_tensors: CountsByName) -> str:
    """Describe the first input with +Inf, or else with -Inf. Return an empty text if there is none."""
    names = [name for name, counts in input_tensors.items() if counts.plus_inf]
    names += [name for name, counts in input_tensors.items() if counts.minus_inf]
    return f"{names[0]} has {input_tensors[names[0]]}" if names else ""
