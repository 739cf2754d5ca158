"""Asking the reference whether a call's indices may repeat.

They may if the op then has one right answer. A gather has one, and so does a scatter that adds. A scatter that
overwrites has none, because any of the writes may be the last. To tell these ops apart, the trusted reference is run
twice with equal indices: once with the elements that belong to them in order, and once with those elements reversed.

A *variant* is a copy of a recorded call with other sizes, layouts or values. `runner.reference_answer` returns the
reference's outputs for a variant, or None if the reference refuses it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations

import numpy as np

from optrace.diagnose.stress.jobs.asking import ReferenceAnswer
from optrace.diagnose.stress.valid_inputs.arrays import are_close
from optrace.diagnose.stress.valid_inputs.call import ValidInputs
from optrace.diagnose.stress.variant_runner import VariantRunner
from optrace.diagnose.variants.sizes import SizeLocation, TensorAxis
from optrace.diagnose.variants.ties import TiedSizes
from optrace.diagnose.variants.variant import Variant
from optrace.model.elements import Array


@dataclass
class RepeatStudy:
    """Finds out which inputs may have repeated indices. `sample` is a small version of the call, with random floats."""

    valid_inputs: ValidInputs  # Its `indices` has what is known about each input of indices, by name.
    sample: Variant
    ties: Sequence[TiedSizes]  # the sets of sizes that change together
    runner: VariantRunner

    def run(self) -> None:
        """Write what the reference shows into `valid_inputs`."""
        for name in self._index_inputs:
            indices = self.valid_inputs.indices[name]
            # `never_repeats` is set if the op's recorded calls show that its callers avoid repeats.
            if not indices.never_repeats:
                indices.may_repeat = self._has_one_answer_if_equal(self.valid_inputs.inputs_equal_to(name))
        # These are inputs of the same shape, or nearly so, whose elements may belong together.
        for pair in self.valid_inputs.related_index_tensors():
            self._study_pair(pair)
        for name in self._index_inputs:
            if self._is_scatter(name):
                self._study_scatter(name)

    @property
    def _index_inputs(self) -> list[str]:
        """The names of the inputs with indices, except for offsets and counts that split a size into segments."""
        return [name for name, indices in self.valid_inputs.indices.items() if not indices.segmented_sizes]

    def _study_pair(self, pair: tuple[str, str]) -> None:
        """Limit how two inputs of indices may be changed, if their values may depend on each other."""
        first, second = (self.valid_inputs.indices[name] for name in pair)
        # If the reference has not shown that either input points into an axis, they may be the starts and ends of
        # ranges. Inputs with `segmented_sizes` are offsets or counts.
        if not (first.is_bound_confirmed or second.is_bound_confirmed):
            self.valid_inputs.unchangeable_inputs.update(pair)
        elif not (first.segmented_sizes or second.segmented_sizes or self._has_one_answer_if_equal(pair)):
            # They may be the coordinates of places that are written. If one input had no repeats, no place
            # was written twice, so that input must stay without repeats.
            first.may_repeat &= not first.was_recorded_distinct
            second.may_repeat &= not second.was_recorded_distinct
            if not (first.was_recorded_distinct or second.was_recorded_distinct):
                self.valid_inputs.unchangeable_inputs.update(pair)

    def _is_scatter(self, name: str) -> bool:
        """Return whether the input says where in an output the op writes."""
        values = self.sample.values[name]
        targets = np.unique(values[values >= 0]).tolist()
        if len(targets) < 2:
            return False
        names = self.valid_inputs.inputs_equal_to(name)
        low, high = (self.runner.reference_answer(self._with_one_index_in(names, targets[end])) for end in (0, -1))
        if low is None or high is None:
            return False
        return any(
            _differ_only_at({targets[0], targets[-1]}, output, high.outputs.get(output_name, output))
            for output_name, output in low.outputs.items()
        )

    def _study_scatter(self, name: str) -> None:
        """Let a scatter's indices repeat if its result does not depend on their order, even if no recorded ones did."""
        indices = self.valid_inputs.indices[name]
        if all(self._is_independent_of_order(name, variant) for variant in self._with_collisions(name)):
            indices.allow_any_repeats()
        elif indices.was_recorded_distinct:
            indices.may_repeat = False

    def _with_collisions(self, name: str) -> Iterator[Variant]:
        """Yield variants in which a scatter by this input writes to the same place many times."""
        valid_inputs, sample_values = self.valid_inputs, self.sample.values
        # All inputs of indices are filled, so that no other input sends the writes to different places.
        colliding = self._with_one_index_in(self._index_inputs)
        yield colliding
        # The other integers may be what is written. They must then differ, or any order gives the same result.
        others = {*self._index_inputs, *valid_inputs.non_index_integers, *valid_inputs.masks}
        others.difference_update(valid_inputs.inputs_equal_to(name))
        if others:
            yield colliding.with_values({other: _in_two_halves(sample_values[other]) for other in others})
        # An op may write each index's position, as in inverting a permutation. That shows only with unequal indices.
        # But reversing unequal indices makes them unsorted, so this is left out if they were sorted and the op has
        # floats.
        if not (valid_inputs.indices[name].is_sorted and valid_inputs.floats):
            values = colliding.values[name].copy()
            values.flat[0] = sample_values[name][sample_values[name] >= 0].min()
            yield colliding.with_values({name: values})

    def _with_one_index_in(self, names: Iterable[str], index: int | None = None) -> Variant:
        """Return the sample with each of these inputs filled with `index`, or with its own maximum if that is None."""
        values = self.sample.values
        return self.sample.with_values(
            {name: np.full_like(values[name], values[name].max() if index is None else index) for name in names}
        )

    def _has_one_answer_if_equal(self, names: Sequence[str]) -> bool:
        """Return whether the op has one right answer when each of these inputs repeats a single index."""
        return self._is_independent_of_order(names[0], self._with_one_index_in(names))

    def _is_independent_of_order(self, name: str, variant: Variant) -> bool:
        """Return whether the reference's result stays the same when the input is reversed along each of its axes."""
        answer = self.runner.reference_answer(variant)
        axes = [TensorAxis(name, dim) for dim, length in enumerate(variant.shapes[name]) if length > 1]
        if answer is None or not axes:
            return False
        return all(self._keeps_answer_if_reversed(variant, axis, answer) for axis in axes)

    def _keeps_answer_if_reversed(self, variant: Variant, axis: TensorAxis, answer: ReferenceAnswer) -> bool:
        """Return whether the answer stays the same when this axis is reversed, together with its related axes.

        It is not known which axes are related, so each guess from `_reversals` is tried, and one success is enough.
        """
        length = variant.shapes[axis.tensor][axis.dim]
        answers = map(self.runner.reference_answer, self._reversals(variant, axis, length))
        return any(other is not None and _is_same_but_for_order(answer, other, length) for other in answers)

    def _reversals(self, variant: Variant, axis: TensorAxis, length: int) -> Iterator[Variant]:
        """Yield the variant reversed along this axis and those that change with it, then along all of that length."""
        same_length = tuple(size for size, value in variant.sizes.items() if value == length)
        tied_sizes = next((tie.equal_sizes for tie in self.ties if axis in tie.equal_sizes), same_length)
        # If the indices point into an axis of the same length, that axis may be among the reversed ones. The indices
        # must then be counted from its end.
        into_same_length = [
            name for name in self._index_inputs if self.valid_inputs.indices[name].largest_in(variant) == length - 1
        ]
        for sizes in dict.fromkeys([frozenset(tied_sizes), frozenset(same_length)]):
            reversed_variant = _reversed_along(variant, sizes)
            yield reversed_variant
            if into_same_length:
                values = reversed_variant.values
                yield reversed_variant.with_values(
                    {name: _counted_from_end(values[name], length) for name in into_same_length}
                )


def _in_two_halves(values: Array) -> Array:
    """Return an array like this one, with its lowest value in the first half and its highest in the second.

    If all its values are equal, the halves have 0 and 1.
    """
    distinct = np.unique(values)
    low, high = (distinct[0], distinct[-1]) if distinct.size > 1 else (0, 1)
    is_in_second_half = np.arange(values.size).reshape(values.shape) >= values.size / 2
    return np.where(is_in_second_half, high, low).astype(values.dtype)


def _reversed_along(variant: Variant, sizes: Iterable[SizeLocation]) -> Variant:
    for size in sizes:
        if isinstance(size, TensorAxis) and size.tensor in variant.values:
            variant = variant.with_values({size.tensor: np.flip(variant.values[size.tensor], size.dim)})
    return variant


def _counted_from_end(indices: Array, length: int) -> Array:
    """Return the indices for a reversed axis of this length. Negative ones, which are padding, stay."""
    return np.where(indices < 0, indices, length - 1 - indices).astype(indices.dtype)


def _differ_only_at(positions: set[int], first: Array, second: Array) -> bool:
    """Return whether two arrays differ, and have an axis along which all their differences are at these positions."""
    if first.shape != second.shape or not first.ndim:
        return False
    return any(
        length > len(positions) and coordinates.size and set(np.unique(coordinates).tolist()) <= positions
        for length, coordinates in zip(first.shape, np.nonzero(first != second), strict=True)
    )


def _is_same_but_for_order(first: ReferenceAnswer, second: ReferenceAnswer, length: int) -> bool:
    """Return whether each output is the same in both answers, or is reversed along some axes of this length."""
    if first.outputs.keys() != second.outputs.keys():
        return False
    for name, array in first.outputs.items():
        axes = [dim for dim, size in enumerate(array.shape) if size == length]
        choices = chain.from_iterable(combinations(axes, count) for count in range(len(axes) + 1))
        if not any(are_close(np.flip(array, choice), second.outputs[name]) for choice in choices):
            return False
    return True
