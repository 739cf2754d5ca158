"""Viewing a tensor's elements in memory, and packing them into the bytes that a test case stores.

A `Tensor` here is only a description, and an `Array` has its values. The stored elements have one of three orders:

- "memory": by rising address, without the gaps between elements. A broadcast element is stored once.
- "rows": in row-major order.
- "span": all the memory from the lowest element to the highest, with the gaps.

Of some tensors, such as a paged KV cache, a call uses only a few rows of the first dimension: the `touched_rows`. An
array of such a tensor's values has just those rows, and `cut_to_touched_rows` is the description of that array.

PyTorch may only flag a tensor as negated or conjugated, and leave its memory unchanged. The arrays here show the
memory. A tensor's `traits` are such flags.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from optrace.model.dtypes import numpy_dtype

if TYPE_CHECKING:
    from optrace.model.record import ElementOrder, Tensor

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_BYTE = np.dtype(np.uint8)


def view_elements(memory: Any, tensor: Tensor, start: int) -> Array:
    """Return an array that views the tensor's elements in the buffer `memory`, with the first at byte `start`."""
    dtype = numpy_dtype(tensor.dtype)
    if "big_endian" in tensor.traits:
        dtype = dtype.newbyteorder(">")
    strides = None if tensor.strides is None else tensor.byte_strides
    return np.ndarray(tensor.shape, dtype, memory, start, strides)


def in_memory_order(array: Array, tensor: Tensor) -> Array:
    """Return a view of `array` whose row-major order is the tensor's memory order. Broadcast axes get size 1."""
    if tensor.strides is None:
        return array
    slices = tuple(map(_slice_by_rising_address, tensor.strides))
    return array[slices].transpose(_axes_by_falling_stride(tensor.strides))


def count_stored_elements(tensor: Tensor, order: ElementOrder) -> int:
    """Return how many elements it takes to store the tensor in this order."""
    tensor = tensor.cut_to_touched_rows
    if order == "rows" or tensor.strides is None:
        return math.prod(tensor.shape)
    if order == "span":
        start, end = tensor.relative_byte_range  # the bytes that the elements lie in, counted from the first element
        whole_elements, spare_bytes = divmod(end - start, tensor.itemsize)
        return whole_elements + 1 if spare_bytes else whole_elements
    return math.prod(_shape_without_broadcast(tensor))


def most_compact_order(tensor: Tensor) -> ElementOrder:
    """Return `"memory"`, or `"span"` if that is smaller because elements overlap, as in sliding windows."""
    if not tensor.strides or "big_endian" in tensor.traits:
        return "memory"
    return "span" if count_stored_elements(tensor, "span") < count_stored_elements(tensor, "memory") else "memory"


def pack_elements(array: Array, tensor: Tensor, order: ElementOrder = "memory") -> Array:
    """Return the elements of `array` as little-endian bytes in this order. A tensor without gaps is not copied."""
    tensor = tensor.cut_to_touched_rows
    dtype = numpy_dtype(tensor.dtype)
    if order == "span":
        packed = np.zeros(count_stored_elements(tensor, order), dtype)
        copy_elements(unpack_elements(packed, tensor, order), array, tensor)
    elif order == "rows":
        packed = np.ascontiguousarray(array, dtype)
    else:
        packed = np.ascontiguousarray(in_memory_order(array, tensor), dtype)
    return packed.ravel().view(_BYTE)


def unpack_elements(data: Any, tensor: Tensor, order: ElementOrder = "memory") -> Array:
    """Return a view, in the tensor's shape, of bytes that `pack_elements` made."""
    tensor = tensor.cut_to_touched_rows
    dtype = numpy_dtype(tensor.dtype)
    if tensor.strides is None or order == "rows" or 0 in tensor.shape:
        return np.ndarray(tensor.shape, dtype, data)
    if order == "span":
        start, _ = tensor.relative_byte_range
        return np.ndarray(tensor.shape, dtype, data, -start, tensor.byte_strides)
    # Undo the steps of `in_memory_order`, last first.
    axes = _axes_by_falling_stride(tensor.strides)
    shape = _shape_without_broadcast(tensor)
    array = np.ndarray([shape[axis] for axis in axes], dtype, data).transpose(np.argsort(axes))
    flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in tensor.strides)
    return np.broadcast_to(array[flips], tensor.shape)


def copy_elements(target: Array, values: Array, tensor: Tensor) -> None:
    """Copy `values` into `target`, which has the tensor's strides. A broadcast element is written only once."""
    if (indices := tensor.touched_rows) is not None:
        target[list(indices)] = values
    elif tensor.strides is None:
        target[...] = values
    else:
        in_memory_order(target, tensor)[...] = in_memory_order(values, tensor)


def select_touched_rows(array: Array, tensor: Tensor) -> Array:
    """Return a copy of the touched rows of `array`, which has all rows. If the tensor names no rows, return `array`."""
    return array if tensor.touched_rows is None else array[list(tensor.touched_rows)]


def apply_conj_and_neg_flags(array: Array, tensor: Tensor) -> Array:
    """Return raw memory as a program sees it: negated or conjugated, if the tensor has such a flag.

    The function is its own inverse, so it also turns the values that a program sees into raw memory.
    """
    if "neg" in tensor.traits:
        array = np.asarray(np.negative(array))
    if "conj" in tensor.traits:
        array = np.asarray(np.conjugate(array))
    return array


def _slice_by_rising_address(stride: int) -> slice:
    """Return the slice that visits each address along an axis once, from low to high."""
    if stride == 0:
        return slice(1)
    return slice(None, None, 1 if stride > 0 else -1)


def _axes_by_falling_stride(strides: tuple[int, ...]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _shape_without_broadcast(tensor: Tensor) -> tuple[int, ...]:
    """Return the tensor's shape with each broadcast axis cut to one element."""
    axes = zip(tensor.shape, tensor.element_strides, strict=True)
    return tuple(size if stride else min(size, 1) for size, stride in axes)
