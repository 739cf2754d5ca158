"""The host memory into which a call's inputs are copied.

It is reused from call to call, since getting new pages from the system takes longer than the copying.
"""

import ctypes
import mmap
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import numpy as np

from optrace.model.record import Tensor
from optrace.runtime import adapters
from optrace.runtime.bounded_cache import BoundedCache

_SMALLEST_SIZE = 1 << 20
_MAX_KEPT_VIEWS = 4096

# This has the buffer that the latest `optrace.watch` block left, if any. Getting new pages for the next block can take
# as long as one run of a model.
_spare_buffers: list["CopyBuffer"] = []


class CopyBuffer:
    """A block of memory that grows to the size of the largest call that has used it."""

    def __init__(self) -> None:
        self.size = 0
        self.address = 0
        self.memory = memoryview(b"")
        # These are tensors that view parts of the block. A caller keeps them here, under any key, for later calls.
        self.kept_views: BoundedCache[Hashable, list[Any]] = BoundedCache(_MAX_KEPT_VIEWS)
        self._storages: dict[str | None, Any] = {}  # the block as one tensor of bytes, by framework
        # The next two are used only in the buffer `for_large_input`, into which an input is copied in pieces. This is
        # the hash of each piece of the latest input, by the address of that piece's copy.
        self.hash_by_piece_address: dict[int, bytes] = {}
        # whether the pieces have been found to have those hashes still, after a function has used the copy
        self.is_known_to_match_hashes = False

    @cached_property
    def for_large_input(self) -> "CopyBuffer":
        """A second buffer, for one large input. Calls with only small inputs do not overwrite its copy."""
        return CopyBuffer()

    def reserve(self, size: int) -> None:
        """Make the block at least this large. If it has to grow, its content and its views are lost."""
        if size <= self.size:
            return
        self.kept_views.clear()
        self._storages.clear()
        self.is_known_to_match_hashes = False
        block = mmap.mmap(-1, max(size, _SMALLEST_SIZE), mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # Only Linux has huge pages, with which a large copy is quicker.
            block.madvise(mmap.MADV_HUGEPAGE)
        self.memory = memoryview(block)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        self.size = len(block)

    def let_system_reclaim(self) -> None:
        """Let the system take the block's pages back if it needs them. Until it does, reusing them costs nothing."""
        for buffer in (self, self.for_large_input):
            buffer.kept_views.clear()
            buffer.is_known_to_match_hashes = False
            with suppress(AttributeError, OSError):  # There is no block yet, or the system lacks MADV_FREE.
                cast("mmap.mmap", buffer.memory.obj).madvise(mmap.MADV_FREE)

    def view(self, tensor: Tensor, start: int) -> Any:
        """Return a framework's tensor with the dtype, shape and strides in `tensor`, which views this block.

        Its first element is at byte `start`.
        """
        adapter = adapters.load(tensor.framework)  # the module with the functions for this framework
        if tensor.framework not in self._storages:
            block = np.frombuffer(self.memory, np.uint8)
            self._storages[tensor.framework] = adapter.upload(block, "cpu", shared=True)  # This makes no copy.
        return adapter.view(self._storages[tensor.framework], tensor, start)


def take_spare_buffer() -> CopyBuffer:
    """Return the buffer that an earlier `optrace.watch` block has left, or else a new one."""
    try:
        return _spare_buffers.pop()
    except IndexError:
        return CopyBuffer()


def keep_as_spare(buffer: CopyBuffer) -> None:
    """Keep this buffer, and no other, for the next `optrace.watch` block. The system may take its pages meanwhile."""
    buffer.let_system_reclaim()
    _spare_buffers[:] = [buffer]
