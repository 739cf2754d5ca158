"""The NumPy operations that are needed to compute a tensor's fingerprint on the CPU (the host).

A fingerprint is a few statistics of a tensor's values, such as their norm and a hash. The code that computes it works
with any framework, and gets each framework's operations from an object like `HostMath`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optrace.model.elements import Array
from optrace.runtime.fingerprints.weights import GRID_WIDTH


class HostMath:
    """NumPy's version of the few array operations that frameworks spell differently. Its protocol is `ArrayMath`."""

    # The most values to process at a time. This many fit in the processor's cache. The values are summed in rows of
    # `GRID_WIDTH`, and a multiple of that needs no padding.
    piece_size = 128 * GRID_WIDTH
    dtype_for_integer_sums = "float64"  # integers are converted to this for their mean and norm

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, order="C", copy=False)

    def bits_of(self, floats: Array) -> Array:
        return floats.view(np.int32 if floats.itemsize == 4 else np.int64)

    def pad(self, vector: Array, before: int, after: int) -> Array:
        """Return the vector with this many zeros before it and after it."""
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
        """Return the values of these vectors and scalars as one vector."""
        return np.concatenate(arrays, axis=None)

    def upload(self, array: Array) -> Array:
        """Return the array unchanged. For a device, this method would copy it there."""
        return array

    # For a device, `download` joins arrays and copies the result to the host. Here only the joining is needed.
    download = join


HOST_MATH = HostMath()
