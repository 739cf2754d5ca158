"""The family `repeat`: many calls, new values in the same buffers, old results looked at again, other calls between.

A `StressedCall` is a recorded call with what is known about it, and its `base` is a small version of that call. A
variant is a copy of the call with other sizes, layouts or values. A `VariantToTry` is a variant to judge the kernel on,
with the function that makes the calls. Most attempts here also make an *other call*, which is not judged. An attempt's
`description` is text for the report: if the attempt fails, the reason says that the fault "needs" this.
`call.valid_inputs` sorts the inputs into floats, indices and masks, and makes values that the op can accept.
`call.runner` runs variants on the reference or the kernel. `call.why_values_are_fixed` is empty, or says why the call's
sizes and values cannot be
changed.

A *family* is one kind of change that `optrace stress` tries. An attempt's fourth argument, if it has one, makes the
other call from the judged one. `can_shrink=False` says that a failure is not to be retried at smaller sizes.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
from numpy.random import Generator

from optrace.diagnose.stress.attempt import Attempts, VariantToTry
from optrace.diagnose.stress.families.layout import layout_attempts
from optrace.diagnose.stress.families.scalars import scalar_attempts
from optrace.diagnose.stress.jobs.sequences import (
    judge_after_later_calls,
    judge_around_other_call,
    judge_in_same_buffers,
    judge_many_calls,
)
from optrace.diagnose.stress.stressed_call import StressedCall
from optrace.diagnose.stress.valid_inputs.arrays import shuffled
from optrace.diagnose.variants.variant import Variant

_FEW_CALLS = 12
_MANY_CALLS = 300  # A counter of 8 bits overflows within these.
_LATER_CALLS = (1, 9)  # A kernel may hand out a few buffers in turn.
_MOST_INPUTS = 6
_MOST_CALLS_OF_OTHER_FAMILY = 8
_IN_SAME_BUFFERS = "an earlier call with other values in {}, in the same buffers"


def attempts(call: StressedCall, generator: Generator) -> Attempts:
    """Yield sequences of calls."""
    base = call.small_variant
    names = _varying_inputs(call)
    with_other_values = partial(_with_other_values, call, names, int(generator.integers(2**32)))
    yield VariantToTry(base, "repeated calls", partial(judge_many_calls, count=_FEW_CALLS))
    if names:
        # A kernel that remembers its first result is right for the base. So other values are judged too or, if they
        # cannot be, they come first in a new process.
        if call.why_values_are_fixed:
            call.runner.job_runner.restart()  # The next call runs in a new worker.
        for variant in [base] if call.why_values_are_fixed else [with_other_values(base), base]:
            yield VariantToTry(variant, _IN_SAME_BUFFERS.format("its inputs"), judge_in_same_buffers, with_other_values)
        for count in _LATER_CALLS:
            description = "a look at its result after a later call with other values"
            yield VariantToTry(base, description, partial(judge_after_later_calls, count=count), with_other_values)
    # `judge_in_same_buffers` makes the other call, writes the variant's values into the same tensors, and calls again.
    for name in names[:_MOST_INPUTS] if len(names) > 1 else ():
        make_other_call = partial(_with_other_values, call, [name], int(generator.integers(2**32)))
        yield VariantToTry(base, _IN_SAME_BUFFERS.format(name), judge_in_same_buffers, make_other_call)
    for words, other in _other_calls(call, generator):
        yield _alternating(other, base, f"{words}, in turn with the recorded call")
        yield _alternating(base, other, f"a call with {words} in between")
    yield VariantToTry(base, "many repeated calls", partial(judge_many_calls, count=_MANY_CALLS), can_shrink=False)


def _varying_inputs(call: StressedCall) -> list[str]:
    """Return the inputs that can be given other values."""
    valid_inputs = call.valid_inputs
    if call.why_values_are_fixed:
        return list(valid_inputs.floats)
    # `non_index_integers` are integers that are no indices. `unchangeable_inputs` inputs must keep their values.
    return [
        *valid_inputs.floats,
        *valid_inputs.non_index_integers,
        *valid_inputs.masks,
        *sorted(valid_inputs.indices.keys() - valid_inputs.unchangeable_inputs),
    ]


def _with_other_values(call: StressedCall, names: list[str], seed: int, variant: Variant) -> Variant:
    """Return the variant with other values in these inputs, and with the same plain arguments."""
    valid_inputs, generator = call.valid_inputs, np.random.default_rng(seed)
    # `make_valid` changes floats into ones that the op can accept in that input.
    for name in names:
        old = variant.values[name]
        if (
            name in valid_inputs.floats and call.why_values_are_fixed
        ):  # Nothing can tell whether bolder changes are valid.
            variant = variant.with_values({name: valid_inputs.floats[name].make_valid(old * old.dtype.type(0.5))})
        elif name in valid_inputs.floats:
            variant = variant.with_values({name: valid_inputs.floats[name].draw_other(old, generator)})
        elif name not in valid_inputs.indices:
            variant = variant.with_values({name: shuffled(old, generator)})
    if not valid_inputs.indices.keys().isdisjoint(names):
        redrawn = valid_inputs.with_new_indices(variant, generator, {})
        if (
            redrawn and redrawn.integer_arguments == variant.integer_arguments
        ):  # The integer arguments have stayed the same.
            return redrawn
    return variant


def _alternating(judged: Variant, other: Variant, description: str) -> VariantToTry:
    """Return an attempt that makes the two calls in turn, twice, and judges one of them both times."""
    return VariantToTry(judged, description, judge_around_other_call, lambda _: other, can_shrink=False)


def _other_calls(call: StressedCall, generator: Generator) -> Iterator[tuple[str, Variant]]:
    """Yield calls that differ from the base in something that a kernel may have left out of a cache's key."""
    # A dimension is a set of sizes that change together, and its length is their common value. `rounded` gives a
    # length that it can have, and `variant_with_lengths` gives the base with new lengths, or None if it cannot have
    # them.
    lengths = call.lengths_in(call.small_variant)
    for dimension, length in lengths.items():
        for words, other_length in (
            ("a larger size", 2 * length),
            ("a smaller size", length // 2),
            ("an odd size", length - 3),
        ):
            new_lengths = {dimension: dimension.round_up_length(max(other_length, 1))}
            if new_lengths[dimension] != length and (variant := call.variant_with_lengths(new_lengths, generator)):
                yield words, variant
    if len(lengths) > 1:  # The number of elements may then be the same.
        first, second, *_ = sorted(lengths, key=lambda dimension: -lengths[dimension])
        swapped = {first: first.round_up_length(lengths[second]), second: second.round_up_length(lengths[first])}
        if variant := call.variant_with_lengths(swapped, generator):
            yield "two sizes swapped", variant
    if not call.why_values_are_fixed:
        yield from _calls_of_other_family(scalar_attempts(call, generator))
    if call.runner.setup.framework_has_strides:  # The framework's tensors have strides, which those of JAX do not.
        yield from _calls_of_other_family(layout_attempts(call, call.small_variant))


def _calls_of_other_family(attempts: Attempts) -> Iterator[tuple[str, Variant]]:
    """Return the texts and variants of another family's first attempts, without those whose result may have NaN."""
    usable = (attempt for attempt in attempts if attempt and attempt.where_nan_is_valid == "nowhere")
    return ((attempt.description, attempt.variant) for attempt in islice(usable, _MOST_CALLS_OF_OTHER_FAMILY))
