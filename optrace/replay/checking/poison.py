"""Poison: the bit patterns that fill memory before a call, to show afterwards which elements the call wrote."""

from functools import cache

import numpy as np

from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.record import Tensor

_LOW_BITS_FOR_OUTPUT_BUFFERS = 0x25

# With their low bits set, these are signalling NaNs. Any arithmetic changes their bits, so even `x[n] *= 2` past the
# end leaves a trace.
_NAN_BITS = {
    "float16": 0x7D00,
    "bfloat16": 0x7F80,
    "float32": 0x7FA5A500,
    "float64": 0x7FF5A5A5A5A5A500,
    "bcomplex32": 0x7F80,
    "complex32": 0x7D00,
    "complex64": 0x7FA5A500,
    "complex128": 0x7FF5A5A5A5A5A500,
}


@cache
def poison_element(dtype_name: str, low_bits: int = _LOW_BITS_FOR_OUTPUT_BUFFERS) -> bytes:
    """Return the bytes of one element of poison. Different `low_bits` give different patterns."""
    dtype = DTYPES[dtype_name]
    if dtype_name in _NAN_BITS:
        parts = 2 if dtype.kind == "complex" else 1
        return (_NAN_BITS[dtype_name] | low_bits).to_bytes(dtype.size // parts, "little") * parts
    if dtype.is_float_or_complex and low_bits == _LOW_BITS_FOR_OUTPUT_BUFFERS:  # a float of 8 bits or fewer
        return _one_byte_nan(dtype_name)
    return bytes([0x80 | low_bits]) * dtype.size


def _one_byte_nan(dtype_name: str) -> bytes:
    if dtype_name.endswith("fnuz"):  # In these types, the bits of a negative zero are the only NaN.
        return b"\x80"
    bits = DTYPES[dtype_name].bits
    if bits < 8:
        return bytes([2 ** (bits - 1) - 1])  # This type has no NaN, so its largest value stands in.
    return b"\xff"


def unwritten_pattern_for(tensor: Tensor) -> Array:
    """Return the values that the output buffer with this description holds before the call."""
    same_element_everywhere = (0,) * len(tensor.shape)
    return np.ndarray(tensor.shape, numpy_dtype(tensor.dtype), poison_element(tensor.dtype), 0, same_element_everywhere)


def still_poisoned(array: Array, dtype_name: str) -> Array:
    """Return, for each element, whether its bits are those of `unwritten_pattern_for`."""
    bits = np.dtype(f"V{array.itemsize}" if array.itemsize > 8 else f"u{array.itemsize}")
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return np.asarray(array.view(bits) == np.frombuffer(poison_element(dtype_name), bits)[0])


def has_unmistakable_poison(dtype_name: str) -> bool:
    """Return whether a right result almost surely differs from this dtype's poison. For int8, say, it may be equal."""
    return dtype_name in _NAN_BITS or dtype_name == "bool" or DTYPES[dtype_name].size >= 4
