"""The fixed random weights that are used in a tensor's fingerprint.

A fingerprint is a few statistics of a tensor's values. Among them are some *projections*, which are weighted sums of
the values, and a *hash*, which is a weighted sum of the values' bits.

The values are laid out, in row-major order, as a *grid* with `GRID_WIDTH` columns. A value's weight is the product of
its row's weight and its column's weight. All projections have the same row weights, so one pass over the values is
enough: it adds up the weighted rows, and each projection then applies its own column weights to that sum. A *block* is
a group of `BLOCK_ROWS` rows.

Logs from different machines and versions must be comparable, so the weights must never change. That is why they do not
come from a library's random generator. Each is computed from an integer of its own, its *counter*.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from optrace.model.elements import Array
from optrace.model.fingerprints import PROJECTION_COUNT

GRID_WIDTH = 1021  # a prime, so that each column of a tensor is spread over all the columns of the grid

BLOCK_ROWS = 64
# The columns, the rows and the blocks each have their own range of counters. The columns' range starts at 0.
_FIRST_ROW_COUNTER = 1 << 32
_FIRST_BLOCK_COUNTER = 2 << 32
# The sizes of the projections' weights lie between 0.79 and 1.2, so that their mean square is 1.
_SMALLEST_WEIGHT = 0.79
_WEIGHT_RANGE = 0.406


class AxisWeights(NamedTuple):
    """The weights of some rows of the grid, or of its columns."""

    projection: Array  # the weights in the projections; float32, so that float32 and float64 sums use equal ones
    hash: Array  # the weights in the hash; odd int64 numbers
    ones: Array  # the weights of the plain sum


@cache
def column_weights() -> AxisWeights:
    """Return the weights of the columns. `projection` has one row of them for each projection."""
    bits = _random_bits(0, (PROJECTION_COUNT + 1) * GRID_WIDTH).reshape(-1, GRID_WIDTH)
    return AxisWeights(_to_projection_weights(bits[1:]), _to_hash_weights(bits[0]), np.ones(GRID_WIDTH))


@lru_cache(1024)
def row_weights(first_row: int, count: int) -> AxisWeights:
    """Return the weights of `count` consecutive rows."""
    projection = _to_projection_weights(_random_bits(_FIRST_ROW_COUNTER + first_row, count))
    hash_weights = row_hash_multipliers(first_row, count) * block_hash_factors(first_row, count)
    return AxisWeights(projection, hash_weights, np.ones(count))


def row_hash_multipliers(first_row: int, count: int) -> Array:
    """Return the first part of each row's hash weight: an odd number below 2**16, which is unique within its block.

    The numbers are small so that a block's weighted sum of 32-bit integers fits into 53 bits. A CPU can then compute
    that sum exactly in float64.
    """
    nine_random_bits = (_random_bits(_FIRST_ROW_COUNTER + first_row, count) >> np.uint64(55)).view(np.int64)
    place_in_block = np.arange(first_row, first_row + count) % BLOCK_ROWS
    multipliers: Array = 2 * (nine_random_bits * BLOCK_ROWS + place_in_block) + 1
    return multipliers


def block_hash_factors(first_row: int, count: int) -> Array:
    """Return the second part of each row's hash weight: an odd 64-bit number that all rows of a block share."""
    first_block, rows_before = divmod(first_row, BLOCK_ROWS)
    factors = _to_hash_weights(_random_bits(_FIRST_BLOCK_COUNTER + first_block, count // BLOCK_ROWS + 2))
    return factors.repeat(BLOCK_ROWS)[rows_before : rows_before + count]


def _random_bits(first_counter: int, count: int) -> Array:
    """Return 64 random bits for each of `count` consecutive counters, by the SplitMix64 generator."""
    bits = np.arange(first_counter + 1, first_counter + 1 + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = bits ^ (bits >> np.uint64(31))
    return mixed


def _to_projection_weights(bits: Array) -> Array:
    """Return weights of random sign. Their sizes vary a little, so that swapping any two values changes the sum."""
    fractions = (bits >> np.uint64(40)) / 2.0**24
    signs = np.where(bits & np.uint64(2), -1, 1)
    weights: Array = (signs * (_SMALLEST_WEIGHT + _WEIGHT_RANGE * fractions)).astype(np.float32)
    return weights


def _to_hash_weights(bits: Array) -> Array:
    weights: Array = (bits | np.uint64(1)).view(np.int64)
    return weights
