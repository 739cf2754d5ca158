"""CPU memory that is filled with a repeated pattern of bytes, and that uses almost no RAM until it is written.

One small file of the pattern, a *tile*, is mapped again and again. The mappings are private, so a page is copied when
it is first written. A KV cache of many gigabytes can thus be full of NaN, and take only the memory of its written rows.
"""

import ctypes
import math
import mmap
from collections.abc import Iterator

import numpy as np

from optrace.model.elements import Array

# Python names this flag only from 3.13 on. `MAP_POPULATE` exists only on Linux, where the flag's value is 0x4000.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MAP_POPULATE") else 0)
_MAP_FIXED = 0x10  # on Linux and on macOS; Python does not name it

_SMALLEST_TILE = 1 << 18  # bytes
_MOST_TILES = 2048  # Linux allows a process about 65,000 mappings.
_LONGEST_RANGE = 8 << 20  # bytes; the most that `split_range` yields at once

# This Linux file has a 64-bit entry for each page of the process. Three of its bits say whether the page is in RAM, is
# in swap, or still belongs to a mapped file.
_PAGE_TABLE = "/proc/self/pagemap"
_IN_MEMORY, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))

# This is C's `mmap`, which can map a file at a chosen address. Python's `mmap` cannot.
_map_at = ctypes.CDLL(None, use_errno=True).mmap
_map_at.restype = ctypes.c_void_p
_map_at.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)


def filled_memory(size: int, pattern: bytes) -> Array:
    """Return `size` bytes that start at a page, and that repeat the pattern. Raises `OSError` if there is no room."""
    import tempfile  # It is slow to import, and few cases need it.

    unit = math.lcm(len(pattern), mmap.PAGESIZE)  # A tile has whole pages, and whole repeats of the pattern.
    tile_size = unit * (1 + max(_SMALLEST_TILE, size // _MOST_TILES) // unit)
    tile_count = 1 + size // tile_size
    # This reserves the addresses. When it is freed, the tiles that have taken its place are unmapped too.
    memory = np.frombuffer(mmap.mmap(-1, tile_count * tile_size, mmap.MAP_PRIVATE | MAP_NORESERVE), np.uint8)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | MAP_NORESERVE
    with tempfile.TemporaryFile() as tile:
        tile.write(pattern * (tile_size // len(pattern)))
        tile.flush()
        for address in range(memory.ctypes.data, memory.ctypes.data + memory.size, tile_size):
            if _map_at(address, tile_size, access, flags, tile.fileno(), 0) != address:
                raise OSError(ctypes.get_errno(), f"cannot map {size:,} bytes")
    return memory[:size]


def ranges_maybe_written(memory: Array) -> Iterator[slice]:
    """Yield short ranges that cover all that was written to memory from `filled_memory`, in ascending order.

    On Linux, the ranges cover only the pages that were copied because of a write. On other systems, the ranges cover
    all the memory.
    """
    page_count = 1 + (memory.size - 1) // mmap.PAGESIZE
    try:
        entries = np.fromfile(_PAGE_TABLE, np.uint64, page_count, offset=memory.ctypes.data // mmap.PAGESIZE * 8)
    except OSError:
        entries = np.empty(0, np.uint64)
    if entries.size != page_count:
        yield from split_range(0, memory.size)
        return
    is_copied = (entries & (_IN_MEMORY | _SWAPPED) != 0) & (entries & _OF_A_FILE == 0)
    # These are the byte offsets at which each run of copied pages starts and stops.
    edges = np.flatnonzero(np.diff(is_copied, prepend=False, append=False)) * mmap.PAGESIZE
    for start, stop in edges.reshape(-1, 2).tolist():
        yield from split_range(start, min(stop, memory.size))


def split_range(start: int, stop: int) -> Iterator[slice]:
    """Yield the range of bytes in pieces that are small enough to be copied and compared one at a time."""
    for piece_start in range(start, stop, _LONGEST_RANGE):
        yield slice(piece_start, min(piece_start + _LONGEST_RANGE, stop))
