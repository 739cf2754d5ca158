"""Fingerprints of NumPy arrays: the operations that the general method needs, and a shortcut for small arrays.

A fingerprint's projections and its hash are sums of the values with fixed weights. Each weight is the product of a
row's and a column's, in a grid that has the values in row-major order.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from optrace.model.elements import Array
from optrace.model.fingerprints import ValueFingerprint
from optrace.runtime.fingerprints.unusual import LARGEST_USUAL_VALUE, SMALLEST_USUAL_PEAK, format_hash
from optrace.runtime.fingerprints.weights import GRID_WIDTH, column_weights, row_weights

_ROWS_OF_SMALL_ARRAY = 5
MOST_SMALL_VALUES = _ROWS_OF_SMALL_ARRAY * GRID_WIDTH


class HostMath:
    """The `ArrayMath` of NumPy: the operations that the sums of a fingerprint need."""

    piece_size = 64 * GRID_WIDTH  # All the passes over such a piece stay in the processor's cache.
    dtype_for_integer_sums = "float64"

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, order="C", copy=False)

    def bits_of(self, floats: Array) -> Array:
        return floats.view(np.int32 if floats.itemsize == 4 else np.int64)

    def pad(self, vector: Array, before: int, after: int) -> Array:
        if not (before or after):
            return vector
        return np.concatenate([np.zeros(before, vector.dtype), vector, np.zeros(after, vector.dtype)])

    def dot(self, array: Array, vector: Array) -> Any:
        return array.dot(vector)

    def where(self, condition: Array, array: Array, otherwise: float) -> Array:
        return np.where(condition, array, array.dtype.type(otherwise))

    def join(self, arrays: Sequence[Any]) -> Array:
        return np.concatenate(arrays, axis=None)

    def upload(self, array: Array) -> Array:
        return array

    download = join


HOST_MATH = HostMath()


class SmallArrayShortcut:
    """Takes the fingerprints of small float32 vectors of one length, with as few calls of NumPy as can be.

    Most results of a model that generates text are such vectors. Each call of NumPy then costs more than its work.
    """

    def __init__(self, count: int) -> None:
        float_weights, hash_weights = _weights_of_each_value()
        self._count = count
        self._float_weights = float_weights[:count]
        self._hash_weights = hash_weights[:count]

    def take(self, values: Array) -> ValueFingerprint | None:
        """Return the fingerprint, or None if a value is not finite, or the values are very large or very small."""
        low = values.item(values.argmin())  # `argmin` is several times quicker to call than `min`.
        high = values.item(values.argmax())
        if not SMALLEST_USUAL_PEAK < max(high, -low) < LARGEST_USUAL_VALUE:  # A NaN fails this test too.
            return None
        sums = values.dot(self._float_weights)
        bits_hash = format_hash(int(self._hash_weights.dot(values.view(np.int32))))
        norm = float(values.dot(values)) ** 0.5
        return ValueFingerprint(low, high, sums.item(-1) / self._count, norm, bits_hash, sums.tobytes()[:-4])


@cache
def _weights_of_each_value() -> tuple[Array, Array]:
    """Return, for each place in a small array, the weight of each projection and then a 1, and the hash's weight."""
    rows = row_weights(0, _ROWS_OF_SMALL_ARRAY)
    columns = column_weights()
    projection_weights = np.kron(rows.projection, columns.projection).T
    ones = np.ones((MOST_SMALL_VALUES, 1), np.float32)
    return np.ascontiguousarray(np.hstack([projection_weights, ones])), np.kron(rows.hash, columns.hash)
