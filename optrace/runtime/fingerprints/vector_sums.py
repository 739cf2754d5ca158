"""Quickly computing the weighted sums of a short float32 vector on the CPU, for its fingerprint.

A fingerprint is a few statistics of a tensor's values. Among them are some *projections*, which are sums of the values
with fixed random weights, and a *hash*, which is such a sum of the values' bits.

For the weights, the values are laid out as a *grid* with `GRID_WIDTH` columns. A value's weight is the product of its
row's weight and its column's weight. A *block* is a group of `BLOCK_ROWS` rows. In the hash, a row's weight is a small
*multiplier* of its own, times a large *factor* that its whole block shares.
"""

from functools import cache, lru_cache

import numpy as np

from optrace.model.elements import Array
from optrace.model.fingerprints import PROJECTION_COUNT
from optrace.runtime.fingerprints.weights import (
    BLOCK_ROWS,
    GRID_WIDTH,
    block_hash_factors,
    column_weights,
    row_hash_multipliers,
    row_weights,
)

BLOCK_SIZE = BLOCK_ROWS * GRID_WIDTH  # the number of values in a block
_ROWS_OF_TINY_VECTOR = 4
_LAYER_WIDTH_UNIT = 128  # The widths of a model's layers are usually multiples of this.
_PROJECTION_BYTES = 4 * PROJECTION_COUNT
_FLOAT32, _FLOAT64, _INT32, _INT64 = map(np.dtype, (np.float32, np.float64, np.int32, np.int64))


class TinySummer:
    """Sums vectors of `count` values, which fill only a few rows of the grid. It stores a weight for each value."""

    def __init__(self, count: int) -> None:
        projection_weights, hash_weights = weights_of_first_rows()
        self._hash_weights = hash_weights[:count]
        self._projection_weights = projection_weights[:count]
        # Column-major weights are quicker to use, but need a copy for each length. So only common lengths get them.
        if count % _LAYER_WIDTH_UNIT == 0:
            self._projection_weights = np.asfortranarray(self._projection_weights)

    def sum(self, floats: Array, are_integers: bool) -> tuple[bytes, float, int]:
        """Return the projections as float32, the plain sum, and the hash. Integers are hashed by value, not by bits."""
        sums = floats.dot(self._projection_weights)
        hashed = floats.astype(_INT64) if are_integers else floats.view(_INT32)
        return sums.tobytes()[:_PROJECTION_BYTES], sums.item(PROJECTION_COUNT), int(self._hash_weights.dot(hashed))


class BlockSummer:
    """Sums vectors of `count` values, which lie at the start of the block with this number.

    It adds up the weighted rows first, and applies the columns' weights only to that sum. So it reads few weights.
    """

    def __init__(self, count: int, block_number: int) -> None:
        self._padding_bytes = -count % GRID_WIDTH * _FLOAT32.itemsize
        self._grid_shape = ((count + GRID_WIDTH - 1) // GRID_WIDTH, GRID_WIDTH)
        first_row = block_number * BLOCK_ROWS
        row_count, _ = self._grid_shape
        self._columns = column_weights()
        self._ones = _block_of_ones()[:count]
        self._row_projection_weights = row_weights(first_row, row_count).projection
        self._row_hash_multipliers = row_hash_multipliers(first_row, row_count).astype(_FLOAT64)
        self._hash_factor = int(block_hash_factors(first_row, 1)[0])

    def sum(self, floats: Array, are_integers: bool) -> tuple[bytes, float, int]:
        """Return the projections as float32, the plain sum, and the hash. Integers are hashed by value, not by bits."""
        memory = b"".join((floats.data, bytes(self._padding_bytes))) if self._padding_bytes else floats.data
        grid = np.ndarray(self._grid_shape, _FLOAT32, memory)
        projections = self._columns.projection.dot(self._row_projection_weights.dot(grid))
        # The multipliers are so small that these sums are exact in float64, which is twice as quick as int64.
        hashed = grid if are_integers else grid.view(_INT32)
        column_hashes = self._row_hash_multipliers.dot(hashed.astype(_FLOAT64)).astype(_INT64)
        total_hash = int(column_hashes.dot(self._columns.hash)) * self._hash_factor
        return projections.tobytes(), float(floats.dot(self._ones)), total_hash


@lru_cache(8192)
def summer_for(count: int, block_number: int = 0) -> TinySummer | BlockSummer:
    """Return the object that sums `count` values, which start at the block with this number and fit into it."""
    if block_number == 0 and count <= _ROWS_OF_TINY_VECTOR * GRID_WIDTH:
        return TinySummer(count)
    return BlockSummer(count, block_number)


def hash_of_places(places: Array) -> int:
    """Return the sum of the hash weights of the values with these indices, which must lie in the first block."""
    rows, columns = np.divmod(places, GRID_WIDTH)
    return int(row_weights(0, BLOCK_ROWS).hash[rows].dot(column_weights().hash[columns]))


@cache
def weights_of_first_rows() -> tuple[Array, Array]:
    """Return two arrays with the weights of each value in the first few rows of the grid.

    The first array has a row for each value: its weight in each projection, and then a 1 for the plain sum. The second
    array has each value's weight in the hash.
    """
    rows = row_weights(0, _ROWS_OF_TINY_VECTOR)
    columns = column_weights()
    projections = np.kron(rows.projection, columns.projection)
    table = np.ascontiguousarray(np.column_stack([*projections, np.ones_like(projections[0])]))
    return table, np.kron(rows.hash, columns.hash)


@cache
def _block_of_ones() -> Array:
    return np.ones(BLOCK_SIZE, np.float32)
