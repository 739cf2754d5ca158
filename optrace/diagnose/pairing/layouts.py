"""Layouts: the ways in which a tensor of run A and a tensor of run B can hold the same values.

A *region* is a part of one tensor, read in some order of its axes. A *layout* is a region of each tensor, such that the
two list the same values in row-major order. A *cut* narrows one axis to a range. A cut is needed where one tensor is
only a part of the other, as with a fused tensor, a shard or a padded batch.

A *fused* tensor holds several side by side, as q, k and v. A *shard* is the part of a tensor that one process of a
distributed run has.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, permutations, product
from operator import mul
from typing import NamedTuple, TypeAlias

import numpy as np

from optrace.model.elements import Array

Shape: TypeAlias = tuple[int, ...]

# How many cuts a layout has. Searching the layouts with more cuts takes longer. A layout whose parts take turns along
# an axis counts as having two cuts.
NO_CUT, ONE_CUT, TWO_CUTS = ALL_CUT_COUNTS = (0, 1, 2)

_MAX_PERMUTED_AXES = 5  # Six axes have 720 orders.
_MAX_FUSED_PARTS = 16  # the most tensors that one fused tensor is assumed to hold
_MAX_STACKED_PARTS = 3  # An axis of up to this size may hold q, k and v.
_MAX_STARTS = 4096  # the most places along one axis at which a cut is tried


class Cut(NamedTuple):
    """The range of one axis that a region keeps."""

    axis: int
    start: int
    length: int


class Region(NamedTuple):
    """A part of a tensor: the tensor is reshaped to `shape`, then cut, and then transposed to `order`."""

    shape: Shape
    cuts: tuple[Cut, ...] = ()
    order: tuple[int, ...] | None = None  # None keeps the order of the axes

    @property
    def cut_shape(self) -> Shape:
        lengths = {cut.axis: cut.length for cut in self.cuts}
        return tuple(lengths.get(axis, size) for axis, size in enumerate(self.shape))

    @property
    def size(self) -> int:
        """The number of elements in the region."""
        return math.prod(self.cut_shape)

    def select(self, values: Array) -> Array:
        """Return the region's part of the values, before it is transposed."""
        ranges = [slice(None)] * len(self.shape)
        for cut in self.cuts:
            ranges[cut.axis] = slice(cut.start, cut.start + cut.length)
        shaped = values.reshape(self.shape)
        return shaped[tuple(ranges)] if ranges else shaped

    def with_cut(self, cut: Cut) -> "Region":
        return self._replace(cuts=(*self.cuts, cut))

    def is_cut_along_rows(self, cut: Cut, partner_shape: Shape) -> bool:
        """Return whether a cut selects some tokens or sequences, and not some features or one part of a fused tensor.

        `partner_shape` is the shape of the other run's tensor, with which this region is compared.
        """
        if cut.length == 1:
            return self.shape[cut.axis] > _MAX_STACKED_PARTS
        return cut.length in partner_shape[:-1]

    def overlaps(self, other: "Region") -> bool:
        """Return whether two regions of one tensor may share an element."""
        if self.shape != other.shape:
            return True
        return not any(_are_disjoint(first, second) for first in self.cuts for second in other.cuts)

    def describe(self, shape: Shape) -> str:
        """Return the steps that lead from a tensor of this shape to the region, such as `[:, 0:64] transposed`."""
        steps = []
        if self.shape != shape:
            steps.append(f"as {list(self.shape)}")
        if self.cuts:
            ranges = {cut.axis: f"{cut.start}:{cut.start + cut.length}" for cut in self.cuts}
            steps.append(f"[{', '.join(ranges.get(axis, ':') for axis in range(len(self.shape)))}]")
        if self.order is not None:
            steps.append(f"transposed {self.order}")
        return " ".join(steps)


class Layout(NamedTuple):
    """A region of A's tensor and a region of B's, which list the same values."""

    a: Region
    b: Region

    @property
    def is_broadcast(self) -> bool:
        """Whether one region is repeated to fill the other, as a mask may be for each head."""
        return self.a.size != self.b.size

    def align(self, values_a: Array, values_b: Array) -> tuple[Array, Array]:
        """Return the two regions' values, both in the shape and order that they have in A."""
        part_a = self.a.select(values_a)
        part_b = self.b.select(values_b).transpose(self.b.order or range(len(self.b.shape)))
        if self.is_broadcast:
            part_a, part_b = np.broadcast_arrays(part_a, part_b)
        if self.a.order is None:
            return part_a, part_b.reshape(part_a.shape)
        transposed_shape = part_a.transpose(self.a.order).shape
        return part_a, part_b.reshape(transposed_shape).transpose(np.argsort(self.a.order))

    def describe(self, shape_a: Shape, shape_b: Shape) -> str:
        """Return in a few words what must be done to the tensors to make them equal. It is empty if nothing must."""
        steps = {"A": self.a.describe(shape_a), "B": self.b.describe(shape_b)}
        text = ", ".join(f"{run} {step}" for run, step in steps.items() if step)
        if not text and shape_a != shape_b:
            return "broadcast" if self.is_broadcast else "reshaped"
        return text


def reshape_layout(shape_a: Shape, shape_b: Shape) -> Layout:
    """Return the layout of two tensors that differ at most by a reshape."""
    return Layout(Region(shape_a), Region(shape_b))


def list_layouts(shape_a: Shape, shape_b: Shape, cut_count: int) -> list[Layout]:
    """Return the layouts with this many cuts that fit these shapes, with the plainest first."""
    whole_a = Region(shape_a)
    whole_b = Region(shape_b)
    if cut_count == NO_CUT:
        if whole_a.size != whole_b.size:
            return []
        return list(dict.fromkeys([Layout(whole_a, whole_b), *_arrange(whole_a, whole_b)]))
    if sorted(sizes_above_one(shape_a)) == sorted(sizes_above_one(shape_b)):
        return []  # The shapes have the same sizes, so a cut would only hide the place at which the tensors differ.
    find_regions = _regions_with_one_cut if cut_count == ONE_CUT else _regions_with_two_cuts
    regions = [*find_regions(whole_a, whole_b), *((a, b) for b, a in find_regions(whole_b, whole_a))]
    layouts = [layout for a, b in dict.fromkeys(regions) for layout in _arrange(a, b)]
    if cut_count == TWO_CUTS and (is_transpose_or_reshape(shape_a, shape_b) or list_layouts(shape_a, shape_b, ONE_CUT)):
        # All of one tensor can be compared, so a cut in both could hide its wrong rows or heads.
        return [layout for layout in layouts if not (layout.a.cuts and layout.b.cuts)]
    return layouts


def is_transpose_or_reshape(shape_a: Shape, shape_b: Shape) -> bool:
    """Return whether one shape becomes the other when its axes are reordered, and then merged or split."""
    return math.prod(shape_a) == math.prod(shape_b) and bool(_list_axis_orders(shape_a, shape_b))


def _regions_with_one_cut(large: Region, small: Region) -> Iterator[tuple[Region, Region]]:
    """Yield each way to cut one more axis of `large` so that it has as many elements as `small`."""
    if large.size <= small.size:
        return
    cut_axes = {cut.axis for cut in large.cuts}
    for axis, size in enumerate(large.shape):
        length, remainder = divmod(size * small.size, large.size)
        if remainder or axis in cut_axes:
            continue
        if _list_axis_orders(large.with_cut(Cut(axis, 0, length)).cut_shape, small.cut_shape):
            for start in _list_starts(size, length):
                yield large.with_cut(Cut(axis, start, length)), small


def _regions_with_two_cuts(first: Region, second: Region) -> Iterator[tuple[Region, Region]]:
    """Yield pairs of equally large regions, for a `first` that is both padded and fused, or has interleaved parts."""
    for axis, size in enumerate(first.shape[:-1]):
        for length in sorted({1, *second.shape}):
            for start in _list_starts_in_padded(size, length):
                unpadded = first.with_cut(Cut(axis, start, length))
                yield from _regions_with_one_cut(unpadded, second)
                if length in second.shape[:-1]:
                    yield from ((unpadded, cut) for cut, _ in _regions_with_one_cut(second, unpadded))
    for interleaved in _interleaved_parts(first, second.size):
        yield interleaved, second


def _interleaved_parts(large: Region, count: int) -> Iterator[Region]:
    """Yield the parts of `count` elements that take turns along the last axis, as q, k and v may for each head."""
    parts, remainder = divmod(large.size, count)
    if remainder or not 1 < parts <= _MAX_FUSED_PARTS // 2 or large.shape[-1] % parts:
        return
    length = large.shape[-1] // parts
    widths = [width for width in range(1, length // 2 + 1) if length % width == 0]
    for width, part in product(widths, range(parts)):
        shape = (*large.shape[:-1], length // width, parts, width)
        yield Region(shape, (Cut(len(shape) - 2, part, 1),))


def _list_starts(size: int, length: int) -> list[int]:
    """Return where a part of this length may start, along an axis of this size.

    The parts of a fused tensor divide their axis evenly, so most places need not be tried.
    """
    step = math.gcd(size, length)
    if size > step * _MAX_FUSED_PARTS:
        step = length
    return sorted({*range(0, size - length + 1, step)[:_MAX_STARTS], size - length})


def _list_starts_in_padded(size: int, length: int) -> list[int]:
    """Return where the real rows of a padded axis may start: at either end, or at any item of a small batch."""
    if length >= size:
        return []
    if length == 1 and size <= _MAX_FUSED_PARTS:
        return list(range(size))
    return [0, size - length]


def _arrange(a: Region, b: Region) -> Iterator[Layout]:
    """Yield a layout for each order of axes in which the two regions' shapes fit each other."""
    for order_a, order_b in _list_axis_orders(a.cut_shape, b.cut_shape):
        yield Layout(a._replace(order=order_a), b._replace(order=order_b))


@lru_cache(1 << 14)
def _list_axis_orders(shape_a: Shape, shape_b: Shape) -> list[tuple[Shape | None, Shape | None]]:
    """Return the ways to reorder the axes of A or of B so that merging neighbouring axes makes the shapes equal.

    Each is a pair of orders, for A and for B. None leaves the axes as they are.
    """
    orders: list[tuple[Shape | None, Shape | None]] = []
    if _merges_into(shape_a, shape_b) or _merges_into(shape_b, shape_a):
        orders.append((None, None))
    if len(sizes_above_one(shape_a)) > len(sizes_above_one(shape_b)):
        return orders + [(order, None) for order in _list_transposes(shape_a, shape_b)]
    return orders + [(None, order) for order in _list_transposes(shape_b, shape_a)]


def _list_transposes(shape: Shape, target: Shape) -> Iterator[Shape]:
    """Yield each new order of the axes in which `shape` merges into `target`. Axes of size 1 stay in their places."""
    long_axes = tuple(axis for axis, size in enumerate(shape) if size > 1)
    if len(long_axes) > _MAX_PERMUTED_AXES:
        return
    for permuted in permutations(long_axes):
        if permuted != long_axes and _merges_into(tuple(shape[axis] for axis in permuted), target):
            moved = dict(zip(long_axes, permuted, strict=True))
            yield tuple(moved.get(axis, axis) for axis in range(len(shape)))


def _merges_into(shape: Shape, target: Shape) -> bool:
    """Return whether `target` comes from multiplying neighbouring sizes of `shape`."""
    return set(accumulate(target, mul)) <= {1, *accumulate(shape, mul)}


def sizes_above_one(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]


def _are_disjoint(first: Cut, second: Cut) -> bool:
    is_apart = first.start >= second.start + second.length or second.start >= first.start + first.length
    return first.axis == second.axis and is_apart
