"""Collecting the bad elements of an array in constant memory, and saying in words where they are.

An `ArrayPair` has an `actual` and an `expected` array. They are visited one tile (a box of elements) at a time. The
caller decides which elements are bad.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from optrace.metrics.tiles import ArrayPair, TileSlices
from optrace.model.elements import Array

_Index: TypeAlias = tuple[int, ...]


class BadElements:
    """The count of the bad elements in a pair of arrays, the worst of them, and the smallest box around them all."""

    def __init__(self, pair: ArrayPair) -> None:
        self._pair = pair
        self.count = 0
        self.worst_severity = -1.0
        past_the_end = pair.actual.shape
        self._worst_index: _Index = past_the_end
        self._first_index: _Index = past_the_end
        self._box_starts = list(past_the_end)
        self._box_stops = [0] * pair.actual.ndim

    def add(self, slices: TileSlices, is_bad: Array, severities: Array) -> None:
        """Add the elements that `is_bad` flags in one tile. The one with the highest severity is the worst."""
        count = int(np.count_nonzero(is_bad))
        if not count:
            return
        self.count += count
        worst = int(severities.argmax())
        if not is_bad.flat[worst]:
            worst = int(np.where(is_bad, severities, -1.0).argmax())
        if severities.flat[worst] > self.worst_severity:
            self.worst_severity = float(severities.flat[worst])
            self._worst_index = _index_in_array(slices, is_bad.shape, worst)
        first = int(is_bad.argmax())
        self._first_index = min(self._first_index, _index_in_array(slices, is_bad.shape, first))
        self._grow_box(slices, is_bad)

    def _grow_box(self, slices: TileSlices, is_bad: Array) -> None:
        for axis, axis_slice in enumerate(slices):
            other_axes = tuple(other for other in range(is_bad.ndim) if other != axis)
            bad_positions = axis_slice.start + np.flatnonzero(is_bad.any(other_axes))
            self._box_starts[axis] = min(self._box_starts[axis], int(bad_positions[0]))
            self._box_stops[axis] = max(self._box_stops[axis], int(bad_positions[-1]) + 1)

    def describe(self, adjective: str) -> str:
        """Return a text like `6 of 64 elements wrong (last 3 columns); worst at [1, 30]: got 0.0, expected 1.5`."""
        pair, index = self._pair, self._worst_index
        values = f"got {_format_value(pair.actual[index])}, expected {_format_value(pair.expected[index])}"
        if not pair.shape:  # The output is a scalar, which `pair.actual` holds as a vector of one element.
            return f"the value is {adjective}: {values}"
        return f"{self.describe_extent(adjective)}; worst at {list(index)}: {values}"

    def describe_extent(self, adjective: str) -> str:
        """Say how many elements are bad and where, as in `6 of 64 elements wrong (last 3 columns)`."""
        location = f" ({self._describe_location()})" if self.count > 1 else ""
        return f"{self.count:,} of {self._pair.actual.size:,} elements {adjective}{location}"

    def _describe_location(self) -> str:
        size = self._pair.actual.size
        if self.count == size:
            return "every element"
        box_size = math.prod(stop - start for start, stop in zip(self._box_starts, self._box_stops, strict=True))
        if self.count < box_size and self._is_all_bad_after_first():
            return f"last {self.count:,} elements"
        box = self._describe_box()
        if box and 2 * self.count > box_size:
            return box
        if 4 * box_size <= size:
            return f"scattered over {box}"
        return "nearly every element" if self.count >= 0.9 * size else "scattered"

    def _is_all_bad_after_first(self) -> bool:
        """Return whether every element from the first bad one to the end of the array is bad, in row-major order."""
        first_position = np.ravel_multi_index(self._first_index, self._pair.shape)
        return bool(self.count == self._pair.actual.size - first_position)

    def _describe_box(self) -> str:
        """Name the box's range on each axis that it does not fill, as in `first 8 rows, columns 16 to 31`."""
        shape = self._pair.shape
        ranges = []
        for axis, (start, stop) in enumerate(zip(self._box_starts, self._box_stops, strict=True)):
            if stop - start < shape[axis]:
                ranges.append(_describe_range(start, stop, axis, shape))
        return ", ".join(ranges)


def describe_flagged(flags: Array, state: str) -> str:
    """Say how many of these booleans are true and where, as in `6 of 64 elements <state> (last 3 columns)`."""
    pair = ArrayPair(flags, flags)
    flagged = BadElements(pair)
    for slices in pair.tile_slices():
        flagged.add(slices, pair.actual[slices], pair.actual[slices])
    return flagged.describe_extent(state)


def _index_in_array(slices: TileSlices, tile_shape: tuple[int, ...], position: int) -> _Index:
    """Return the index in the whole array of the element at this row-major position in the tile at `slices`."""
    offsets = np.unravel_index(position, tile_shape)
    return tuple(axis_slice.start + int(offset) for axis_slice, offset in zip(slices, offsets, strict=True))


def _describe_range(start: int, stop: int, axis: int, shape: tuple[int, ...]) -> str:
    count = stop - start
    noun = _axis_noun(axis, len(shape))
    if noun is None:
        return f"index {start} of axis {axis}" if count == 1 else f"{start} to {stop - 1} of axis {axis}"
    is_at_end = stop == shape[axis]
    if count == 1:
        return f"last {noun}" if is_at_end else f"{noun} {start}"
    if start == 0:
        return f"first {count:,} {noun}s"
    if is_at_end:
        return f"last {count:,} {noun}s"
    return f"{noun}s {start} to {stop - 1}"


def _axis_noun(axis: int, ndim: int) -> str | None:
    """Return the word for one position along this axis, if there is one."""
    if ndim == 1:
        return "element"
    return {ndim - 1: "column", ndim - 2: "row"}.get(axis)


def _format_value(value: Any) -> str:
    """Format a NumPy scalar with enough digits to tell it from its neighbours, which ml_dtypes does not always do."""
    is_narrow_float = value.itemsize <= 2 and isinstance(value.item(), float)
    return str(np.float32(value.item()) if is_narrow_float else value)
