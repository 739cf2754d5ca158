"""Finding a call's dimensions: the ties that may change, each with the step by which it may.

A *size* is one axis of a tensor, or one integer argument. A *tie* is a set of equal sizes, its *members*, that have to
change together. A tie is *free* if it can change alone, and *bound* if unequal sizes, its *followers*, have to change
with it. A variant is a copy of the call with other sizes or values. Its *habits* are what the op may rely on in its
inputs.

Only the reference is asked. References are lenient: they broadcast, cut slices short, and ignore what is too much. So
sizes that were equal stay equal unless the reference clearly treats them apart.
A `VariantRunner` runs variants on the reference.
`valid_reference_answer` returns the reference's answer only if it is finite, and has the recorded dtypes and ranks.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import permutations

import numpy as np

from optrace.diagnose.stress.jobs.asking import ReferenceAnswer
from optrace.diagnose.stress.stressed_call import Dimension
from optrace.diagnose.stress.valid_inputs.call import ValidInputs
from optrace.diagnose.stress.variant_runner import VariantRunner
from optrace.diagnose.variants.sizes import LARGEST_AXIS_OR_MODE, IntArgumentPath, SizeLocation, TensorAxis
from optrace.diagnose.variants.ties import (
    EqualSizes,
    TiedSizes,
    can_change_alone,
    find_ties_with_followers,
    group_equal_sizes,
    guess_proportional_ties,
    split_into_ties,
)
from optrace.diagnose.variants.variant import Variant
from optrace.model.dtypes import DTYPES

SMALL_CALL = 1 << 15  # elements; a call up to this size costs little more than an empty one
_SMALL_LENGTHS = range(24, 513)
_MOST_LENGTHS_TRIED = 6


def divisors_of(length: int) -> list[int]:
    small = [divisor for divisor in range(1, int(length**0.5) + 1) if length % divisor == 0]
    return sorted({*small, *(length // divisor for divisor in small)})


def small_lengths_for(length: int, taken: Collection[int]) -> list[int]:
    """Return shorter lengths that are likely to suit the op. Those that no other size has come first."""
    divisors = [divisor for divisor in divisors_of(length) if divisor in _SMALL_LENGTHS][:_MOST_LENGTHS_TRIED]
    lengths = [short for short in dict.fromkeys([*divisors, 32, 48]) if short < length]
    return sorted(lengths, key=lambda short: (short > 64, short in taken))


@dataclass
class DimensionFinder:
    """Asks the reference which sizes of a recorded call can change."""

    valid_inputs: ValidInputs
    runner: VariantRunner

    def __post_init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._answers: dict[tuple[int, ...], ReferenceAnswer | None] = {}
        self.small = self._shrink_equal_sizes()  # The questions are asked about this variant, since they are many.

    def find(
        self, ignored_inputs: Collection[str], ints_ignored_by_reference: Collection[IntArgumentPath]
    ) -> list[Dimension]:
        """Return the dimensions, given the inputs and integer arguments that the reference does not use."""
        free: list[TiedSizes] = []
        bound: list[EqualSizes] = []
        for group in self._changeable_groups(ignored_inputs, ints_ignored_by_reference):
            is_ambiguous = any(isinstance(size, TensorAxis) and size.tensor in ignored_inputs for size in group)
            ties, bound_ties = self._ties_within(group, may_split=not (is_ambiguous or self._is_a_total(group)))
            free += ties
            bound += [tie.equal_sizes for tie in bound_ties]
        ties = [*free, *self._ties_with_dependents(bound, free), *self._batch_of_one(ints_ignored_by_reference)]
        recorded = self.valid_inputs.recorded_call
        return [Dimension(tie, tie.length_in(recorded), self._step_of(tie)) for tie in ties]

    def _ties_within(self, group: EqualSizes, may_split: bool) -> tuple[list[TiedSizes], list[TiedSizes]]:
        """Return the ties among equal sizes that can change, and then those that cannot unless other sizes follow."""
        parts = self._split(group) if may_split else [TiedSizes(group)]
        free = [part for part in parts if self._is_free(part)]
        bound_ties = [part for part in parts if part not in free]
        for shorter, longer in permutations(bound_ties) if len(bound_ties) == 2 else ():
            if self._reads_excess_of(longer):  # Keys may outnumber queries, for example.
                together = TiedSizes(shorter.equal_sizes, longer.equal_sizes, (Fraction(1),) * len(longer.equal_sizes))
                return [*free, together, longer], []
        if bound_ties and self._is_free(TiedSizes(group)):
            return [TiedSizes(group)], []
        return free, bound_ties

    def _groups(self) -> list[EqualSizes]:
        recorded = self.valid_inputs.recorded_call
        # Dependent arguments follow from the rest of the call. An integer up to `LARGEST_AXIS_OR_MODE` is more likely a
        # setting, such as an axis, than a size.
        dependent = self.valid_inputs.arguments.computed_arguments
        sizes = [
            size
            for size, value in recorded.sizes.items()
            if isinstance(size, TensorAxis) or (value > LARGEST_AXIS_OR_MODE and size not in dependent)
        ]
        return group_equal_sizes(recorded, sizes)

    def _changeable_groups(
        self, ignored_inputs: Collection[str], ints_ignored_by_reference: Collection[IntArgumentPath]
    ) -> Iterator[EqualSizes]:
        """Yield the groups of equal sizes, except those that only the kernel may know the meaning of."""
        recorded = self.valid_inputs.recorded_call
        ignored_values = _values_of_passed(ints_ignored_by_reference, recorded)
        for group in self._groups():
            value = recorded.sizes[group[0]]
            is_used = any(isinstance(size, TensorAxis) and size.tensor not in ignored_inputs for size in group)
            if is_used and not (value <= LARGEST_AXIS_OR_MODE and value in ignored_values):
                yield group

    def _shrink_equal_sizes(self) -> Variant:
        small = self.valid_inputs.recorded_call
        for group in self._groups():
            lengths = small_lengths_for(small.sizes[group[0]], small.sizes.values())
            for length in lengths if small.element_count > SMALL_CALL else []:
                shorter = self._derive(small.sizes | dict.fromkeys(group, length))
                if shorter and self.runner.valid_reference_answer(shorter):
                    small = shorter
                    break
        return small

    def _derive(self, sizes: Mapping[SizeLocation, int]) -> Variant | None:
        return self.valid_inputs.with_sizes(sizes, self._generator, is_only_for_reference=True)

    def _answer_at(self, sizes: Mapping[SizeLocation, int] | None) -> ReferenceAnswer | None:
        """Return the reference's answer at these sizes, if it gives one of the usual form."""
        if sizes is None:
            return None
        key = tuple(sizes.values())
        if key not in self._answers:
            self._answers[key] = self.runner.valid_reference_answer(self._derive(sizes))
        return self._answers[key]

    def _accepts(self, tie: TiedSizes, length: int) -> bool:
        return self._answer_at(tie.sizes_at(length, self.small.sizes)) is not None

    def _is_valid(self, variant: Variant) -> bool:
        """Return whether the reference takes a guess at a tie. One that crashes on a wrong guess is asked no more."""
        return not self.runner.has_reference_crashed and self._answer_at(variant.sizes) is not None

    def _is_free(self, tie: TiedSizes) -> bool:
        """Return whether the reference takes the tie both longer and shorter. One alone may be mere leniency."""
        length = tie.length_in(self.small)
        shorter = {divisors_of(length)[-2], length - 1}
        longer = (2 * length, length + 1)
        return any(self._accepts(tie, other) for other in sorted(shorter)) and any(
            self._accepts(tie, other) for other in longer
        )

    def _is_a_total(self, group: EqualSizes) -> bool:
        """Return whether offsets end at one of these sizes. Nothing shows at which, so they stay equal."""
        # An index input's `segmented_sizes` are the products of sizes at which its offsets end, or to which its counts
        # add up.
        segmented_sizes = [
            product for indices in self.valid_inputs.indices.values() for product in indices.segmented_sizes
        ]
        return any(factor in group for product in segmented_sizes for factor in product.factors)

    def _split(self, group: EqualSizes) -> list[TiedSizes]:
        """Return the ties within a group of equal sizes."""
        parts = [part for part in split_into_ties(group, self.small, self._is_valid) if part.equal_sizes]
        if len(parts) < 2 or self.runner.has_reference_crashed:
            return [TiedSizes(group)]
        return self._merge_hidden_from_results(self._merge_unchecked(parts))

    def _merge_unchecked(self, parts: list[TiedSizes]) -> list[TiedSizes]:
        """Join the ties that hold one axis of two equally shaped tensors, if the reference only fails to compare them.

        It then leaves the end of the longer tensor unread.
        """
        for first, second in permutations(parts, 2):
            are_alike = not self._places_of(first).isdisjoint(self._places_of(second))
            if are_alike and self._accepts(first, 2 * first.length_in(self.small)) and not self._reads_excess_of(first):
                others = [part for part in parts if part not in (first, second)]
                return self._merge_unchecked([*others, TiedSizes(first.equal_sizes + second.equal_sizes)])
        return parts

    def _places_of(self, tie: TiedSizes) -> set[tuple[tuple[int, ...], int]]:
        """Return the recorded shape and the axis of each of the tie's float tensors."""
        shapes = self.valid_inputs.recorded_call.shapes
        return {(shapes[name], dim) for name, dim in self._float_axes_of(tie)}

    def _float_axes_of(self, tie: TiedSizes) -> list[TensorAxis]:
        return [
            size for size in tie.equal_sizes if isinstance(size, TensorAxis) and size.tensor in self.valid_inputs.floats
        ]

    def _reads_excess_of(self, tie: TiedSizes) -> bool:
        """Return whether the reference reads to the end of the tie's tensors, if the tie grows alone."""
        sizes = tie.sizes_at(2 * tie.length_in(self.small), self.small.sizes)
        variant = self._derive(sizes) if sizes else None
        answer = self.runner.valid_reference_answer(variant)
        axes = self._float_axes_of(tie)
        if variant is None or answer is None or not axes:
            return False
        for name, _ in axes:
            values = variant.values[name].copy()
            values.flat[-1] = np.nan
            with_nan = self.runner.reference_answer(variant.with_values({name: values}))
            if with_nan is None or with_nan.has_same_values(answer):
                return False
        return True

    def _merge_hidden_from_results(self, parts: list[TiedSizes]) -> list[TiedSizes]:
        """Join the ties of different tensors that leave the results' shapes alone, as two caches' lengths do."""
        seen = [part for part in parts if self._changes_result_shapes(part)]
        merged: list[TiedSizes] = []
        for part in (part for part in parts if part not in seen):
            partners = [tie for tie in merged if _tensors_of(tie).isdisjoint(_tensors_of(part))]
            if partners:
                merged[merged.index(partners[0])] = TiedSizes(partners[0].equal_sizes + part.equal_sizes)
            else:
                merged.append(part)
        return seen + merged

    def _changes_result_shapes(self, tie: TiedSizes) -> bool:
        answers = [
            self._answer_at(tie.sizes_at(tie.length_in(self.small) * times, self.small.sizes)) for times in (1, 2)
        ]
        shapes = [answer.shapes if answer else None for answer in answers]
        return shapes[0] != shapes[1]

    def _ties_with_dependents(self, bound: list[EqualSizes], free: list[TiedSizes]) -> list[TiedSizes]:
        """Return ties for the sizes that can change only if unequal ones change too."""
        other_groups = bound + [tie.equal_sizes for tie in free]
        ties: list[TiedSizes] = []
        remaining = list(bound)
        for group in bound:
            if group in remaining:
                found = find_ties_with_followers(group, other_groups, self.small, self._is_valid)
                ties += [tie for tie in found if self._is_free(tie) and self._keeps_recorded_sizes(tie)]
                taken = {size for tie in ties for size in (*tie.equal_sizes, *tie.dependent_sizes)}
                remaining = [other for other in remaining if not taken.issuperset(other)]
        for tie in guess_proportional_ties(remaining, self.small):
            if can_change_alone(tie, self.small, self._is_valid, thorough=False) and self._is_free(tie):
                return [*ties, tie]
        return ties

    def _keeps_recorded_sizes(self, tie: TiedSizes) -> bool:
        """Return whether a tie with followers that fits the small variant fits the recorded call too."""
        recorded = self.valid_inputs.recorded_call
        sizes = tie.sizes_at(tie.length_in(recorded), self.small.sizes)
        return sizes is not None and all(sizes[size] == recorded.sizes[size] for size in tie.dependent_sizes)

    def _batch_of_one(self, ints_ignored_by_reference: Collection[IntArgumentPath]) -> list[TiedSizes]:
        """Return a tie for a first axis of size 1, if it is clearly a batch, and no input is broadcast along it."""
        recorded = self.valid_inputs.recorded_call
        names = [
            name
            for name, shape in recorded.shapes.items()
            if shape[:1] == (1,) and (len(shape) > 1 or name in self.valid_inputs.indices)
        ]
        float_shapes = {
            recorded.shapes[name] for name in names if DTYPES[recorded.layouts[name].dtype].is_float_or_complex
        }
        may_be_passed_too = 1 in _values_of_passed(ints_ignored_by_reference, recorded)
        # `immovable_tensors` are tensors that are packed into one buffer, so that they cannot be resized or moved.
        if len(float_shapes) != 1 or may_be_passed_too or not recorded.immovable_tensors.isdisjoint(names):
            return []
        tie = TiedSizes(tuple(TensorAxis(name, 0) for name in names))
        answer = self._answer_at(tie.sizes_at(3, self.small.sizes))
        return [tie] if answer and all(array.shape[:1] in ((3,), ()) for array in answer.results.values()) else []

    def _step_of(self, tie: TiedSizes) -> int:
        """Return the smallest divisor of the tie's length by which the reference lets it grow."""
        length = tie.length_in(self.small)
        common = int(np.gcd(length, tie.length_in(self.valid_inputs.recorded_call)))
        return next((step for step in divisors_of(common) if self._accepts(tie, length + step)), common)


def _tensors_of(tie: TiedSizes) -> set[str]:
    return {size.tensor for size in tie.equal_sizes if isinstance(size, TensorAxis)}


def _values_of_passed(arguments: Collection[IntArgumentPath], variant: Variant) -> set[int]:
    """Return the values of those integer arguments that the caller passed, and that are no defaults."""
    # `integer_arguments` are the integer arguments. Those under `params` were not passed by the caller.
    return {variant.integer_arguments[argument] for argument in arguments if argument.path[0] != "params"}
