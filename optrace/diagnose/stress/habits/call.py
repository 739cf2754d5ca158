"""The habits of a whole call: what is true of its recorded inputs, and must stay true in the calls derived from it.

A variant is a copy of the call with other sizes or values. A `Size` says where a size stands: in one axis of a tensor,
or in one integer argument. A *tie* is a set of sizes that have to change together.

Each input that the op reads is of one sort:

- *floats*, whose values may be drawn anew
- *indices*, which are integers that have to stay within the call's sizes, such as lengths and offsets
- *masks*, which have two values
- *data integers*, such as quantised weights
- *fixed* inputs, whose values cannot be made up. They are only cut or repeated
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from optrace.diagnose.stress.habits.arguments import ArgumentHabits, IndexMeasure
from optrace.diagnose.stress.habits.arrays import sample_of, stretched
from optrace.diagnose.stress.habits.bounds import size_products
from optrace.diagnose.stress.habits.evident import EvidentPreconditions
from optrace.diagnose.stress.habits.floats import FloatHabits, is_mask
from optrace.diagnose.stress.habits.indices import IndexHabits, IndexStyle, may_be_indices
from optrace.diagnose.variants.sizes import IntArgument, Size
from optrace.diagnose.variants.ties import TiedSizes
from optrace.diagnose.variants.variant import Variant
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.model.record import Tensor
from optrace.runtime.memory import storage_groups
from optrace.store.case import Case


class CallHabits:
    """Makes variants of a recorded call that its callers could have made too. `cases` are all the op's calls."""

    def __init__(self, recorded: Variant, cases: Sequence[Case]) -> None:
        self.recorded = recorded
        self._evident = EvidentPreconditions(recorded, cases)  # tells what all those calls have in common
        self.floats: dict[str, FloatHabits] = {}
        self.indices: dict[str, IndexHabits] = {}
        self.masks: dict[str, Array] = {}  # the values that each mask may hold
        self.data_integers: list[str] = []
        self.plain_numbers: set[str] = set()  # those of the data integers that may take any sign and size
        # These are the sizes that belong to some tie.
        self.tied_sizes: set[Size] = set()
        self.unchangeable: set[str] = set()  # inputs that keep both their shapes and their values
        # These are the sizes, and products of sizes, that indices may have to stay within.
        self._products = size_products(recorded)
        for name in recorded.values:
            self._classify(name)
        self._copies = dict(self._equal_index_tensors())  # the original of each index tensor that repeats another
        self._drop_padding_sentinels()
        self.arguments = self._argument_habits(ignored=())

    def _classify(self, name: str) -> None:
        tensor, values = self.recorded.layouts[name], self.recorded.values[name]
        dtype = DTYPES[tensor.dtype]
        # `immovable_tensors` are tensors that are packed into one buffer, so that they cannot be resized or moved. A
        # tensor is marked `real` if the op needs its real values.
        is_fixed = tensor.role == "scratch" or name in self.recorded.immovable_tensors or not values.size
        if is_fixed or (dtype.is_float_or_complex and tensor.real):
            return
        if dtype.kind == "bool":
            self.masks[name] = np.array([False, True])
        elif dtype.is_float_or_complex and is_mask(values):
            self.masks[name] = np.unique(sample_of(values))
        elif dtype.is_float_or_complex:
            has_unit_rows = self._evident.has_unit_rows(name)
            self.floats[name] = FloatHabits(tensor, values, is_main=not self.floats, has_unit_rows=has_unit_rows)
        else:
            self._classify_integers(name)

    def _classify_integers(self, name: str) -> None:
        habits = None
        if may_be_indices(self.recorded.values[name]):
            habits = IndexHabits(name, self.recorded, self._products, self._evident)
        if habits is not None and habits.bounds:
            self.indices[name] = habits
        else:
            self.data_integers.append(name)

    def _equal_index_tensors(self) -> Iterable[tuple[str, str]]:
        values = self.recorded.values
        pairs = combinations(self.indices, 2)
        return ((second, first) for first, second in pairs if np.array_equal(values[first], values[second]))

    def _drop_padding_sentinels(self) -> None:
        """Draw no sentinels in a table, such as one of pages, if another input may say how much of each row is used.

        A sentinel is a negative index that stands for "none".
        """
        for name, habits in self.indices.items():
            if len(self.indices) > 1 and len(self.recorded.shapes[name]) > 1:
                habits.sentinel = 0

    def _argument_habits(self, ignored: Collection[IntArgument]) -> ArgumentHabits:
        # A measure is an input's largest index or, if it is sorted, its largest step. An argument may have to equal it.
        measures = [IndexMeasure(name, of_steps=habits.is_sorted) for name, habits in self.indices.items()]
        return ArgumentHabits(self.recorded, measures, ignored)

    def note_ignored(self, arguments: Collection[IntArgument]) -> None:
        """Take note of the integer arguments on which the reference's result does not depend."""
        self.arguments = self._argument_habits(arguments)

    def note_ties(self, ties: Iterable[TiedSizes]) -> None:
        # A tie's members are equal sizes, and its followers are unequal ones that change along with them.
        self.tied_sizes = {size for tie in ties for size in (*tie.equal_sizes, *tie.followers)}

    def note_plain_numbers(self, name: str) -> None:
        """Take note of an integer input that the op only computes with."""
        self.plain_numbers.add(name)
        if self.indices.pop(name, None):
            self.data_integers.append(name)
            self._copies = dict(self._equal_index_tensors())
            self.arguments = self._argument_habits(ignored=())

    def keep_values_of(self, name: str) -> None:
        """Make an input one whose values cannot be made up."""
        self.floats.pop(name, None)
        self.masks.pop(name, None)
        if name in self.data_integers:
            self.data_integers.remove(name)
        if name in self.indices:
            self.unchangeable.add(name)

    def related_index_tensors(self) -> Iterable[tuple[str, str]]:
        """Yield the pairs of different index tensors of one shape, or lists whose lengths differ by one."""
        shapes = self.recorded.shapes
        for first, second in combinations([name for name in self.indices if name not in self._copies], 2):
            are_lists = len(shapes[first]) == len(shapes[second]) == 1
            if shapes[first] == shapes[second] or (are_lists and abs(shapes[first][0] - shapes[second][0]) == 1):
                yield first, second

    def with_sizes(self, sizes: Mapping[Size, int], generator: Generator, is_probe: bool = False) -> Variant | None:
        """Return the recorded call at these sizes, or None if it cannot keep its habits there.

        With `is_probe`, the call only asks the reference what it accepts. No kernel runs it, so its indices may repeat.
        """
        variant = self.recorded.with_sizes(sizes)
        if variant.sizes == self.recorded.sizes:
            return self.recorded
        resized = [name for name, values in variant.values.items() if values.shape != variant.shapes[name]]
        if not self._allows_shapes_of(variant):
            return None
        values = {
            name: self._draw(name, variant.shapes[name], generator) for name in resized if name not in self.indices
        }
        changed_sizes = [size for size, value in variant.sizes.items() if value != self.recorded.sizes[size]]
        variant = _without_partial_overlaps(variant.with_values(values))
        return self.with_new_indices(variant, generator, {}, is_probe, changed_sizes)

    def with_new_indices(
        self,
        variant: Variant,
        generator: Generator,
        styles: Mapping[str, IndexStyle],
        is_probe: bool = False,
        changed_sizes: Collection[Size] = (),
    ) -> Variant | None:
        """Return the variant with all its indices drawn anew, or None if they cannot keep their habits.

        They are drawn evenly, unless `styles` has another style for an input.
        """
        for name, habits in self.indices.items():
            if name in self.unchangeable:
                values = variant.values[name] if habits.are_kept_by(variant) else None
            elif name in self._copies and variant.shapes[name] == variant.shapes[self._copies[name]]:
                values = variant.values[self._copies[name]].astype(variant.values[name].dtype)
            else:
                style = styles.get(name, "even")
                values = habits.draw(variant, generator, style, may_repeat=habits.may_repeat or is_probe)
            if values is None:
                return None
            variant = variant.with_values({name: values})
        if not all(self.indices[name].are_kept_by(variant) for name in self._copies):
            return None
        return self.arguments.fit(variant, {*self.tied_sizes, *changed_sizes})

    def with_fresh_floats(self, variant: Variant, generator: Generator) -> Variant:
        """Return the variant with normally distributed floats, also where the recorded ones were zeros."""
        fresh = {
            name: habits.conform(habits.size * habits.draw_normal(variant.shapes[name], generator))
            for name, habits in self.floats.items()
        }
        return variant.with_values(fresh)

    def repair(self, variant: Variant, generator: Generator) -> Variant | None:
        """Return a variant that was cut out of a valid one, with its habits restored. Return None if they cannot be."""
        if not self._allows_shapes_of(variant):
            return None
        variant = _without_partial_overlaps(variant)
        variant = variant.with_values(
            {name: habits.repair(variant.values[name]) for name, habits in self.floats.items()}
        )
        are_copies_equal = all(np.array_equal(variant.values[a], variant.values[b]) for a, b in self._copies.items())
        if are_copies_equal and all(habits.are_kept_by(variant) for habits in self.indices.values()):
            return self.arguments.fit(variant, self.tied_sizes)
        return self.with_new_indices(variant, generator, {})

    def _allows_shapes_of(self, variant: Variant) -> bool:
        keeps_unchangeable = all(variant.shapes[name] == self.recorded.shapes[name] for name in self.unchangeable)
        return keeps_unchangeable and all(habits.allows(variant.shapes[name]) for name, habits in self.floats.items())

    def _draw(self, name: str, shape: tuple[int, ...], generator: Generator) -> Array:
        """Return values of this shape, like the recorded ones, for an input that holds no indices."""
        recorded = self.recorded.values[name]
        if name in self.floats:
            return self.floats[name].draw(shape, generator)
        if name in self.data_integers:
            return np.asarray(generator.choice(sample_of(recorded), shape))
        if 0 in shape or not recorded.size:
            return np.zeros(shape, recorded.dtype)
        if name in self.masks:
            return stretched(recorded, shape)
        positions = [np.arange(new) % old for new, old in zip(shape, recorded.shape, strict=True)]
        return recorded[np.ix_(*positions)]


def _without_partial_overlaps(variant: Variant) -> Variant:
    """Return the variant in which only identical views share memory. Others might overlap at the new sizes."""
    separated: dict[str, Tensor] = {}
    for group in storage_groups(variant.tensors):
        views = {(tensor.shape, tensor.strides, tensor.offset) for tensor in group.values()}
        if len(views) > 1 and variant.immovable_tensors.isdisjoint(group):
            separated |= {name: replace(variant.layouts[name], group=None) for name in group}
    return variant.with_layouts(separated)
