"""Guards: a known bit pattern around a call's tensors and in the gaps between their elements.

If the pattern has changed after the call, the call wrote outside its tensors. A *block* is the host memory of the
tensors that share one storage.
"""

from collections.abc import Callable

import numpy as np

from optrace.model.elements import Array, count_stored_elements, in_memory_order
from optrace.replay.checking.poison import poison_element
from optrace.runtime.memory import HostBlock

GUARD_BYTES = 4096
_PATTERN_COUNT = 31  # Patterns differ in the low bits of an element. Every dtype has room for this many.

# A tensor may be a view of a few rows of a huge cache. Filling its gaps would take as much memory as the cache. So gaps
# are filled only if the block is at most this large, or at most this many times as large as the tensors' elements.
_LARGEST_BLOCK_WITH_FILLED_GAPS = 256 << 20
_LARGEST_RATIO_OF_BLOCK_TO_ELEMENTS = 8


class Guard:
    """Fills the bytes of a block that belong to none of its tensors, and later tells whether they were written.

    The block must have a margin of `GUARD_BYTES`. Each `block_number` gets its own pattern, so a kernel that copies
    past the ends of two buffers is caught too.
    """

    def __init__(self, block: HostBlock, block_number: int) -> None:
        self._block = block
        first_tensor = next(iter(block.tensors.values()))
        # These are the bytes of one element, with a value that a kernel is unlikely to write.
        element = poison_element(first_tensor.dtype, 1 + block_number % _PATTERN_COUNT)
        self._pattern = element * (GUARD_BYTES // first_tensor.itemsize)
        # `block.used` is the slice of the block's bytes that the tensors lie in.
        self._bytes_before = slice(block.used.start - GUARD_BYTES, block.used.start)
        self._bytes_after = slice(block.used.stop, None)
        may_have_gaps = len(block.tensors) > 1 or first_tensor.strides is not None
        # If `block.pattern` is set, the gaps already hold that other pattern, and the caller checks it for changes.
        self._guards_gaps = may_have_gaps and block.pattern is None and _can_afford_gaps(block)
        if self._guards_gaps:
            block.memory[block.used] = self._pattern_over_used_bytes()
        block.memory.data[self._bytes_before] = self._pattern
        block.memory.data[self._bytes_after] = self._pattern

    def find_out_of_bounds_write(self, read: Callable[[slice], Array]) -> str | None:
        """Say where the kernel wrote outside its tensors, if it did. `read` gives the block's bytes after the call."""
        names = " and ".join(self._block.tensors)
        if read(self._bytes_after).tobytes() != self._pattern:
            return f"wrote after the end of {names}"
        if read(self._bytes_before).tobytes() != self._pattern:
            return f"wrote before the start of {names}"
        if self._guards_gaps and self._has_written_gap(read(slice(None))):
            return f"wrote between the elements of {names}"
        return None

    def _has_written_gap(self, memory: Array) -> bool:
        used = self._block.used
        differs = np.zeros(memory.size, np.uint8)  # 1 for each byte that differs from the pattern
        np.not_equal(memory[used], self._pattern_over_used_bytes(), out=differs[used].view(bool))
        # The tensors' own bytes are cleared, which leaves only the gaps.
        for name, tensor in self._block.tensors.items():
            elements = in_memory_order(self._block.view(name, differs), tensor)
            elements[...] = np.zeros(tensor.itemsize, np.uint8).view(elements.dtype)[0]
        return bool(differs.any())

    def _pattern_over_used_bytes(self) -> Array:
        used = self._block.used
        return np.resize(np.frombuffer(self._pattern, np.uint8), used.stop - used.start)


def _can_afford_gaps(block: HostBlock) -> bool:
    """Return whether the block is small or dense enough for its gaps to be filled."""
    element_bytes = sum(count_stored_elements(tensor, "memory") * tensor.itemsize for tensor in block.tensors.values())
    limit = max(_LARGEST_BLOCK_WITH_FILLED_GAPS, _LARGEST_RATIO_OF_BLOCK_TO_ELEMENTS * element_bytes)
    return block.used.stop - block.used.start <= limit
