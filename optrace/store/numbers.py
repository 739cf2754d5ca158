"""Values as readable numbers, with no bit lost.

A complex number is a pair. What JSON has no number for is a string: `"nan"`, `"inf"`, `"-inf"`, or the
element's bits, such as `"0x7fc00001"` for a NaN with a payload.
"""

from typing import Any

import numpy as np

from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import UsageError
from optrace.model.record import Tensor

PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def to_numbers(array: Array, tensor: Tensor) -> Any:
    """Nested lists, row-major."""
    name = PARTS.get(tensor.dtype, tensor.dtype)
    flat = np.ascontiguousarray(array, numpy_dtype(tensor.dtype)).ravel().view(numpy_dtype(name))
    with np.errstate(all="ignore"):
        if DTYPES[name].inexact:
            shortest = flat if flat.dtype.itemsize > 2 else flat.astype(np.float32)
            plain = shortest.astype(str).astype(np.float64)
        else:
            plain = flat if flat.dtype.kind in "biu" else flat.astype(np.int8)
        bits = flat.view(f"u{flat.itemsize}")
        lossy = np.array(plain.tolist(), plain.dtype).astype(flat.dtype).view(bits.dtype) != bits
    numbers = plain.astype(object)
    numbers[~np.isfinite(plain)] = [str(number) for number in plain[~np.isfinite(plain)].tolist()]
    numbers[lossy] = [hex(number) for number in bits[lossy].tolist()]
    return numbers.reshape(_shape(tensor)).tolist()


def from_numbers(numbers: Any, tensor: Tensor) -> Array:
    """Nested lists may also be flat."""
    dtype = DTYPES[PARTS.get(tensor.dtype, tensor.dtype)]
    given = np.array(numbers, object)
    needed = tensor.count * (2 if tensor.dtype in PARTS else 1)
    if given.size != needed or (needed and given.shape not in (_shape(tensor), (needed,), (needed // 2, 2))):
        raise UsageError(f"{tensor} needs numbers of shape {list(_shape(tensor))}, not {list(given.shape)}")
    items = given.ravel().tolist()
    if any(item is None or isinstance(item, list | dict) for item in items):
        raise UsageError('rows differ in length, or hold what is not a number; write NaN as "nan"')
    bits = {i: int(item, 16) for i, item in enumerate(items) if isinstance(item, str) and item[:2].lower() == "0x"}
    parse = float if dtype.inexact else _integer
    plain = [1 if i in bits else parse(item) for i, item in enumerate(items)]
    with np.errstate(all="ignore"):
        wide = np.array(plain, np.float64 if dtype.inexact else np.uint64 if dtype.name == "uint64" else np.int64)
        flat = wide.astype(numpy_dtype(dtype.name))
        back = flat.astype(wide.dtype)
    if (lost := np.isfinite(wide) & ~np.isfinite(back) if dtype.inexact else back != wide).any():
        raise UsageError(f"{plain[lost.argmax()]} does not fit in {dtype.name}")
    flat.view(f"u{dtype.size}")[list(bits)] = list(bits.values())
    return flat.view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def _integer(item: Any) -> int:
    if isinstance(item, float) and not item.is_integer():
        raise UsageError(f"{item} is no integer")
    return int(item)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if tensor.dtype in PARTS else tensor.shape
