"""Strides and offsets for new shapes, with whatever was unusual about the old ones kept."""

from collections.abc import Mapping

from msgspec.structs import replace

from optrace.model.record import Tensor
from optrace.runtime.memory import storage_groups


def reshaped(tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Views of one storage stay as many rows and columns apart as they were."""
    changed = {name: replace(t, shape=shapes[name], strides=_strides(t, shapes[name])) for name, t in tensors.items()}
    for group in storage_groups(tensors):
        first = min(group, key=lambda name: group[name].offset)
        for name, tensor in group.items():
            distance = _distance(tensor.offset - group[first].offset, group[first], changed[first])
            changed[name] = replace(changed[name], offset=group[first].offset + distance)
    return changed


def tightened(tensor: Tensor) -> Tensor:
    """With each gap between elements or rows cut to a single element."""
    return replace(tensor, strides=_strides(tensor, tensor.shape, widest_gap=1))


def contiguous(tensor: Tensor) -> Tensor:
    return replace(tensor, strides=None, stride_unit=None)


def _strides(tensor: Tensor, shape: tuple[int, ...], widest_gap: int = 2**63) -> tuple[int, ...] | None:
    """The axes keep their order in memory, their directions, and the gaps between them."""
    if tensor.strides is None or tensor.stride_unit or 0 in tensor.shape:
        return tensor.strides
    strides, old_run, new_run = list(tensor.strides), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(strides[axis]), tensor.shape[axis] > 1)):
        old = abs(strides[axis])
        if old == 0:
            continue
        new = new_run + min(old - old_run, widest_gap) if old >= old_run else old  # windows that overlap still do
        strides[axis] = new if strides[axis] > 0 else -new
        if tensor.shape[axis] > 1:
            old_run, new_run = old * tensor.shape[axis], new * shape[axis]
    return tuple(strides)


def _distance(distance: int, before: Tensor, after: Tensor) -> int:
    """So many bytes, counted in steps along the axes of `before`, and taken along those of `after`."""
    axes = zip(before.shape, before.byte_strides, after.byte_strides, strict=True)
    total = 0
    for old, new in sorted(((abs(old), abs(new)) for size, old, new in axes if size > 1 and old), reverse=True):
        steps, distance = divmod(distance, old)
        total += steps * new
    return total + distance
