"""Making valid variants of a recorded call: copies with other sizes or values, which the op's callers could make too.

A variant is valid if it keeps the properties of the recorded inputs on which the op may rely, such as sorted indices. A
`SizeLocation` is an axis of a tensor, or an integer argument. Each input that the op reads is of one sort:

- *floats*, whose values may be drawn anew
- *indices*, which are integers that have to stay within the call's sizes, such as lengths and offsets
- *masks*, which have two values
- *non-index integers*, such as quantised weights
- *fixed* inputs, whose values cannot be made up. For other sizes, their recorded values are cut short or repeated
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from optrace.diagnose.stress.valid_inputs.arguments import IndexMeasure, ValidArguments
from optrace.diagnose.stress.valid_inputs.arrays import sample_of, stretched
from optrace.diagnose.stress.valid_inputs.bounds import size_products
from optrace.diagnose.stress.valid_inputs.evidence import EvidenceOfAllCalls
from optrace.diagnose.stress.valid_inputs.floats import ValidFloats, is_on_off_mask
from optrace.diagnose.stress.valid_inputs.indices import IndexStyle, ValidIndices, may_be_indices
from optrace.diagnose.variants.sizes import IntArgumentPath, SizeLocation
from optrace.diagnose.variants.ties import TiedSizes
from optrace.diagnose.variants.variant import Variant
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.model.record import Tensor
from optrace.runtime.memory import storage_groups
from optrace.store.case import Case


class ValidInputs:
    """Makes variants of a recorded call that its callers could have made too. `cases` are all the op's calls."""

    def __init__(self, recorded: Variant, cases: Sequence[Case]) -> None:
        self.recorded_call = recorded
        self._evidence = EvidenceOfAllCalls(recorded, cases)  # tells what all those calls have in common
        self.floats: dict[str, ValidFloats] = {}
        self.indices: dict[str, ValidIndices] = {}
        self.masks: dict[str, Array] = {}  # the values that each mask may hold
        self.non_index_integers: list[str] = []
        self.arithmetic_integers: set[str] = set()  # the non-index integers that may take any sign and size
        # These are the sizes that belong to a dimension: a set of sizes that can change, and have to change together.
        self.sizes_in_dimensions: set[SizeLocation] = set()
        self.unchangeable_inputs: set[str] = set()  # inputs that keep both their shapes and their values
        # These are the sizes, and products of sizes, that indices may have to stay within.
        self._products = size_products(recorded)
        for name in recorded.values:
            self._classify(name)
        # Some inputs of indices have the same values as an earlier input. This gives the name of that earlier input.
        self._original_by_copy = dict(self._equal_index_tensors())
        self._forbid_padding_in_tables()
        self.arguments = self._make_valid_arguments(ignored=())

    def _classify(self, name: str) -> None:
        """Note of which sort an input is. A fixed input is noted nowhere."""
        tensor, values = self.recorded_call.layouts[name], self.recorded_call.values[name]
        dtype = DTYPES[tensor.dtype]
        # The role "scratch" marks a workspace. Immovable tensors are packed into one buffer, so they cannot be resized.
        # `tensor.real` says that the op needs the tensor's recorded values.
        is_fixed = tensor.role == "scratch" or name in self.recorded_call.immovable_tensors or not values.size
        if is_fixed or (dtype.is_float_or_complex and tensor.real):
            return
        if dtype.kind == "bool":
            self.masks[name] = np.array([False, True])
        elif dtype.is_float_or_complex and is_on_off_mask(values):
            self.masks[name] = np.unique(sample_of(values))
        elif dtype.is_float_or_complex:
            has_unit_rows = self._evidence.has_unit_rows(name)
            # The first float input is taken for the op's main data.
            self.floats[name] = ValidFloats(tensor, values, is_main=not self.floats, has_unit_rows=has_unit_rows)
        else:
            self._classify_integers(name)

    def _classify_integers(self, name: str) -> None:
        indices = None
        if may_be_indices(self.recorded_call.values[name]):
            indices = ValidIndices(name, self.recorded_call, self._products, self._evidence)
        # Integers are indices only if they fit within some size of the call, which is then one of their `bounds`.
        if indices is not None and indices.bounds:
            self.indices[name] = indices
        else:
            self.non_index_integers.append(name)

    def _equal_index_tensors(self) -> Iterable[tuple[str, str]]:
        """Return the names of each input of indices that equals an earlier one, and of that earlier one."""
        values = self.recorded_call.values
        pairs = combinations(self.indices, 2)
        return ((second, first) for first, second in pairs if np.array_equal(values[first], values[second]))

    def _forbid_padding_in_tables(self) -> None:
        """Draw no padding in a table of indices, if another input may say how much of each of its rows is read.

        Padding is a negative index that stands for "no element". A `padding_index` of 0 means that there is none.
        """
        for name, indices in self.indices.items():
            if len(self.indices) > 1 and len(self.recorded_call.shapes[name]) > 1:
                indices.padding_index = 0

    def _make_valid_arguments(self, ignored: Collection[IntArgumentPath]) -> ValidArguments:
        # A measure is an input's largest index or, if it is sorted, its largest step from one index to the next. An
        # integer argument may have to equal that number.
        measures = [IndexMeasure(name, of_steps=indices.is_sorted) for name, indices in self.indices.items()]
        return ValidArguments(self.recorded_call, measures, ignored)

    def note_ignored(self, arguments: Collection[IntArgumentPath]) -> None:
        """Take note of the integer arguments on which the reference's result does not depend."""
        self.arguments = self._make_valid_arguments(arguments)

    def note_ties(self, ties: Iterable[TiedSizes]) -> None:
        """Take note of the dimensions. Each has equal sizes, and may have unequal ones that depend on them."""
        self.sizes_in_dimensions = {size for tie in ties for size in (*tie.equal_sizes, *tie.dependent_sizes)}

    def note_arithmetic_integers(self, name: str) -> None:
        """Take note of an integer input that the op only computes with."""
        self.arithmetic_integers.add(name)
        if self.indices.pop(name, None):
            self.non_index_integers.append(name)
            self._original_by_copy = dict(self._equal_index_tensors())
            self.arguments = self._make_valid_arguments(ignored=())

    def keep_values_of(self, name: str) -> None:
        """Make an input fixed, so that no new values are drawn for it."""
        self.floats.pop(name, None)
        self.masks.pop(name, None)
        if name in self.non_index_integers:
            self.non_index_integers.remove(name)
        if name in self.indices:
            self.unchangeable_inputs.add(name)

    def inputs_equal_to(self, name: str) -> list[str]:
        """Return the name of this input of indices, and then those of the others that always have the same values."""
        values = self.recorded_call.values
        others = [other for other in self.indices if other != name and np.array_equal(values[other], values[name])]
        return [name, *others]

    def related_index_tensors(self) -> Iterable[tuple[str, str]]:
        """Yield the pairs of inputs of indices that may belong together, as the starts and the ends of ranges do.

        The two have different values. They have the same shape, or are lists whose lengths differ by one.
        """
        shapes = self.recorded_call.shapes
        for first, second in combinations([name for name in self.indices if name not in self._original_by_copy], 2):
            are_lists = len(shapes[first]) == len(shapes[second]) == 1
            if shapes[first] == shapes[second] or (are_lists and abs(shapes[first][0] - shapes[second][0]) == 1):
                yield first, second

    def with_sizes(
        self, sizes: Mapping[SizeLocation, int], generator: Generator, is_only_for_reference: bool = False
    ) -> Variant | None:
        """Return the recorded call at these sizes, or None if it cannot be valid at them.

        With `is_only_for_reference`, the variant is used only to ask the op's trusted reference which sizes it accepts.
        No kernel runs it, so its indices may repeat.
        """
        variant = self.recorded_call.with_sizes(sizes)
        if variant.sizes == self.recorded_call.sizes:
            return self.recorded_call
        resized = [name for name, values in variant.values.items() if values.shape != variant.shapes[name]]
        if not self._allows_shapes_of(variant):
            return None
        values = {
            name: self._draw(name, variant.shapes[name], generator) for name in resized if name not in self.indices
        }
        changed_sizes = [size for size, value in variant.sizes.items() if value != self.recorded_call.sizes[size]]
        variant = _without_partial_overlaps(variant.with_values(values))
        return self.with_new_indices(
            variant, generator, styles={}, is_only_for_reference=is_only_for_reference, changed_sizes=changed_sizes
        )

    def with_new_indices(
        self,
        variant: Variant,
        generator: Generator,
        styles: Mapping[str, IndexStyle],
        is_only_for_reference: bool = False,
        changed_sizes: Collection[SizeLocation] = (),
    ) -> Variant | None:
        """Return the variant with all its indices drawn anew, or None if there are no valid indices for it.

        They are drawn evenly from their range, unless `styles` names another way for an input, such as "repeated". The
        integer arguments are then adjusted to fit, except for those among `changed_sizes`.
        """
        for name, indices in self.indices.items():
            if name in self.unchangeable_inputs:
                values = variant.values[name] if indices.are_valid_in(variant) else None
            elif (
                name in self._original_by_copy and variant.shapes[name] == variant.shapes[self._original_by_copy[name]]
            ):
                values = variant.values[self._original_by_copy[name]].astype(variant.values[name].dtype)
            else:
                style = styles.get(name, "uniform")
                values = indices.draw(variant, generator, style, may_repeat=indices.may_repeat or is_only_for_reference)
            if values is None:
                return None
            variant = variant.with_values({name: values})
        if not all(self.indices[name].are_valid_in(variant) for name in self._original_by_copy):
            return None
        return self.arguments.fit(variant, {*self.sizes_in_dimensions, *changed_sizes})

    def with_fresh_floats(self, variant: Variant, generator: Generator) -> Variant:
        """Return the variant with normally distributed floats, also where the recorded ones were zeros."""
        fresh = {
            name: floats.make_valid(floats.typical_magnitude * floats.draw_normal(variant.shapes[name], generator))
            for name, floats in self.floats.items()
        }
        return variant.with_values(fresh)

    def make_valid_again(self, variant: Variant, generator: Generator) -> Variant | None:
        """Repair a variant that was made by cutting elements out of a valid one. Return None if that cannot be done."""
        if not self._allows_shapes_of(variant):
            return None
        variant = _without_partial_overlaps(variant)
        variant = variant.with_values(
            {name: floats.restore_structure(variant.values[name]) for name, floats in self.floats.items()}
        )
        are_copies_equal = all(
            np.array_equal(variant.values[a], variant.values[b]) for a, b in self._original_by_copy.items()
        )
        if are_copies_equal and all(indices.are_valid_in(variant) for indices in self.indices.values()):
            return self.arguments.fit(variant, self.sizes_in_dimensions)
        return self.with_new_indices(variant, generator, styles={})

    def _allows_shapes_of(self, variant: Variant) -> bool:
        keeps_unchangeable = all(
            variant.shapes[name] == self.recorded_call.shapes[name] for name in self.unchangeable_inputs
        )
        return keeps_unchangeable and all(floats.allows(variant.shapes[name]) for name, floats in self.floats.items())

    def _draw(self, name: str, shape: tuple[int, ...], generator: Generator) -> Array:
        """Return values of this shape, like the recorded ones, for an input that holds no indices."""
        recorded = self.recorded_call.values[name]
        if name in self.floats:
            return self.floats[name].draw(shape, generator)
        if name in self.non_index_integers:
            return np.asarray(generator.choice(sample_of(recorded), shape))
        if 0 in shape or not recorded.size:
            return np.zeros(shape, recorded.dtype)
        if name in self.masks:
            return stretched(recorded, shape)
        positions = [np.arange(new) % old for new, old in zip(shape, recorded.shape, strict=True)]
        return recorded[np.ix_(*positions)]


def _without_partial_overlaps(variant: Variant) -> Variant:
    """Return the variant in which only identical views share memory. Other views might overlap at the new sizes."""
    separated: dict[str, Tensor] = {}
    # Each group has the tensors that share one block of memory. A tensor with `group=None` gets its own block.
    for group in storage_groups(variant.tensors):
        views = {(tensor.shape, tensor.strides, tensor.offset) for tensor in group.values()}
        if len(views) > 1 and variant.immovable_tensors.isdisjoint(group):
            separated |= {name: replace(variant.layouts[name], group=None) for name in group}
    return variant.with_layouts(separated)
