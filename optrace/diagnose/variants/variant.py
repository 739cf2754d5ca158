"""A variant of a case: the same call with other sizes, layouts or values, held in memory.

A *size* is the length of one axis of a tensor, or the value of one integer argument. A `SizeLocation` names such an
axis or argument. A `Record` is the content of a case file. A `Tensor` is the description of one tensor in it, and
tensors with the same `group` share their memory.
"""

import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
from msgspec.structs import replace

from optrace.diagnose.variants.layout import with_shapes
from optrace.diagnose.variants.sizes import (
    IntArgumentPath,
    SizeLocation,
    StrideOrCount,
    TensorAxis,
    find_strides_and_counts,
    int_arguments,
    with_arguments,
)
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array, most_compact_order, pack_elements
from optrace.model.record import Record, StoredValues, Tensor
from optrace.runtime.build import fill_block
from optrace.runtime.memory import HostBlock, storage_groups
from optrace.runtime.tensor_set import BUFFER_SUFFIX
from optrace.store.case import Case, map_tensors
from optrace.store.value_sources import MemoryValues

# The positions along an axis that make up its new version, in order. Positions may repeat, so an axis can also grow.
KeptRanges: TypeAlias = tuple[range, ...]


def count_positions(positions: KeptRanges) -> int:
    return sum(map(len, positions))


@dataclasses.dataclass(frozen=True)
class Variant:
    """A call that can be resized, laid out anew or given other values. Each change returns a new variant."""

    source_case: Case  # the case that the variant was made from, without its values
    # The tensors as they were described before any change of sizes. New strides and offsets are modelled on these. The
    # current ones would not do, because once an axis has shrunk to one element, its stride no longer shows its place in
    # memory.
    layouts: dict[str, Tensor]
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, Array]  # of all inputs, except buffers that the call only writes
    integer_arguments: dict[IntArgumentPath, int]  # all integer arguments but those in the next field
    # The integer arguments that repeat a tensor's stride or element count, and are updated when that tensor changes.
    stride_and_count_arguments: dict[IntArgumentPath, StrideOrCount]

    @classmethod
    def from_case(cls, case: Case, with_outputs: bool) -> Self:
        """Return a variant that equals the case.

        With `with_outputs`, the outputs that the case describes can be resized too, as if they were arguments.
        """
        record = map_tensors(case.record, lambda _, tensor: replace(tensor, values=None))
        layouts = dict(record.tensors)
        if with_outputs and record.outcome:
            layouts |= {name: replace(tensor, group=None) for name, tensor in record.outcome.tensors.items()}
        shapes = {name: tensor.shape for name, tensor in layouts.items()}
        with case.errors_as_unreadable():
            values = {name: case.read_input(name) for name, tensor in record.tensors.items() if tensor.role != "out"}
        stride_and_count_arguments = find_strides_and_counts(record)
        integer_arguments = {
            argument: value
            for argument, value in int_arguments(record).items()
            if argument not in stride_and_count_arguments
        }
        source_case = Case(record, case.path, case.id)
        return cls(source_case, layouts, shapes, values, integer_arguments, stride_and_count_arguments)

    @cached_property
    def sizes(self) -> dict[SizeLocation, int]:
        """The current value of each size that may change."""
        sizes: dict[SizeLocation, int] = {}
        for name, shape in self.shapes.items():
            if name not in self.immovable_tensors:
                sizes.update((TensorAxis(name, dim), size) for dim, size in enumerate(shape))
        sizes.update(self.integer_arguments.items())
        return sizes

    @cached_property
    def immovable_tensors(self) -> set[str]:
        """The names of the tensors that are packed into one buffer, as a single argument. They cannot be resized."""
        # The name of such a buffer ends in `BUFFER_SUFFIX`. Each group has the tensors that share their memory.
        parts: set[str] = set()
        for group in storage_groups(self.layouts):
            if any(name.endswith(BUFFER_SUFFIX) for name in group):
                parts.update(group)
        return parts

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The descriptions of the tensors, with their current shapes and strides."""
        return with_shapes(self.layouts, self.shapes)

    @cached_property
    def record(self) -> Record:
        """The variant as a case file would describe it, without values."""
        derived = {
            argument: source.value_for(self.tensors) for argument, source in self.stride_and_count_arguments.items()
        }
        integers = {argument.path: value for argument, value in (self.integer_arguments | derived).items()}
        return with_arguments(map_tensors(self.source_case.record, self.tensors.get), integers)

    @property
    def element_count(self) -> int:
        """The number of elements in all the tensors together."""
        return sum(map(math.prod, self.shapes.values()))

    def values_seen_by_kernel(self) -> dict[str, Array]:
        """Return the values that a kernel will find. Where tensors overlap in memory, one overwrites the others."""
        built = dict(self.values)
        for group in storage_groups({name: self.tensors[name] for name in self.values}):
            if len(group) > 1:
                # The values are written into one block of host memory, as for a real call, and then read back.
                block = HostBlock(group)
                fill_block(block, lambda name: self.values[name])
                built |= {name: block.view(name) for name in group}
        return built

    def to_case(self) -> Case:
        """Return the variant as a case, whose value files are in memory."""
        tensors = dict(self.record.tensors)
        files = {}
        for name, values in self.values_seen_by_kernel().items():
            # This is the order of the elements that takes the least room, and `pack_elements` gives their bytes in it.
            order = most_compact_order(tensors[name])
            files[name] = pack_elements(values, tensors[name], order)
            tensors[name] = replace(tensors[name], values=StoredValues(file=name, order=order))
        record = replace(self.record, tensors=tensors)
        return Case(record, self.source_case.path, self.source_case.id, source=MemoryValues(files))

    def resize(self, changes: Mapping[SizeLocation, KeptRanges]) -> Self:
        """Return the variant in which each of these axes keeps just the given positions, with their values.

        An integer argument among the sizes is set to the number of positions.
        """
        shapes, values, integer_arguments = dict(self.shapes), dict(self.values), dict(self.integer_arguments)
        for size, positions in changes.items():
            if isinstance(size, IntArgumentPath):
                integer_arguments[size] = count_positions(positions)
                continue
            name, dim = size
            shapes[name] = (*shapes[name][:dim], count_positions(positions), *shapes[name][dim + 1 :])
            if name in values:
                values[name] = _take_positions(values[name], dim, positions)
        return dataclasses.replace(self, shapes=shapes, values=values, integer_arguments=integer_arguments)

    def with_sizes(self, sizes: Mapping[SizeLocation, int]) -> Self:
        """Return the variant with these sizes. The caller must give new values to each input whose shape changes."""
        shapes = {
            name: tuple(sizes.get(TensorAxis(name, dim), size) for dim, size in enumerate(shape))
            for name, shape in self.shapes.items()
        }
        integer_arguments = {argument: sizes.get(argument, value) for argument, value in self.integer_arguments.items()}
        return dataclasses.replace(self, shapes=shapes, integer_arguments=integer_arguments)

    def with_indices_renumbered(self, old_size: int, kept: KeptRanges) -> Self:
        """Return the variant whose integers still point into an axis of `old_size` that was cut down to `kept`.

        Any integer tensor with no value above `old_size` is taken for indices. If there is none, this returns `self`.
        """
        renumbered = {}
        for name, values in self.values.items():
            is_integer = DTYPES[self.layouts[name].dtype].kind in ("int", "uint")
            if is_integer and values.size and values.max() <= old_size:
                renumbered[name] = _renumber_indices(values, old_size, kept)
        return self.with_values(renumbered) if renumbered else self

    def with_values(self, values: dict[str, Array]) -> Self:
        return dataclasses.replace(self, values=self.values | values)

    def with_layouts(self, layouts: dict[str, Tensor]) -> Self:
        return dataclasses.replace(self, layouts=self.layouts | layouts)

    def with_record(self, record: Record) -> Self:
        """Return the variant with this record's settings, and with its arguments other than tensors and integers."""
        return dataclasses.replace(self, source_case=dataclasses.replace(self.source_case, record=record))


def _take_positions(values: Array, dim: int, positions: KeptRanges) -> Array:
    leading_axes = (slice(None),) * dim
    parts = [values[(*leading_axes, slice(part.start, part.stop))] for part in positions]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, dim)


def _renumber_indices(indices: Array, old_size: int, kept: KeptRanges) -> Array:
    """Return the indices, renumbered for an axis that was cut down to `kept`.

    They keep their order, so offsets still ascend. Negative ones, such as `ignore_index`, do not change.
    """
    old = indices.astype(np.int64)
    kept_before_each = sum(np.clip(old - part.start, 0, len(part)) for part in kept)
    are_offsets = int(old.max()) == old_size  # Offsets may equal the size itself, whereas indices stay below it.
    largest = count_positions(kept) if are_offsets else count_positions(kept) - 1
    renumbered: Array = np.where(old < 0, old, np.minimum(kept_before_each, largest)).astype(indices.dtype)
    # A scatter may rely on distinct indices. If they began to repeat, it would fail only because of our change.
    were_distinct = np.unique(old).size == old.size
    if were_distinct and np.unique(renumbered).size < renumbered.size:
        return indices
    return renumbered
