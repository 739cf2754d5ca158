"""Copying a large input that an op only reads, such as a table of embeddings, with few passes over memory.

The base class, `HostGroup`, copies an input for a kernel. Afterwards it reads both the copy and the original, to see
whether the kernel has written to the copy. Here the input is hashed in *pieces* that fit in the processor's cache. A
piece whose copy is left from an earlier call is not copied again, and a write shows in the hashes of the copy alone.

The arguments `original` and `copy` are addresses.
"""

import ctypes
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_128_digest

from optrace.live.judging.copy_buffer import CopyBuffer
from optrace.live.judging.groups import PIECE_BYTES, HostGroup

# A smaller input and its copy stay in the cache, where comparing them is quicker than hashing.
LARGE_GROUP_BYTES = 16 << 20


class LargeHostGroup(HostGroup):
    """A large input in host memory, with any other inputs that share its memory.

    Its copy lies in a block of memory of its own, `buffer.for_large_input`.
    """

    def copy(self, original: int, buffer: CopyBuffer, tensors: list[Any], has_bytes_already: bool = False) -> int:
        """Copy the pieces that the block lacks, and return the copy's address.

        `tensors` has the call's inputs. Those of this group are replaced by tensors that view the copy.
        """
        block = buffer.for_large_input
        block.reserve(self.needed_buffer_bytes)
        address = block.address + self.start_in_buffer
        reusable_hashes = block.hash_by_piece_address if block.is_known_to_match_hashes else {}
        block.is_known_to_match_hashes = False  # The kernel is about to get the copy, and may write to it.
        block.hash_by_piece_address = {}
        for offset, piece in self._pieces(original):
            piece_hash = block.hash_by_piece_address[address + offset] = xxh3_128_digest(piece)
            if piece_hash != reusable_hashes.get(address + offset):
                ctypes.memmove(address + offset, original + offset, len(piece))
        return super().copy(original, block, tensors, has_bytes_already=True)

    def is_copy_intact(self, copy: int, original: int, buffer: CopyBuffer) -> bool:
        """Return whether nothing has written to the copy or just outside it. The original is not read."""
        block = buffer.for_large_input
        hashes = {copy + offset: xxh3_128_digest(piece) for offset, piece in self._pieces(copy)}
        block.is_known_to_match_hashes = hashes == block.hash_by_piece_address
        return block.is_known_to_match_hashes and not self.is_overrun(copy, buffer)

    def is_overrun(self, copy: int, buffer: CopyBuffer) -> bool:
        """Return whether something has written just outside the copy."""
        return super().is_overrun(copy, buffer.for_large_input)

    def _pieces(self, address: int) -> Iterator[tuple[int, memoryview]]:
        """Yield the offset and the bytes of each piece of the original or the copy that begins at this address.

        The last piece comes first. An op reads from start to end, so the cache has the end after an op has run, and it
        should have the start before an op runs.
        """
        memory = memoryview((ctypes.c_char * self.span_bytes).from_address(address))
        for offset in reversed(range(0, self.span_bytes, PIECE_BYTES)):
            yield offset, memory[offset : offset + PIECE_BYTES]
