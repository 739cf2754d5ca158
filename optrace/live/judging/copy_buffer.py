"""The host memory into which a call's inputs are copied. It is reused, since new pages cost more than the copying."""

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
_MOST_KEPT_VIEWS = 4096

# The buffer of the latest watch that has ended. New pages for the next one can take as long as a model's whole step.
_spare_buffers: list["CopyBuffer"] = []


class CopyBuffer:
    """A block of memory that grows to the size of the largest call that has used it."""

    def __init__(self) -> None:
        self.size = 0
        self.address = 0
        self.memory = memoryview(b"")
        # These are tensors that view parts of the block, and that later calls use again.
        self.kept_views: BoundedCache[Hashable, list[Any]] = BoundedCache(_MOST_KEPT_VIEWS)
        self._storages: dict[str | None, Any] = {}  # the block as one tensor of bytes, by framework
        # These two are used in the block `for_large_input`, and describe the copy that was last made there.
        self.hash_by_piece_address: dict[int, bytes] = {}  # as each piece of the input was when it was copied
        self.is_known_to_match_hashes = False  # It is set once the copy has been checked after its use.

    @cached_property
    def for_large_input(self) -> "CopyBuffer":
        """A second block, in which the copy of a large input outlasts the calls that have only small inputs."""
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
        """Let the system take the block's pages back if it needs them. Until then, using them again costs nothing."""
        for buffer in (self, self.for_large_input):
            buffer.kept_views.clear()
            buffer.is_known_to_match_hashes = False
            with suppress(AttributeError, OSError):  # There is no block yet, or the system has no such advice.
                cast("mmap.mmap", buffer.memory.obj).madvise(mmap.MADV_FREE)

    def view(self, tensor: Tensor, start: int) -> Any:
        """Return a framework's tensor that fits this description, and whose first element is at byte `start`."""
        adapter = adapters.load(tensor.framework)
        if tensor.framework not in self._storages:
            # `True` asks the adapter to use this very memory, and not a copy of it.
            self._storages[tensor.framework] = adapter.upload(np.frombuffer(self.memory, np.uint8), "cpu", True)
        return adapter.view(self._storages[tensor.framework], tensor, start)


def take_spare_buffer() -> CopyBuffer:
    """Return the buffer that an earlier watch has left, or else a new one."""
    try:
        return _spare_buffers.pop()
    except IndexError:
        return CopyBuffer()


def keep_as_spare(buffer: CopyBuffer) -> None:
    """Keep a buffer for the next watch, in place of any other. The system may take its pages back meanwhile."""
    buffer.let_system_reclaim()
    _spare_buffers[:] = [buffer]
