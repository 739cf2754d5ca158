"""Converting a tensor's values to and from readable JSON numbers, with no bit lost.

A complex number is a pair. A value that JSON has no number for is a string: `"nan"`, `"inf"`, `"-inf"`, or the
element's bits, such as `"0x7fc00001"` for a NaN whose bits are not the usual ones. A `Tensor` is only the description
of a tensor: its dtype, its shape, and its `count` of elements.
"""

from typing import Any

import numpy as np

from optrace.model.dtypes import DTYPES, DType, numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import UsageError
from optrace.model.record import Tensor

# For each complex dtype, the dtype of its real and imaginary parts.
COMPLEX_PART_DTYPES = {
    "bcomplex32": "bfloat16",
    "complex32": "float16",
    "complex64": "float32",
    "complex128": "float64",
}


def to_numbers(array: Array, tensor: Tensor) -> Any:
    """Return the tensor's values as nested lists, in row-major order."""
    dtype = _dtype_of_numbers(tensor)
    elements = np.ascontiguousarray(array, numpy_dtype(tensor.dtype)).ravel().view(numpy_dtype(dtype.name))
    bits = elements.view(f"u{elements.itemsize}")
    with np.errstate(all="ignore"):
        readable = _to_readable(elements, dtype)
        read_back = np.array(readable.tolist(), readable.dtype).astype(elements.dtype)
    is_non_finite = ~np.isfinite(readable)
    loses_bits = read_back.view(bits.dtype) != bits
    numbers = readable.astype(object)
    numbers[is_non_finite] = [str(number) for number in readable[is_non_finite].tolist()]
    numbers[loses_bits] = [hex(number) for number in bits[loses_bits].tolist()]
    return numbers.reshape(_shape_of_numbers(tensor)).tolist()


def _to_readable(elements: Array, dtype: DType) -> Array:
    """Return the elements in a dtype that converts to Python's numbers. Floats keep only the digits they need."""
    if not dtype.is_float_or_complex:  # integers and booleans
        is_built_into_numpy = elements.dtype.kind in "biu"  # Narrow integers, such as int4, are not.
        return elements if is_built_into_numpy else elements.astype(np.int8)
    floats = elements if elements.itemsize > 2 else elements.astype(np.float32)
    # NumPy prints the shortest text that reads back as the same float: 0.1, and not 0.10000000149011612.
    return floats.astype(str).astype(np.float64)


def from_numbers(numbers: Any, tensor: Tensor) -> Array:
    """Return the array that nested lists, or one flat list, describe. Raises `ValueError` if they do not fit."""
    dtype = _dtype_of_numbers(tensor)
    items = _flatten_numbers(numbers, tensor)
    bits_by_index = {
        index: int(item, 16) for index, item in enumerate(items) if isinstance(item, str) and item[:2].lower() == "0x"
    }
    for index in bits_by_index:
        # Any number that fits will do until the bits replace it. Some float dtypes have no 0, and int1 has no 1.
        items[index] = 1 if dtype.is_float_or_complex else 0
    elements = _convert_numbers(items, dtype)
    elements.view(f"u{dtype.size}")[list(bits_by_index)] = list(bits_by_index.values())
    return elements.view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def _flatten_numbers(numbers: Any, tensor: Tensor) -> list[Any]:
    """Return the numbers as one new list, after checking that their shape suits the tensor."""
    given = np.array(numbers, object)
    shape = _shape_of_numbers(tensor)
    count = 2 * tensor.count if tensor.dtype in COMPLEX_PART_DTYPES else tensor.count
    accepted_shapes = (shape, (count,), (count // 2, 2))  # nested, flat, or a flat list of pairs
    if given.size != count or (count > 0 and given.shape not in accepted_shapes):
        raise UsageError(f"{tensor} needs numbers of shape {list(shape)}, not {list(given.shape)}")
    items: list[Any] = given.ravel().tolist()
    if any(item is None or isinstance(item, list | dict) for item in items):
        raise UsageError('rows differ in length, or hold what is not a number; write NaN as "nan"')
    return items


def _convert_numbers(items: list[Any], dtype: DType) -> Array:
    """Return the items as a flat array of this dtype. A float may be rounded, but no number may overflow."""
    numbers: list[Any]
    if dtype.is_float_or_complex:
        numbers = list(map(float, items))
        wide_dtype = "float64"
    else:
        numbers = list(map(_parse_integer, items))
        wide_dtype = "uint64" if dtype.name == "uint64" else "int64"
    with np.errstate(all="ignore"):
        wide = np.array(numbers, wide_dtype)
        elements = wide.astype(numpy_dtype(dtype.name))
        widened_again = elements.astype(wide_dtype)
    overflows = np.isfinite(wide) & ~np.isfinite(widened_again) if dtype.is_float_or_complex else widened_again != wide
    if overflows.any():
        raise UsageError(f"{numbers[overflows.argmax()]} does not fit in {dtype.name}")
    return elements


def _parse_integer(item: Any) -> int:
    if isinstance(item, float) and not item.is_integer():
        raise UsageError(f"{item} is no integer")
    return int(item)


def _dtype_of_numbers(tensor: Tensor) -> DType:
    """Return the dtype of each written number. For a complex tensor, that is the dtype of its parts."""
    return DTYPES[COMPLEX_PART_DTYPES.get(tensor.dtype, tensor.dtype)]


def _shape_of_numbers(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape of the nested lists. A complex tensor has one more axis, for its two parts."""
    return (*tensor.shape, 2) if tensor.dtype in COMPLEX_PART_DTYPES else tensor.shape
