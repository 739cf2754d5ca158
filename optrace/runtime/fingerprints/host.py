"""The operations on NumPy arrays with which a tensor's fingerprint, such as its norm and its hash, is summed up.

A large tensor is summed in *pieces*, one after another.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optrace.model.elements import Array
from optrace.runtime.fingerprints.weights import GRID_WIDTH


class HostMath:
    """The few operations on arrays that frameworks spell differently, for NumPy. `ArrayMath` is their protocol."""

    piece_size = 128 * GRID_WIDTH  # All the passes over such a piece stay in the processor's cache.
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
        if array.ndim == 2 and array.dtype.kind == "i":
            return np.einsum("ij,j->i", array, vector)  # For integers this is twice as quick as `dot`.
        return array.dot(vector)

    def where(self, condition: Array, array: Array, otherwise: float) -> Array:
        return np.where(condition, array, array.dtype.type(otherwise))

    def count(self, flags: Array) -> Any:
        return np.count_nonzero(flags)

    def join(self, arrays: Sequence[Any]) -> Array:
        return np.concatenate(arrays, axis=None)

    def upload(self, array: Array) -> Array:
        return array

    download = join  # The arrays are on the host already, so they need only be joined into one vector.


HOST_MATH = HostMath()
