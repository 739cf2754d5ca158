"""Computing the sums that a tensor's fingerprint is made of, for the arrays of any framework and device.

A fingerprint is a few statistics of a tensor's values. Among them are some *projections*, which are sums of the values
with fixed random weights, and a *hash*, which is such a sum of the values' bits in 64-bit integers that wrap around.

For the weights, the values are laid out in row-major order as a *grid* with `GRID_WIDTH` columns. A value's weight is
the product of its row's weight and its column's weight. A tensor is read in *pieces*, so that little memory is needed.
Each piece is padded with zeros to whole rows of the grid.

An `ArrayMath` has the few array operations that frameworks spell differently. Python's operators do the rest.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from optrace.model.protocols.reducing import ArrayMath
from optrace.runtime.fingerprints.weights import GRID_WIDTH, AxisWeights, column_weights, row_weights


class WeightedSums(NamedTuple):
    """The extremes and the sums of some values, as Python numbers."""

    min: float  # `min` and `max` are both NaN if any value is NaN
    max: float
    total: float
    squares: float  # the sum of the squares
    projections: list[float]
    hash: int


class PieceReader:
    """Computes the sums of one tensor, piece by piece, on the device that the tensor lies on."""

    def __init__(self, arrays: ArrayMath, tensor: Any, dtype: str) -> None:
        """`tensor` must not be complex. `arrays` has the operations for its framework and device.

        The values are converted to `dtype`, which is "float32" or "float64" for floats, and "int64" for all others.
        """
        self.arrays = arrays
        self.dtype = dtype
        self.count = math.prod(tensor.shape)
        self._tensor = tensor
        self._float_dtype = arrays.dtype_for_integer_sums if dtype == "int64" else dtype
        self._columns = _uploaded_column_weights(arrays, self._float_dtype)

    def _pieces(self) -> Iterator[Any]:
        """Yield the values in row-major order, as arrays with one axis."""
        for part in _split(self._tensor, self.arrays.piece_size):
            yield self.arrays.cast(part, self.dtype).reshape(-1)

    def sum(self, change: Callable[[Any], Any] | None = None, with_hash: bool = True) -> WeightedSums:
        """Return the sums of the values. If `change` is given, it is applied to each piece first."""
        float_parts = []
        hash_parts = []
        for piece, grid, rows in self._grids(change):
            float_parts.append(self._sum_floats(piece, grid, rows))
            if with_hash:
                hash_parts.append(self._hash_grid(self._as_integers(grid), rows))
        # The table has one row for each piece, with the numbers that `_sum_floats` returned.
        table = self.arrays.download(float_parts).reshape(len(float_parts), -1)
        lowest, *_ = table.min(0).tolist()
        _, highest, *_ = table.max(0).tolist()
        _, _, total, squares, *projections = table.sum(0, dtype=np.float64).tolist()
        if math.isnan(squares):  # On some devices, `min` and `max` ignore a NaN.
            lowest = highest = math.nan
        return WeightedSums(lowest, highest, total, squares, projections, self._add_integers(hash_parts))

    def count_where(self, test: Callable[[Any], Any]) -> int:
        """Return how many values pass a test, which takes a piece and returns a flag for each of its values."""
        return self._add_integers([self.arrays.count(test(piece)) for piece in self._pieces()])

    def hash_where(self, test: Callable[[Any], Any]) -> int:
        """Return a hash of the positions of the values that pass a test."""
        grids = self._grids(lambda piece: self.arrays.cast(test(piece), "int64"))
        return self._add_integers([self._hash_grid(grid, rows) for _, grid, rows in grids])

    def _grids(self, change: Callable[[Any], Any] | None) -> Iterator[tuple[Any, Any, AxisWeights]]:
        """Yield each piece after `change`, the same values as rows of the grid, and the weights of those rows."""
        start = 0
        for unchanged in self._pieces():
            piece = unchanged if change is None else change(unchanged)
            first_row, zeros_before = divmod(start, GRID_WIDTH)
            start += piece.shape[0]
            grid = self.arrays.pad(piece, zeros_before, -start % GRID_WIDTH).reshape(-1, GRID_WIDTH)
            yield piece, grid, _uploaded_row_weights(self.arrays, first_row, grid.shape[0], self._float_dtype)

    def _sum_floats(self, piece: Any, grid: Any, rows: AxisWeights) -> Any:
        """Return a vector with a piece's minimum, maximum, sum, sum of squares, and then its projections."""
        arrays = self.arrays
        values = arrays.cast(piece, self._float_dtype)
        columns = arrays.cast(grid, self._float_dtype).T
        projections = arrays.dot(self._columns.projection, arrays.dot(columns, rows.projection))
        total = arrays.dot(columns, rows.ones).sum()  # NumPy does this several times quicker than a plain sum.
        return arrays.join([values.min(), values.max(), total, arrays.dot(values, values), projections])

    def _hash_grid(self, integers: Any, rows: AxisWeights) -> Any:
        return self.arrays.dot(self.arrays.dot(integers, self._columns.hash), rows.hash)

    def _add_integers(self, parts: list[Any]) -> int:
        """Return the total of these integers, which lie on the device."""
        return sum(self.arrays.download(parts).tolist()) if parts else 0

    def _as_integers(self, values: Any) -> Any:
        """Return the int64 numbers that the hash adds up: an integer's value, or a float's bits."""
        if self.dtype == "int64":
            return values
        bits = self.arrays.cast(self.arrays.bits_of(values), "int64")
        # A float64's sign is its top bit, and two changes in that bit would cancel in a sum that wraps around. So the
        # high half of the bits is also added to the low half.
        return bits + (bits >> 32) if self.dtype == "float64" else bits


def _split(tensor: Any, most_values: int) -> Iterator[Any]:
    """Yield consecutive slices of the tensor. None has more than `most_values` values."""
    count = math.prod(tensor.shape)
    if count <= most_values:
        yield tensor
        return
    length = tensor.shape[0]
    items_per_slice = most_values // (count // length)
    if items_per_slice:
        for start in range(0, length, items_per_slice):
            yield tensor[start : start + items_per_slice]
    else:
        for index in range(length):
            yield from _split(tensor[index], most_values)


@lru_cache(256)
def _uploaded_row_weights(arrays: ArrayMath, first_row: int, count: int, dtype: str) -> AxisWeights:
    return _upload(arrays, row_weights(first_row, count), dtype)


@lru_cache(64)
def _uploaded_column_weights(arrays: ArrayMath, dtype: str) -> AxisWeights:
    return _upload(arrays, column_weights(), dtype)


def _upload(arrays: ArrayMath, weights: AxisWeights, dtype: str) -> AxisWeights:
    projection = arrays.upload(weights.projection.astype(dtype))
    return AxisWeights(projection, arrays.upload(weights.hash), arrays.upload(weights.ones.astype(dtype)))
