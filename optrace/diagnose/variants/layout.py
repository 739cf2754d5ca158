"""Choosing strides and offsets for tensors that get new shapes, so that unusual layouts stay unusual in the same way.

A `Tensor` is the description of a tensor, without its values. A *gap* is the unused memory between two neighbouring
elements or rows.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from optrace.model.record import Tensor
from optrace.runtime.memory import storage_groups

_UNLIMITED_GAP = 2**63


def with_shapes(tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Return the tensors with these shapes. Views of one storage stay as many rows and columns apart as they were."""
    reshaped = {
        name: replace(tensor, shape=shapes[name], strides=_strides_for_shape(tensor, shapes[name]))
        for name, tensor in tensors.items()
    }
    # Each group has the tensors that share one storage. Their offsets count bytes.
    for group in storage_groups(tensors):
        first = min(group, key=lambda name: group[name].offset)
        start = group[first].offset
        for name, tensor in group.items():
            distance = _convert_distance(tensor.offset - start, old=group[first], new=reshaped[first])
            reshaped[name] = replace(reshaped[name], offset=start + distance)
    return reshaped


def with_smallest_gaps(tensor: Tensor) -> Tensor:
    """Return the tensor with each gap between its elements or rows cut down to one element."""
    return replace(tensor, strides=_strides_for_shape(tensor, tensor.shape, widest_gap=1))


def with_contiguous_strides(tensor: Tensor) -> Tensor:
    return replace(tensor, strides=None, stride_unit=None)


def _strides_for_shape(
    tensor: Tensor, shape: tuple[int, ...], widest_gap: int = _UNLIMITED_GAP
) -> tuple[int, ...] | None:
    """Return strides with which the axes keep their order in memory, their directions, and the gaps between them."""
    # Strides are None for a contiguous tensor. A tensor with a `stride_unit` has strides that are not whole elements,
    # and those are not changed.
    if tensor.strides is None or tensor.stride_unit or 0 in tensor.shape:
        return tensor.strides
    strides = list(tensor.strides)
    innermost_first = sorted(range(len(shape)), key=lambda axis: (abs(strides[axis]), tensor.shape[axis] > 1))
    old_span = new_span = 1  # the elements of memory that the inner axes cover
    for axis in innermost_first:
        old_stride = abs(strides[axis])
        if old_stride == 0:
            continue
        gap = old_stride - old_span
        # A negative gap means rows that overlap, as after `unfold`. They keep their stride, and still overlap.
        new_stride = old_stride if gap < 0 else new_span + min(gap, widest_gap)
        strides[axis] = new_stride if strides[axis] > 0 else -new_stride
        if tensor.shape[axis] > 1:
            old_span = old_stride * tensor.shape[axis]
            new_span = new_stride * shape[axis]
    return tuple(strides)


def _convert_distance(distance: int, old: Tensor, new: Tensor) -> int:
    """Convert a distance in bytes from the layout `old` to the layout `new`.

    The distance is split into steps along the axes of `old`, and the same steps are taken along the axes of `new`.
    """
    axes = zip(old.shape, old.byte_strides, new.byte_strides, strict=True)
    stride_pairs = [
        (abs(old_stride), abs(new_stride)) for size, old_stride, new_stride in axes if size > 1 and old_stride
    ]
    converted = 0
    for old_stride, new_stride in sorted(stride_pairs, reverse=True):
        steps, distance = divmod(distance, old_stride)
        converted += steps * new_stride
    return converted + distance
