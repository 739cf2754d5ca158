"""Laying a case's tensors out in host memory, with their strides, alignment and aliasing."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Mapping
from ctypes import addressof, c_char
from typing import TYPE_CHECKING

import numpy as np

from optrace.model.elements import Array, view

if TYPE_CHECKING:
    from optrace.model.record import Tensor

ALIGNMENT = 64
_LAZY_BYTES = 1 << 20


class HostBlock:
    """The memory of one storage group, zeroed, with `margin` spare bytes at each end."""

    def __init__(self, tensors: Mapping[str, Tensor], margin: int = 0) -> None:
        self.tensors = tensors
        extents = [(tensor.offset, *tensor.extent) for tensor in tensors.values()]
        low = min(offset + start for offset, start, _ in extents)
        high = max(offset + end for offset, _, end in extents)
        self._origin = margin - low // ALIGNMENT * ALIGNMENT
        self.used = slice(self._origin + low, self._origin + high)
        self.memory = _aligned_zeros(self.used.stop + margin)

    def start(self, name: str) -> int:
        """Where in `memory` the tensor's first element is."""
        return self._origin + self.tensors[name].offset

    def view(self, name: str, memory: Array | None = None) -> Array:
        return view(self.memory if memory is None else memory, self.tensors[name], self.start(name))


def storage_groups(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """The tensors, sorted by the storage that they share."""
    members: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        members.setdefault(tensor.group or name, {})[name] = tensor
    return iter(members.values())


def _aligned_zeros(size: int) -> Array:
    if size > _LAZY_BYTES:
        # Pages that nobody touches cost nothing, so two elements 60 GB apart take two pages.
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MAP_POPULATE") else 0)
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | no_reserve), np.uint8)
    spare = np.zeros(size + ALIGNMENT, np.uint8)
    skip = -addressof(c_char.from_buffer(spare.data)) % ALIGNMENT  # `spare.ctypes` takes longer than all the rest
    return spare[skip : skip + size]
