"""The stress test `repeat`: sequences of calls, which show whether a kernel keeps state from one call to the next.

A *variant* is a copy of a recorded call with other sizes, layouts or values. An *attempt* (`VariantToTry`) is a variant
to judge the kernel on, with a text for the report, and a `judge_...` function that makes the sequence of calls. Most
sequences also have an *other call*, which is not judged. The attempt's `make_other_call` derives it from the judged
variant.

`call` is the recorded call with what is known about it, such as which inputs are valid. `call.small_variant` is a small
variant on which the kernel passes. Here it is called `base`, since the attempts are derived from it.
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
_COUNTS_OF_LATER_CALLS = (1, 9)  # A kernel may hand out a few buffers in turn.
_MOST_INPUTS = 6
_MOST_VARIANTS_OF_ONE_SOURCE = 8
_IN_SAME_BUFFERS = "an earlier call with other values in {}, in the same buffers"


def attempts(call: StressedCall, generator: Generator) -> Attempts:
    """Yield sequences of calls."""
    base = call.small_variant
    names = _varying_inputs(call)
    with_other_values = partial(_with_other_values, call, names, int(generator.integers(2**32)))
    yield VariantToTry(base, "repeated calls", partial(judge_many_calls, count=_FEW_CALLS))
    if names:
        # A kernel that always returns its first result is right for `base`, so a variant with other values is judged
        # too. If other values cannot be judged, they are instead given to the kernel first, in a new process.
        if call.why_values_are_fixed:
            call.runner.job_runner.restart()  # The next call runs in a new worker.
        for variant in [base] if call.why_values_are_fixed else [with_other_values(base), base]:
            yield VariantToTry(
                variant, _IN_SAME_BUFFERS.format("its inputs"), judge_in_same_buffers, make_other_call=with_other_values
            )
        for count in _COUNTS_OF_LATER_CALLS:
            description = "a look at its result after a later call with other values"
            yield VariantToTry(
                base, description, partial(judge_after_later_calls, count=count), make_other_call=with_other_values
            )
    # `judge_in_same_buffers` makes the other call, writes the variant's values into the same tensors, and calls again.
    for name in names[:_MOST_INPUTS] if len(names) > 1 else ():
        make_other_call = partial(_with_other_values, call, [name], int(generator.integers(2**32)))
        yield VariantToTry(base, _IN_SAME_BUFFERS.format(name), judge_in_same_buffers, make_other_call)
    for words, other in _other_calls(call, generator):
        yield _alternating(other, base, f"{words}, in turn with the recorded call")
        yield _alternating(base, other, f"a call with {words} in between")
    # `can_shrink=False` says that a failure is not tried again at smaller sizes.
    yield VariantToTry(base, "many repeated calls", partial(judge_many_calls, count=_MANY_CALLS), can_shrink=False)


def _varying_inputs(call: StressedCall) -> list[str]:
    """Return the inputs that can be given other values."""
    valid_inputs = call.valid_inputs
    if call.why_values_are_fixed:
        return list(valid_inputs.floats)
    return [
        *valid_inputs.floats,
        *valid_inputs.non_index_integers,
        *valid_inputs.masks,
        *sorted(valid_inputs.indices.keys() - valid_inputs.unchangeable_inputs),
    ]


def _with_other_values(call: StressedCall, names: list[str], seed: int, variant: Variant) -> Variant:
    """Return the variant with other values in these inputs. Its arguments that are no tensors stay the same."""
    valid_inputs, generator = call.valid_inputs, np.random.default_rng(seed)
    for name in names:
        old = variant.values[name]
        if name in valid_inputs.floats and call.why_values_are_fixed:
            # The values are only halved, since nothing can tell whether a larger change would be valid.
            variant = variant.with_values({name: valid_inputs.floats[name].make_valid(old * old.dtype.type(0.5))})
        elif name in valid_inputs.floats:
            variant = variant.with_values({name: valid_inputs.floats[name].draw_other(old, generator)})
        elif name not in valid_inputs.indices:
            variant = variant.with_values({name: shuffled(old, generator)})
    if not valid_inputs.indices.keys().isdisjoint(names):
        redrawn = valid_inputs.with_new_indices(variant, generator, styles={})
        if redrawn and redrawn.integer_arguments == variant.integer_arguments:
            return redrawn
    return variant


def _alternating(judged: Variant, other: Variant, description: str) -> VariantToTry:
    """Return an attempt that makes the two calls in turn, twice, and judges one of them both times."""
    return VariantToTry(judged, description, judge_around_other_call, make_other_call=lambda _: other, can_shrink=False)


def _other_calls(call: StressedCall, generator: Generator) -> Iterator[tuple[str, Variant]]:
    """Yield variants that differ from `base` in something that a kernel may have left out of the key of a cache.

    Each comes with words that describe the difference.
    """
    # A *dimension* is a set of sizes that have to change together, and its *length* is their common value.
    # `variant_with_lengths` returns `base` with new lengths, or None if it cannot have them.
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
    if len(lengths) > 1:  # Swapping two lengths may leave the number of elements the same.
        first, second, *_ = sorted(lengths, key=lambda dimension: -lengths[dimension])
        swapped = {first: first.round_up_length(lengths[second]), second: second.round_up_length(lengths[first])}
        if variant := call.variant_with_lengths(swapped, generator):
            yield "two sizes swapped", variant
    if not call.why_values_are_fixed:
        yield from _first_variants_of(scalar_attempts(call, generator))
    if call.runner.setup.framework_has_strides:
        yield from _first_variants_of(layout_attempts(call, call.small_variant))


def _first_variants_of(attempts: Attempts) -> Iterator[tuple[str, Variant]]:
    """Return the texts and variants of the first few attempts, leaving out those whose result may have NaN."""
    usable = (attempt for attempt in attempts if attempt and attempt.where_nan_is_valid == "nowhere")
    return ((attempt.what_is_unusual, attempt.variant) for attempt in islice(usable, _MOST_VARIANTS_OF_ONE_SOURCE))
