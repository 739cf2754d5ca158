"""Calls whose positions lie past the end of an axis, for an op that wraps them around, as a ring buffer or `roll` does.

A *variant* is a copy of a recorded call with other sizes, layouts or values. An *attempt* (`VariantToTry`) is a variant
to judge the kernel on. A generator of attempts yields None after a step that gave no attempt, so that other generators
get a turn.

Other attempts keep each integer within the sizes that it fitted in. Here an integer goes beyond them, but only if the
op's trusted reference shows that it wraps around: adding the axis's length changes nothing, although adding 1 more
does. One *turn* adds that length once. `call` is the recorded call with what is known about it, such as which inputs
are valid.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from optrace.diagnose.stress.attempt import Attempts, VariantToTry
from optrace.diagnose.stress.stressed_call import StressedCall
from optrace.diagnose.variants.sizes import IntArgumentPath, name_of_argument
from optrace.diagnose.variants.variant import Variant

_MOST_INPUTS = 8
_MOST_LENGTHS = 3
_TURNS = (1, 5)  # A kernel that subtracts the length once is right after one turn.


def wraparound_attempts(call: StressedCall, variant: Variant) -> Attempts:
    """Yield the variant with whole turns added to each input of positions, and to each integer argument."""
    # A reference that has crashed does not check its arguments, and must not get a position that is out of range.
    if variant.record.random or call.runner.has_reference_crashed:
        return
    axis_lengths = sorted({length for shape in variant.shapes.values() for length in shape if length > 2})
    for name, highest, moved_by in list(_positions_in(call, variant))[:_MOST_INPUTS]:
        for length in [length for length in axis_lengths if length > highest][:_MOST_LENGTHS]:
            if _wraps_around(call, moved_by, length):
                for turns in _TURNS:
                    description = f"{name} past {length - 1:,}, where the reference wraps around"
                    # A failure is not tried again at smaller sizes, since a turn would have another length there.
                    yield VariantToTry(moved_by(turns * length), description, can_shrink=False)
                break
        yield None


def _positions_in(call: StressedCall, variant: Variant) -> Iterator[tuple[str, int, Callable[[int], Variant]]]:
    """Yield the name and the highest value of each integer input or argument that may hold positions.

    With them comes a function that takes a number, and returns the variant with that number added to the positions.
    """
    valid_inputs = call.valid_inputs
    for name, indices in valid_inputs.indices.items():
        # If a bound is confirmed, the reference has refused an index past it. An input with `segmented_sizes` has
        # offsets or counts.
        if not (indices.is_bound_confirmed or indices.segmented_sizes) and variant.values[name].size:
            yield name, int(variant.values[name].max()), partial(_with_moved_indices, variant, name)
    # These arguments are sizes, or follow from the rest of the call, so they cannot change alone.
    fixed = {*valid_inputs.sizes_in_dimensions, *valid_inputs.arguments.computed_arguments}
    for argument, value in variant.integer_arguments.items():
        if value >= 0 and argument not in fixed and argument not in call.ints_ignored_by_reference:
            name = name_of_argument(variant.record, argument.path)
            yield name, value, partial(_with_moved_argument, variant, argument)


def _with_moved_indices(variant: Variant, name: str, distance: int) -> Variant:
    indices = variant.values[name]
    return variant.with_values({name: np.where(indices < 0, indices, indices + distance).astype(indices.dtype)})


def _with_moved_argument(variant: Variant, argument: IntArgumentPath, distance: int) -> Variant:
    return variant.with_sizes({argument: variant.integer_arguments[argument] + distance})


def _wraps_around(call: StressedCall, moved_by: Callable[[int], Variant], length: int) -> bool:
    """Return whether the reference's answer is the same after whole turns of this length, and different in between."""
    # The answer is None if the reference refuses the call, or gives a result that is not finite or has another form.
    usual = call.runner.valid_reference_answer(moved_by(0))
    if usual is None:
        return False
    for turns in _TURNS:
        answer = call.runner.reference_answer(moved_by(turns * length))
        if answer is None or not answer.has_same_values(usual):
            return False
    # This is past the end too. An op that stops at a limit, and does not wrap, gives the usual answer here as well.
    in_between = call.runner.reference_answer(moved_by(length + 1))
    return in_between is not None and not in_between.has_same_values(usual)
