"""Copying a large input that the op only reads, such as a table of embeddings, with few passes over memory.

A *group* is those inputs of a call that share memory, or one input by itself. A `HostGroup` copies a group into a
`CopyBuffer`, and later reads both the copy and the original to see whether a function has written to the copy. Here
the group is hashed in *pieces* that fit in the processor's cache. A piece that the buffer still has from an earlier
call is not copied again, and a write shows in the hashes of the copy alone.

From `HostGroup` come `size`, the group's bytes; `_position` and `end`, where its copy starts in a block and how large
that block must be; and `_finish_copy`, which makes tensors that view the copy. An *overrun* is a write just outside a
copy.
"""

import ctypes
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_128_digest

from optrace.live.judging.copy_buffer import CopyBuffer
from optrace.live.judging.groups import HostGroup

LARGE_GROUP_BYTES = 16 << 20  # A smaller group and its copy stay in the cache, where comparing beats hashing.

_PIECE_BYTES = 512 << 10


class LargeHostGroup(HostGroup):
    """A large group in host memory. Its copy has the buffer's block `for_large_input` to itself."""

    def copy(self, original: int, buffer: CopyBuffer, tensors: list[Any]) -> int:
        block = buffer.for_large_input
        block.reserve(self.end)
        address = block.address + self._position
        reusable_hashes = block.piece_hashes if block.is_unwritten else {}
        block.is_unwritten = False  # A function is about to get the copy.
        block.piece_hashes = {}
        for offset, piece in self._pieces(original):
            piece_hash = block.piece_hashes[address + offset] = xxh3_128_digest(piece)
            if piece_hash != reusable_hashes.get(address + offset):
                ctypes.memmove(address + offset, original + offset, len(piece))
        self._finish_copy(block, tensors)
        return address

    def is_copy_intact(self, copy: int, original: int, buffer: CopyBuffer) -> bool:
        block = buffer.for_large_input
        hashes = {copy + offset: xxh3_128_digest(piece) for offset, piece in self._pieces(copy)}
        block.is_unwritten = hashes == block.piece_hashes
        return block.is_unwritten

    def is_overrun(self, copy: int, buffer: CopyBuffer) -> bool:
        return super().is_overrun(copy, buffer.for_large_input)

    def _pieces(self, address: int) -> Iterator[tuple[int, memoryview]]:
        """Yield the offset and the bytes of each piece of the original or the copy that begins at this address."""
        memory = memoryview((ctypes.c_char * self.size).from_address(address))
        for offset in range(0, self.size, _PIECE_BYTES):
            yield offset, memory[offset : offset + _PIECE_BYTES]
