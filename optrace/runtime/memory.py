"""Laying out the tensors of a case in host (CPU) memory, with their recorded strides, alignment and overlaps.

A `Tensor` is only a description, and a *live* tensor is the framework's own object. A *storage group* is a set of
tensors that share memory, or a single tensor that shares none. A tensor's `offset` is the position of its first element
in that memory, in bytes. A *pool*, such as a paged KV cache, is a tensor of which a case has only the rows that the
call touches. Those are its *touched rows*.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Mapping
from ctypes import addressof, c_char
from typing import TYPE_CHECKING, Any

import numpy as np

from optrace.model.elements import Array, select_touched_rows, view_elements
from optrace.runtime.rows.filled_memory import MAP_NORESERVE, filled_memory

if TYPE_CHECKING:
    from optrace.model.protocols import Adapter, DescriptionKey
    from optrace.model.record import Tensor

ALIGNMENT = 64  # a rebuilt tensor's address equals its recorded `offset` modulo this
_ADDRESS_BITS = 64
_MMAP_THRESHOLD = 1 << 20  # larger blocks are mapped, so that only the pages that are touched use memory


class HostBlock:
    """The host memory for one storage group, with at least `margin` spare bytes at each end.

    `memory` is the whole block as bytes, and `used` is the slice of it that the tensors lie in. The memory starts as
    zeros. For a group with a pool, the caller may give a `filler` instead, such as the bytes of a NaN. Those bytes are
    repeated through the whole block, and stay in the pool's untouched rows.
    """

    def __init__(self, tensors: Mapping[str, Tensor], margin: int = 0, filler: bytes | None = None) -> None:
        self.tensors = tensors
        low, high = _bytes_covered(tensors)
        aligned_low = low // ALIGNMENT * ALIGNMENT
        self._index_of_offset_zero = margin - aligned_low  # an index in `memory`, which may lie outside it
        self.used = slice(self._index_of_offset_zero + low, self._index_of_offset_zero + high)
        # The bytes that `memory` repeats from its first byte on, or None if it starts as zeros.
        self.pattern = None if filler is None else self._align_filler(filler)
        size = self.used.stop + margin
        self.memory = _aligned_zeros(size) if self.pattern is None else filled_memory(size, self.pattern)

    def _align_filler(self, filler: bytes) -> bytes:
        """Return the filler, rotated so that one of its repeats begins at the first element of the first pool."""
        first_pool = next(iter(tensors_with_touched_rows(self.tensors)))
        shift = -self.start(first_pool) % len(filler)
        return filler[shift:] + filler[:shift]

    def start(self, name: str) -> int:
        """Return the index in `memory` of the tensor's first element."""
        return self._index_of_offset_zero + self.tensors[name].offset

    def view(self, name: str, memory: Array | None = None) -> Array:
        """Return an array that views the tensor in this block, or at the same place in another `memory`."""
        if memory is None:
            memory = self.memory
        return view_elements(memory, self.tensors[name], self.start(name))

    def read(self, name: str, memory: Array | None = None) -> Array:
        """Return the tensor's values: what `view` returns, or a copy of the touched rows if the tensor is a pool."""
        return select_touched_rows(self.view(name, memory), self.tensors[name])

    def mark(self, name: str) -> None:
        """Set each byte of the tensor's elements to 1. Of a pool, only the touched rows are marked.

        In a block of zeros, `find_marked` can then tell which elements of another tensor overlap this one.
        """
        indices = self.tensors[name].touched_rows
        self._bytes_of_elements(name)[... if indices is None else list(indices)] = 1

    def find_marked(self, name: str) -> Array:
        """Return, for each of the tensor's values, whether `mark` has set any of its bytes."""
        return np.asarray(select_touched_rows(self._bytes_of_elements(name), self.tensors[name]).any(axis=-1))

    def _bytes_of_elements(self, name: str) -> Array:
        """Return a view of a tensor's memory, with one more axis for the bytes of each element."""
        tensor = self.tensors[name]
        shape, strides = (*tensor.shape, tensor.itemsize), (*tensor.byte_strides, 1)
        return np.ndarray(shape, np.uint8, self.memory, self.start(name), strides)


def _bytes_covered(tensors: Mapping[str, Tensor]) -> tuple[int, int]:
    """Return the offsets at which the bytes of a storage group's elements begin and end."""
    bounds = []
    for tensor in tensors.values():
        start, end = tensor.relative_byte_range
        bounds += [tensor.offset + start, tensor.offset + end]
    return min(bounds), max(bounds)


def tensors_with_touched_rows(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the pools among these tensors, except for those whose touched rows are not known."""
    return {name: tensor for name, tensor in tensors.items() if tensor.rows and tensor.rows.indices is not None}


def storage_groups(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Return the storage groups of these tensors. Each group maps names to tensors."""
    groups: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        group = groups.setdefault(tensor.group or name, {})  # `tensor.group` names the tensor whose storage it shares
        group[name] = tensor
    return iter(groups.values())


def key_and_unique_address(adapter: Adapter, live: Any, device: str) -> tuple[DescriptionKey, int]:
    """Return a hashable description of a live tensor, and an address with which its overlaps can be found reliably.

    `adapter` is optrace's plugin for the tensor's framework. On a device such as Apple's MPS, an address is only a
    handle plus an offset, so tensors in separate allocations may seem to overlap. To prevent that, the number of the
    tensor's allocation is added to the address as its high bits, if the adapter can number allocations.
    """
    description_key, address = adapter.locate(live)
    if address and device != "cpu" and hasattr(adapter, "allocation_of"):
        address += (adapter.allocation_of(live) or 0) << _ADDRESS_BITS
    return description_key, address


def _aligned_zeros(size: int) -> Array:
    if size > _MMAP_THRESHOLD:
        # Pages that nobody touches cost nothing, so two elements 60 GB apart take two pages.
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE), np.uint8)
    padded = np.zeros(size + ALIGNMENT, np.uint8)
    address = addressof(c_char.from_buffer(padded.data))  # `padded.ctypes.data` takes longer than all the rest
    padding = -address % ALIGNMENT
    return padded[padding : padding + size]
