"""Making the memory that a kernel allocates itself start as NaN. This is called *poisoning* the memory.

Freed memory may still hold the right answer of an earlier call. A kernel that leaves part of its result unwritten would
then pass by luck.
"""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from optrace.replay.calling.devices import DeviceInUse
from optrace.runtime import adapters

_NAN_BYTE = 0xFF  # Repeated, it is a NaN in every float dtype of 16 bits or more.

# glibc's `mallopt(M_PERTURB, value)` makes `malloc` fill new memory with the complement of the value's low byte.
_mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
_M_PERTURB = -6
_FILL_WITH_NAN_BYTES = 0x100
_DO_NOT_FILL = 0

# NumPy and glibc each keep seven freed blocks of every size up to this, and hand them out again without filling them.
_LARGEST_CACHED_BLOCK = 1032
_BLOCKS_TO_FILL_CACHES = 7 + 7
_PADDING_OF_ALIGNED_BLOCK = 112  # glibc looks for a block this much larger if PyTorch asks for 64-byte alignment
_NAN_BYTES = np.full(_LARGEST_CACHED_BLOCK + _PADDING_OF_ALIGNED_BLOCK, _NAN_BYTE, np.uint8)


def poisoned_allocations(devices: list[DeviceInUse], sizes: list[int]) -> AbstractContextManager[None]:
    """Return a context manager that fills new memory with NaN, on the host and on these devices.

    `devices` are the accelerators that the call uses, each with its framework. `sizes` are the sizes of the expected
    results, in bytes.
    """
    return _poisoned_on_devices_too(devices, sizes) if devices else _PoisonedHost(sizes)


@dataclass(slots=True)
class _PoisonedHost:
    """A context in which new host memory is NaN. Every replay enters it, and a class is quicker than a generator."""

    result_sizes: Iterable[int]  # in bytes

    def __enter__(self) -> None:
        for size in self.result_sizes:
            if 0 < size <= _LARGEST_CACHED_BLOCK:
                _fill_cached_blocks(size)
                _fill_cached_blocks(size + _PADDING_OF_ALIGNED_BLOCK)
        _sort_freed_blocks()
        if _mallopt:
            _mallopt(_M_PERTURB, _FILL_WITH_NAN_BYTES)

    def __exit__(self, *_: object) -> None:
        if _mallopt:
            _mallopt(_M_PERTURB, _DO_NOT_FILL)


def _fill_cached_blocks(size: int) -> None:
    blocks = list(map(np.ndarray.copy, [_NAN_BYTES[:size]] * _BLOCKS_TO_FILL_CACHES))
    del blocks  # Freeing them all at once puts them into the caches.


def _sort_freed_blocks() -> None:
    """Make glibc sort its recently freed blocks by size, which it does on any request too large for its caches.

    glibc fills a sorted block when it hands that block out. An unsorted block can pass through a cache, and so keep its
    old values.
    """
    bytearray(4 * _LARGEST_CACHED_BLOCK)


@contextmanager
def _poisoned_on_devices_too(devices: list[DeviceInUse], sizes: list[int]) -> Iterator[None]:
    with ExitStack() as poisoning:
        for device in devices:
            _fill_blocks_that_are_reused_first(device, sizes)
            # An adapter is optrace's interface to one framework. Only some adapters can fill a device's new tensors.
            if adapter := adapters.adapter_with_devices(device.framework):
                poisoning.enter_context(adapter.filling_allocations(device.name, _NAN_BYTE))
        poisoning.enter_context(_PoisonedHost(sizes))
        yield


def _fill_blocks_that_are_reused_first(device: DeviceInUse, sizes: list[int]) -> None:
    """Allocate and free a block of NaN of each size. A device's allocator reuses first what was freed last.

    This covers the results that a framework's own ops and its compiler allocate, since the adapter cannot fill those.
    """
    adapter = adapters.load(device.framework)
    # `upload` copies bytes to the device. `False` says that no other framework shares them.
    blocks = [adapter.upload(np.full(size, _NAN_BYTE, np.uint8), device.name, False) for size in sizes]
    del blocks
