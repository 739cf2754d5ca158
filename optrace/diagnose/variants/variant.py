"""A case in the making: its tensors' values in memory, and the cuts that make it smaller."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
from msgspec.structs import replace

from optrace.diagnose.variants.layout import reshaped
from optrace.diagnose.variants.sizes import Axis, DerivedInt, Number, Size, echoes_of, numbers_of, with_numbers
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.model.record import Record, Tensor
from optrace.runtime.build import fill_block
from optrace.runtime.memory import HostBlock, storage_groups
from optrace.runtime.tensor_set import BUFFER_SUFFIX
from optrace.store.case import Case, map_tensors

Keep: TypeAlias = tuple[range, ...]  # the positions along an axis that a cut leaves


def length(keep: Keep) -> int:
    return sum(map(len, keep))


@dataclasses.dataclass(frozen=True)
class Variant:
    original: Record
    layouts: dict[str, Tensor]  # what strides and offsets are modelled on, since an axis of size 1 forgets its own
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, Array]  # of all but output buffers
    numbers: dict[Number, int]
    echoes: dict[Number, DerivedInt]

    @classmethod
    def of(cls, case: Case, with_outputs: bool) -> Self:
        """With `with_outputs`, the outputs that the case declares are cut too, as if they were arguments."""
        record = map_tensors(case.record, lambda _, tensor: replace(tensor, values=None))
        layouts = dict(record.tensors)
        if with_outputs and record.outcome:
            layouts |= {name: replace(tensor, group=None) for name, tensor in record.outcome.tensors.items()}
        with case.errors_as_unreadable():
            values = {name: case.read_input(name) for name, tensor in record.tensors.items() if tensor.role != "out"}
        echoes = echoes_of(record)
        numbers = {number: value for number, value in numbers_of(record).items() if number not in echoes}
        return cls(record, layouts, {name: t.shape for name, t in layouts.items()}, values, numbers, echoes)

    @cached_property
    def sizes(self) -> dict[Size, int]:
        axes = ((Axis(name, dim), size) for name, shape in self.shapes.items() for dim, size in enumerate(shape))
        free = ((axis, size) for axis, size in axes if axis.tensor not in self.packed)
        return dict([*free, *self.numbers.items()])

    @cached_property
    def packed(self) -> set[str]:
        """The parts of tensor sets, whose shapes and places their descriptors dictate."""
        return {
            name
            for group in storage_groups(self.layouts)
            if any(n.endswith(BUFFER_SUFFIX) for n in group)
            for name in group
        }

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return reshaped(self.layouts, self.shapes)

    @cached_property
    def record(self) -> Record:
        echoed = {
            number: self.tensors[name].count if dim is None else self.tensors[name].element_strides[dim]
            for number, (name, dim) in self.echoes.items()
        }
        return with_numbers(map_tensors(self.original, self.tensors.get), self.numbers | echoed)

    def settled_values(self) -> dict[str, Array]:
        """The values as a kernel finds them: where tensors overlap, only one of them can have its own."""
        settled = dict(self.values)
        for group in storage_groups({name: self.tensors[name] for name in self.values}):
            if len(group) > 1:
                fill_block(block := HostBlock(group), self.values.__getitem__)
                settled |= {name: block.view(name) for name in group}
        return settled

    def cut(self, cuts: Mapping[Size, Keep]) -> Self:
        shapes, values, numbers = dict(self.shapes), dict(self.values), dict(self.numbers)
        for size, keep in cuts.items():
            if isinstance(size, Number):
                numbers[size] = length(keep)
                continue
            name, dim = size
            shapes[name] = (*shapes[name][:dim], length(keep), *shapes[name][dim + 1 :])
            if name in values:
                parts = [values[name][(slice(None),) * dim + (slice(part.start, part.stop),)] for part in keep]
                values[name] = np.concatenate(parts, dim) if len(parts) > 1 else parts[0]
        return dataclasses.replace(self, shapes=shapes, values=values, numbers=numbers)

    def reindexed(self, size: int, keep: Keep) -> Self:
        """After a cut of an axis of this size: integers that may have pointed into it point into what is left."""
        integers = {name: v for name, v in self.values.items() if DTYPES[self.layouts[name].dtype].kind.endswith("int")}
        moved = {name: _reindexed(v, size, keep) for name, v in integers.items() if v.size and v.max() <= size}
        return self.holding(moved) if moved else self

    def holding(self, values: dict[str, Array]) -> Self:
        return dataclasses.replace(self, values=self.values | values)

    def laid_out(self, layouts: dict[str, Tensor]) -> Self:
        return dataclasses.replace(self, layouts=self.layouts | layouts)


def _reindexed(indices: Array, size: int, keep: Keep) -> Array:
    """Order is kept, so offsets still ascend. Negative integers, such as an `ignore_index`, stay."""
    wide = indices.astype(np.int64)
    kept_before = sum(np.clip(wide - part.start, 0, len(part)) for part in keep)
    last = length(keep) - (int(wide.max()) < size)  # offsets reach the size itself, and indices stop short of it
    moved: Array = np.where(wide < 0, wide, np.minimum(kept_before, last)).astype(indices.dtype)
    # A scatter may rely on distinct indices, and would then fail for a reason of our own making.
    return indices if np.unique(moved).size < np.unique(wide).size == wide.size else moved
