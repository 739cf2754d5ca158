"""The stress test `ignored`: NaN in the elements that the reference does not read, such as a cache past its length.

The *reference* is the trusted function with which the kernel is compared. Elements count as unread if NaN in them, and
huge values of both signs, all leave the reference's answer as it was. A *box* is a range of positions along each axis
of a tensor.

A *variant* is a copy of a recorded call with other sizes, layouts or values. An *attempt* (`VariantToTry`) is a variant
to judge the kernel on. A generator of attempts yields None after a step that gave no attempt, so that other generators
get a turn. `base` is the variant from which attempts are derived, and on which the kernel passes. `call` is the
recorded call with what is known about it, such as which inputs are valid.
"""

from collections.abc import Iterator
from itertools import islice, product

import numpy as np
from numpy.random import Generator

from optrace.diagnose.stress.attempt import Attempts, NothingToTry, VariantToTry, round_robin
from optrace.diagnose.stress.jobs.asking import ReferenceAnswer, have_same_bits
from optrace.diagnose.stress.stressed_call import StressedCall
from optrace.diagnose.stress.valid_inputs.arrays import as_double
from optrace.diagnose.variants.variant import Variant
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array

_MOST_INPUTS = 8
_MOST_CORNERS = 8
_RANDOM_STARTS = 4
_MOST_BOXES = 4
_HUGE = 1e30


def attempts(call: StressedCall, generator: Generator) -> Attempts:
    """Yield the call with NaN wherever the reference reads nothing."""
    call.raise_if_values_are_fixed()
    has_found_any = False
    for base in _bases(call, generator):
        for attempt in _attempts_on(call, base, generator) if base else [None]:
            has_found_any |= attempt is not None
            yield attempt
    if not has_found_any:
        raise NothingToTry("no element was found that the reference ignores")


def _bases(call: StressedCall, generator: Generator) -> Iterator[Variant | None]:
    """Yield the variants in which to search for unread elements. None stands for one on which the kernel fails."""
    yield call.small_variant
    valid_inputs = call.valid_inputs
    # Indices, masks and integer arguments can decide which elements are read, so they are varied if there are any.
    if valid_inputs.indices or valid_inputs.masks or valid_inputs.recorded_call.integer_arguments:
        if valid_inputs.indices:
            shuffled = valid_inputs.with_new_indices(call.small_variant, generator, styles={})
            yield shuffled if shuffled and call.passes(shuffled) else None
        # The first of these variants has odd sizes.
        yield from islice(call.other_passing_variants(), 1)


def _attempts_on(call: StressedCall, base: Variant, generator: Generator) -> Attempts:
    # The answer has the reference's `results` and its `written_inputs`, which together are its `outputs`. It is None if
    # the reference refuses the call. The answers of an op that draws random numbers cannot be compared.
    answer = None if base.record.random else call.runner.reference_answer(base)
    if answer is None:
        return iter(())
    # A tensor with a `group` shares its memory with another, so it cannot be changed alone.
    names = [name for name in call.valid_inputs.floats if base.values[name].size and not base.tensors[name].group]
    can_hold_nan = [name for name in names if DTYPES[base.layouts[name].dtype].bits >= 8][:_MOST_INPUTS]
    return round_robin(_UnreadSearch(call, base, name, answer).attempts(generator) for name in can_hold_nan)


class _UnreadSearch:
    """Finds elements of one input that the reference does not read."""

    def __init__(self, call: StressedCall, base: Variant, name: str, answer: ReferenceAnswer) -> None:
        self._call = call
        self._base = base
        self._name = name
        self._answer = answer
        self._values = base.values[name]
        self._huge = min(_HUGE, DTYPES[base.layouts[name].dtype].max)

    def attempts(self, generator: Generator) -> Attempts:
        description = f"NaN in the elements of {self._name} that the reference does not read"
        for unread in self._find(generator):
            if unread is None:
                yield None
            else:
                # A NaN among the reference's outputs usually makes an attempt invalid. Here one may stay in an input.
                yield VariantToTry(self._filled(unread, np.nan), description, where_nan_is_valid="in inputs")

    def _filled(self, chosen: Array, value: float) -> Variant:
        """Return the variant with this value in the chosen elements."""
        values = self._values.copy()
        values[chosen] = value
        return self._base.with_values({self._name: values})

    def _find(self, generator: Generator) -> Iterator[Array | None]:
        """Yield sets of unread elements, as flags. None stands for a step of the search that found nothing."""
        for guess in self._guesses():
            is_unread = guess.any() and self._is_unread(guess)
            yield guess if is_unread else None
            if is_unread and guess.all():
                return
        unread = np.zeros(self._values.shape, bool)
        box_count = 0
        for start in self._starts(generator):
            if box_count < _MOST_BOXES and not unread[start] and (box := self._grow_box(start)) is not None:
                box_count += 1
                unread |= box
                yield box
            yield None
        if box_count > 1 and self._is_unread(unread):
            yield unread

    def _guesses(self) -> Iterator[Array]:
        """Yield sets of elements that may be unread: the whole input, its zeros, and wherever a mask has one value."""
        shape = self._values.shape
        yield np.ones(shape, bool)
        yield np.asarray(as_double(self._values) == 0)
        # The choices are the values that a mask may hold.
        for name, choices in self._call.valid_inputs.masks.items():
            mask = self._base.values[name]
            for added_axes in range(len(shape) - mask.ndim + 1):
                padded = mask.reshape(mask.shape + (1,) * added_axes)
                if all(size in (1, full) for size, full in zip(padded.shape[::-1], shape[::-1], strict=False)):
                    yield from (np.broadcast_to(padded == choice, shape) for choice in (choices[0], choices[-1]))

    def _starts(self, generator: Generator) -> Iterator[tuple[int, ...]]:
        """Yield the positions from which to grow boxes: corners, and a few others."""
        shape = self._values.shape
        corners = dict.fromkeys(product(*((size - 1, 0) for size in shape)))
        yield from islice(corners, _MOST_CORNERS)
        for _ in range(_RANDOM_STARTS * (1 + len(self._call.valid_inputs.indices))):
            yield tuple(int(generator.integers(size)) for size in shape)

    def _grow_box(self, start: tuple[int, ...]) -> Array | None:
        """Return a large box of unread elements around a position, or None if the element there is read."""
        box = [slice(position, position + 1) for position in start]
        if not self._is_unread(self._flags(box)):
            return None
        for axis in reversed(range(len(box))):
            whole = [*box[:axis], slice(0, self._values.shape[axis]), *box[axis + 1 :]]
            if self._keeps_answer(self._flags(whole), np.nan):
                box = whole
        for axis in reversed(range(len(box))):
            box = self._stretched(box, axis, to_end=False)
            box = self._stretched(box, axis, to_end=True)
        flags = self._flags(box)
        return flags if self._is_unread(flags) else None

    def _stretched(self, box: list[slice], axis: int, to_end: bool) -> list[slice]:
        """Return the box, stretched along an axis towards its start or its end as far as it stays unread."""

        def stretched_by(count: int) -> list[slice]:
            old = box[axis]
            new = slice(old.start, old.stop + count) if to_end else slice(old.start - count, old.stop)
            return [*box[:axis], new, *box[axis + 1 :]]

        fits = 0
        too_many = 1 + (self._values.shape[axis] - box[axis].stop if to_end else box[axis].start)
        while too_many - fits > 1:
            middle = (fits + too_many) // 2 if fits else 1
            if self._keeps_answer(self._flags(stretched_by(middle)), np.nan):
                fits = middle
            else:
                too_many = middle
        return stretched_by(fits)

    def _flags(self, box: list[slice]) -> Array:
        flags = np.zeros(self._values.shape, bool)
        flags[tuple(box)] = True
        return flags

    def _is_unread(self, chosen: Array) -> bool:
        return all(self._keeps_answer(chosen, value) for value in (np.nan, self._huge, -self._huge))

    def _keeps_answer(self, chosen: Array, value: float) -> bool:
        """Return whether this value in the chosen elements leaves the answer as it was, apart from those elements."""
        variant = self._filled(chosen, value)
        answer = self._call.runner.reference_answer(variant)
        if answer is None or answer.results.keys() != self._answer.results.keys():
            return False
        given = variant.values[self._name]
        usual_input = self._answer.written_inputs.get(self._name, self._values)
        expected_input = np.where(chosen & (usual_input == self._values), given, usual_input)
        for name, array in answer.outputs.items():
            usual = self._answer.outputs.get(name)
            is_the_input = name == self._name or (usual is not None and have_same_bits(usual, usual_input))
            allowed = [expected_input, usual_input] if is_the_input else [usual]
            if not any(other is not None and have_same_bits(array, other) for other in allowed):
                return False
        return True
