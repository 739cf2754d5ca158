"""Where a tensor's elements lie in memory, and the compact order in which they are stored.

Arrays here hold raw memory: `resolve_conj_neg` applies the lazy conjugation or negation that a view may carry.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from optrace.model.dtypes import numpy_dtype

if TYPE_CHECKING:
    from optrace.model.record import Order, Tensor

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_BYTE = np.dtype(np.uint8)


def view(memory: Any, tensor: Tensor, start: int) -> Array:
    """The tensor's elements in the buffer `memory`, with the first at byte `start`."""
    dtype = numpy_dtype(tensor.dtype)
    if "big_endian" in tensor.traits:
        dtype = dtype.newbyteorder(">")
    return np.ndarray(tensor.shape, dtype, memory, start, tensor.strides and tensor.byte_strides)


def compact(array: Array, tensor: Tensor) -> Array:
    """A view that visits the tensor's memory once, from low to high: broadcast axes shrink to one element."""
    if tensor.strides is None:
        return array
    steps = (slice(1) if stride == 0 else slice(None, None, 1 if stride > 0 else -1) for stride in tensor.strides)
    return array[tuple(steps)].transpose(_axes_by_stride(tensor.strides))


def stored_count(tensor: Tensor, order: Order) -> int:
    if order == "rows":
        return tensor.count
    if order == "span":
        low, high = tensor.extent
        return -(-(high - low) // tensor.itemsize)
    return math.prod(_compact_shape(tensor))


def best_order(tensor: Tensor) -> Order:
    """Memory order, unless the view overlaps itself so much (sliding windows) that its span is smaller."""
    overlaps = tensor.strides and stored_count(tensor, "span") < stored_count(tensor, "memory")
    return "span" if overlaps and "big_endian" not in tensor.traits else "memory"


def pack(array: Array, tensor: Tensor, order: Order = "memory") -> Array:
    """The elements as little-endian bytes. For a dense tensor this is a view, not a copy."""
    dtype = numpy_dtype(tensor.dtype)
    if order == "span":
        packed = np.zeros(stored_count(tensor, order), dtype)
        copy_elements(unpack(packed, tensor, order), array, tensor)
    else:
        packed = np.ascontiguousarray(array if order == "rows" else compact(array, tensor), dtype)
    return packed.ravel().view(_BYTE)


def unpack(data: Any, tensor: Tensor, order: Order = "memory") -> Array:
    """The reverse of `pack`: a view of `data` with the tensor's shape."""
    dtype = numpy_dtype(tensor.dtype)
    if tensor.strides is None or order == "rows" or 0 in tensor.shape:
        return np.ndarray(tensor.shape, dtype, data)
    if order == "span":
        return np.ndarray(tensor.shape, dtype, data, -tensor.extent[0], tensor.byte_strides)
    axes, shape = _axes_by_stride(tensor.strides), _compact_shape(tensor)
    array = np.ndarray([shape[axis] for axis in axes], dtype, data).transpose(np.argsort(axes))
    flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in tensor.strides)
    return np.broadcast_to(array[flips], tensor.shape)


def copy_elements(target: Array, values: Array, tensor: Tensor) -> None:
    compact(target, tensor)[...] = compact(values, tensor)


def resolve_conj_neg(array: Array, tensor: Tensor) -> Array:
    """The values that a program sees in this memory. Applying it twice gives the memory back."""
    if "neg" in tensor.traits:
        array = np.asarray(np.negative(array))
    return np.asarray(np.conjugate(array)) if "conj" in tensor.traits else array


def _axes_by_stride(strides: tuple[int, ...]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _compact_shape(tensor: Tensor) -> tuple[int, ...]:
    if tensor.strides is None:
        return tensor.shape
    return tuple(size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.strides, strict=True))
