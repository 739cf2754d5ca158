"""Finding out which sizes of a call can change, which of them have to change together, and by which steps.

A *size* is the length of one axis of a tensor, or the value of one integer argument. A *tie* (`TiedSizes`) is a set of
equal sizes that have to change together, and its *length* is their common value. A tie is *free* if it can change
alone. It is *bound* if unequal sizes, its *dependent sizes*, have to change with it. A `Dimension` is a tie that can
change, with the step by which its length can.

To find out, the op's trusted reference is run on *variants*: copies of the call with other sizes. References are
lenient: they broadcast, cut slices short, and ignore extra elements. So sizes that were equal stay equal, unless the
reference clearly treats them as separate. `valid_reference_answer` returns the reference's answer only if that is
finite and has the recorded dtypes and ranks.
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
    find_ties_with_dependent_sizes,
    group_equal_sizes,
    guess_proportional_ties,
    split_into_ties,
)
from optrace.diagnose.variants.variant import Variant
from optrace.model.dtypes import DTYPES

ELEMENTS_OF_A_SMALL_CALL = 1 << 15  # A call up to this size costs little more than an empty one.
_SMALL_LENGTHS = range(24, 513)
_MOST_LENGTHS_TRIED = 6


def divisors_of(length: int) -> list[int]:
    small = [divisor for divisor in range(1, int(length**0.5) + 1) if length % divisor == 0]
    return sorted({*small, *(length // divisor for divisor in small)})


def small_lengths_for(length: int, taken: Collection[int]) -> list[int]:
    """Return shorter lengths that are likely to suit the op. Those that are not `taken` by other sizes come first."""
    divisors = [divisor for divisor in divisors_of(length) if divisor in _SMALL_LENGTHS][:_MOST_LENGTHS_TRIED]
    lengths = [short for short in dict.fromkeys([*divisors, 32, 48]) if short < length]
    return sorted(lengths, key=lambda short: (short > 64, short in taken))


@dataclass
class DimensionFinder:
    """Asks the reference which sizes of a recorded call can change."""

    valid_inputs: ValidInputs  # draws valid inputs for the call at other sizes
    runner: VariantRunner  # runs variants on the reference

    def __post_init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._answers: dict[tuple[int, ...], ReferenceAnswer | None] = {}
        # The reference is run many times, so it is run on changed copies of this small variant.
        self.small_variant = self._shrink_equal_sizes()

    def find(
        self, ignored_inputs: Collection[str], ints_ignored_by_reference: Collection[IntArgumentPath]
    ) -> list[Dimension]:
        """Return the dimensions, given the inputs and integer arguments that the reference does not use."""
        free: list[TiedSizes] = []
        bound: list[EqualSizes] = []
        for group in self._changeable_groups(ignored_inputs, ints_ignored_by_reference):
            is_ambiguous = any(isinstance(size, TensorAxis) and size.tensor in ignored_inputs for size in group)
            ties, bound_ties = self._ties_within(
                group, may_split=not (is_ambiguous or self._is_split_into_segments(group))
            )
            free += ties
            bound += [tie.equal_sizes for tie in bound_ties]
        ties = [*free, *self._ties_with_dependents(bound, free), *self._batch_of_one(ints_ignored_by_reference)]
        recorded = self.valid_inputs.recorded_call
        return [Dimension(tie, tie.length_in(recorded), self._step_of(tie)) for tie in ties]

    def _ties_within(self, group: EqualSizes, may_split: bool) -> tuple[list[TiedSizes], list[TiedSizes]]:
        """Split a group of equal sizes into ties, if `may_split`. Return the free ties, and then the bound ones."""
        parts = self._split(group) if may_split else [TiedSizes(group)]
        free = [part for part in parts if self._is_free(part)]
        bound_ties = [part for part in parts if part not in free]
        for shorter, longer in permutations(bound_ties) if len(bound_ties) == 2 else ():
            # One tie may be allowed to be longer than the other, as the keys of attention may outnumber its queries.
            # The longer tie can then change alone, and it also changes along with the shorter one.
            if self._reads_extra_elements_of(longer):
                together = TiedSizes(shorter.equal_sizes, longer.equal_sizes, (Fraction(1),) * len(longer.equal_sizes))
                return [*free, together, longer], []
        if bound_ties and self._is_free(TiedSizes(group)):
            return [TiedSizes(group)], []
        return free, bound_ties

    def _groups_of_equal_sizes(self) -> list[EqualSizes]:
        """Return the groups of sizes that are equal in the recorded call."""
        recorded = self.valid_inputs.recorded_call
        # A computed argument follows from the rest of the call, so it cannot be chosen. An integer up to
        # `LARGEST_AXIS_OR_MODE` is more likely a setting, such as an axis, than a size.
        computed = self.valid_inputs.arguments.computed_arguments
        sizes = [
            size
            for size, value in recorded.sizes.items()
            if isinstance(size, TensorAxis) or (value > LARGEST_AXIS_OR_MODE and size not in computed)
        ]
        return group_equal_sizes(recorded, sizes)

    def _changeable_groups(
        self, ignored_inputs: Collection[str], ints_ignored_by_reference: Collection[IntArgumentPath]
    ) -> Iterator[EqualSizes]:
        """Yield the groups of equal sizes about which the reference can tell something.

        A group is left out if it belongs only to inputs that the reference ignores. It is also left out if its value is
        small and equals an argument that the reference ignores, since the kernel may need the two to stay equal.
        """
        recorded = self.valid_inputs.recorded_call
        ignored_values = _values_of_passed_arguments(ints_ignored_by_reference, recorded)
        for group in self._groups_of_equal_sizes():
            value = recorded.sizes[group[0]]
            is_used = any(isinstance(size, TensorAxis) and size.tensor not in ignored_inputs for size in group)
            if is_used and not (value <= LARGEST_AXIS_OR_MODE and value in ignored_values):
                yield group

    def _shrink_equal_sizes(self) -> Variant:
        """Return a small variant that the reference accepts. Sizes that were equal are still equal in it."""
        small = self.valid_inputs.recorded_call
        for group in self._groups_of_equal_sizes():
            lengths = small_lengths_for(small.sizes[group[0]], small.sizes.values())
            for length in lengths if small.element_count > ELEMENTS_OF_A_SMALL_CALL else []:
                shorter = self._variant_with_sizes(small.sizes | dict.fromkeys(group, length))
                if shorter and self.runner.valid_reference_answer(shorter):
                    small = shorter
                    break
        return small

    def _variant_with_sizes(self, sizes: Mapping[SizeLocation, int]) -> Variant | None:
        return self.valid_inputs.with_sizes(sizes, self._generator, is_only_for_reference=True)

    def _answer_at(self, sizes: Mapping[SizeLocation, int] | None) -> ReferenceAnswer | None:
        """Return the reference's answer at these sizes, or None if it gives no valid one. Answers are remembered."""
        if sizes is None:
            return None
        key = tuple(sizes.values())
        if key not in self._answers:
            self._answers[key] = self.runner.valid_reference_answer(self._variant_with_sizes(sizes))
        return self._answers[key]

    def _accepts(self, tie: TiedSizes, length: int) -> bool:
        return self._answer_at(tie.sizes_at(length, self.small_variant.sizes)) is not None

    def _is_valid(self, variant: Variant) -> bool:
        """Return whether the reference accepts the variant's sizes. Once the reference has crashed, this is False."""
        return not self.runner.has_reference_crashed and self._answer_at(variant.sizes) is not None

    def _is_free(self, tie: TiedSizes) -> bool:
        """Return whether the reference accepts the tie both longer and shorter.

        One of the two would not be enough, since a lenient reference may accept it wrongly.
        """
        length = tie.length_in(self.small_variant)
        shorter = {divisors_of(length)[-2], length - 1}
        longer = (2 * length, length + 1)
        accepts_shorter = any(self._accepts(tie, other) for other in sorted(shorter))
        return accepts_shorter and any(self._accepts(tie, other) for other in longer)

    def _is_split_into_segments(self, group: EqualSizes) -> bool:
        """Return whether an input's offsets end at one of these sizes, or its counts add up to one.

        Nothing shows which of the sizes that is, so they all have to stay equal.
        """
        # Each of these is a size, or a product of sizes, that some offsets or counts split into segments.
        segmented_sizes = [
            product for indices in self.valid_inputs.indices.values() for product in indices.segmented_sizes
        ]
        return any(factor in group for product in segmented_sizes for factor in product.factors)

    def _split(self, group: EqualSizes) -> list[TiedSizes]:
        """Return the ties within a group of equal sizes."""
        parts = [part for part in split_into_ties(group, self.small_variant, self._is_valid) if part.equal_sizes]
        if len(parts) < 2 or self.runner.has_reference_crashed:
            return [TiedSizes(group)]
        return self._merge_those_not_in_result_shapes(self._merge_unchecked(parts))

    def _merge_unchecked(self, parts: list[TiedSizes]) -> list[TiedSizes]:
        """Join the ties that seem separate only because the reference does not check that their sizes are equal.

        Such ties hold the same axis of two tensors of one shape. If one tensor is made longer, the reference accepts
        it, but leaves its extra elements unread.
        """
        for first, second in permutations(parts, 2):
            are_alike = not self._shapes_and_axes_of(first).isdisjoint(self._shapes_and_axes_of(second))
            if (
                are_alike
                and self._accepts(first, 2 * first.length_in(self.small_variant))
                and not self._reads_extra_elements_of(first)
            ):
                others = [part for part in parts if part not in (first, second)]
                return self._merge_unchecked([*others, TiedSizes(first.equal_sizes + second.equal_sizes)])
        return parts

    def _shapes_and_axes_of(self, tie: TiedSizes) -> set[tuple[tuple[int, ...], int]]:
        """Return the recorded shape and the axis of each of the tie's float tensors."""
        shapes = self.valid_inputs.recorded_call.shapes
        return {(shapes[name], dim) for name, dim in self._float_axes_of(tie)}

    def _float_axes_of(self, tie: TiedSizes) -> list[TensorAxis]:
        return [
            size for size in tie.equal_sizes if isinstance(size, TensorAxis) and size.tensor in self.valid_inputs.floats
        ]

    def _reads_extra_elements_of(self, tie: TiedSizes) -> bool:
        """Return whether the reference reads to the end of the tie's tensors, when only this tie is made longer."""
        sizes = tie.sizes_at(2 * tie.length_in(self.small_variant), self.small_variant.sizes)
        variant = self._variant_with_sizes(sizes) if sizes else None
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

    def _merge_those_not_in_result_shapes(self, parts: list[TiedSizes]) -> list[TiedSizes]:
        """Join the ties that do not affect the shapes of the results, if they belong to different tensors.

        The lengths of a key cache and of a value cache are an example.
        """
        affecting_results = [part for part in parts if self._changes_result_shapes(part)]
        merged: list[TiedSizes] = []
        for part in (part for part in parts if part not in affecting_results):
            partners = [tie for tie in merged if _tensors_of(tie).isdisjoint(_tensors_of(part))]
            if partners:
                merged[merged.index(partners[0])] = TiedSizes(partners[0].equal_sizes + part.equal_sizes)
            else:
                merged.append(part)
        return affecting_results + merged

    def _changes_result_shapes(self, tie: TiedSizes) -> bool:
        answers = [
            self._answer_at(tie.sizes_at(tie.length_in(self.small_variant) * times, self.small_variant.sizes))
            for times in (1, 2)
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
                found = find_ties_with_dependent_sizes(group, other_groups, self.small_variant, self._is_valid)
                ties += [tie for tie in found if self._is_free(tie) and self._keeps_recorded_sizes(tie)]
                taken = {size for tie in ties for size in (*tie.equal_sizes, *tie.dependent_sizes)}
                remaining = [other for other in remaining if not taken.issuperset(other)]
        for tie in guess_proportional_ties(remaining, self.small_variant):
            if can_change_alone(tie, self.small_variant, self._is_valid, thorough=False) and self._is_free(tie):
                return [*ties, tie]
        return ties

    def _keeps_recorded_sizes(self, tie: TiedSizes) -> bool:
        """Return whether a tie that was found in the small variant gives the recorded call's dependent sizes too."""
        recorded = self.valid_inputs.recorded_call
        sizes = tie.sizes_at(tie.length_in(recorded), self.small_variant.sizes)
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
        # If the reference ignores an argument that equals 1, that argument may tell the kernel the size of the batch.
        may_be_an_argument_too = 1 in _values_of_passed_arguments(ints_ignored_by_reference, recorded)
        # Immovable tensors are packed into one buffer, so they cannot be resized.
        if len(float_shapes) != 1 or may_be_an_argument_too or not recorded.immovable_tensors.isdisjoint(names):
            return []
        tie = TiedSizes(tuple(TensorAxis(name, 0) for name in names))
        answer = self._answer_at(tie.sizes_at(3, self.small_variant.sizes))
        return [tie] if answer and all(array.shape[:1] in ((3,), ()) for array in answer.results.values()) else []

    def _step_of(self, tie: TiedSizes) -> int:
        """Return the smallest divisor of the tie's length by which the reference lets it grow."""
        length = tie.length_in(self.small_variant)
        common = int(np.gcd(length, tie.length_in(self.valid_inputs.recorded_call)))
        return next((step for step in divisors_of(common) if self._accepts(tie, length + step)), common)


def _tensors_of(tie: TiedSizes) -> set[str]:
    return {size.tensor for size in tie.equal_sizes if isinstance(size, TensorAxis)}


def _values_of_passed_arguments(arguments: Collection[IntArgumentPath], variant: Variant) -> set[int]:
    """Return the values of these integer arguments, except those that the recorded caller did not pass."""
    # A path that starts with "params" leads to an extra value in the case file, which was no argument of the call.
    return {variant.integer_arguments[argument] for argument in arguments if argument.path[0] != "params"}
