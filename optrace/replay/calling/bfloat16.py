"""Converting bfloat16 by its bits, which are the upper half of a float32's.

The standalone script that `optrace repro` writes runs without the package ml_dtypes, which gives NumPy its bfloat16.
There, a bfloat16 array is a structured array of bits, which NumPy cannot convert.
"""

import numpy as np

from optrace.model.dtypes import numpy_dtype
from optrace.model.elements import Array


def truncate_to_bfloat16(values: Array) -> Array:
    bits = np.asarray(values.astype(np.float32).view(np.uint32) >> 16, np.uint16)
    return bits.view(numpy_dtype("bfloat16"))


def as_numbers(array: Array) -> Array:
    """Return an array of bfloat16 bits as float32, and any other array as it is."""
    if array.dtype.names != ("bfloat16",):
        return array
    return np.asarray(np.left_shift(array["bfloat16"], 16, dtype=np.uint32)).view(np.float32)
