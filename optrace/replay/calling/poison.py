"""Making a kernel's omissions and oversteps visible: poison in its buffers, and guard bands around them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array, compact, stored_count

if TYPE_CHECKING:
    from optrace.model.record import Tensor
    from optrace.runtime.memory import HostBlock

GUARD_BYTES = 4096
_LARGEST_GUARDED_GAPS = 256 << 20
_UNWRITTEN = 0x25

# Signalling NaNs, since arithmetic changes their bits: even `x[n] *= 2` past the end leaves a trace.
_NANS = {"float16": 0x7D00, "bfloat16": 0x7F80, "float32": 0x7FA5A500, "float64": 0x7FF5A5A5A5A5A500}
_NANS |= {"complex32": 0x7D00, "complex64": _NANS["float32"], "complex128": _NANS["float64"]}


@cache
def _pattern(name: str, mark: int) -> bytes:
    """One element of poison. Each buffer has its own mark, so copying one's guard to another's shows."""
    dtype = DTYPES[name]
    if name in _NANS:
        parts = 2 if dtype.kind == "complex" else 1
        return (_NANS[name] | mark).to_bytes(dtype.size // parts, "little") * parts
    if dtype.inexact and mark == _UNWRITTEN:
        return b"\x80" if name.endswith("fnuz") else b"\x07" if "float4" in name else b"\xff"  # NaN, if it has one
    return bytes([0x80 | mark]) * dtype.size


def poison(tensor: Tensor) -> Array:
    """What an output buffer holds before the call."""
    return np.ndarray(
        tensor.shape, numpy_dtype(tensor.dtype), _pattern(tensor.dtype, _UNWRITTEN), 0, (0,) * len(tensor.shape)
    )


def still_poisoned(array: Array, dtype: str) -> Array:
    element = np.dtype(f"V{array.itemsize}" if array.itemsize > 8 else f"u{array.itemsize}")
    little = array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array
    return np.asarray(little.view(element) == np.frombuffer(_pattern(dtype, _UNWRITTEN), element)[0])


def is_unmistakable(dtype: str) -> bool:
    """Whether no honest result could look like this dtype's poison."""
    return dtype in _NANS or dtype == "bool" or DTYPES[dtype].size >= 4


class Guard:
    """Fills what none of a block's tensors can see, and later tells whether the kernel wrote there."""

    def __init__(self, block: HostBlock, number: int) -> None:
        self._block = block
        first = next(iter(block.tensors.values()))
        self._band = _pattern(first.dtype, 1 + number % 31) * (GUARD_BYTES // first.itemsize)
        used = block.used
        visible = sum(stored_count(tensor, "memory") * tensor.itemsize for tensor in block.tensors.values())
        has_gaps = len(block.tensors) > 1 or first.strides is not None
        # Filling the gaps of a few rows in a vast cache would take the memory that the case was built to spare.
        self._guards_gaps = has_gaps and used.stop - used.start <= max(_LARGEST_GUARDED_GAPS, 8 * visible)
        self._before, self._after = slice(used.start - GUARD_BYTES, used.start), slice(used.stop, None)
        if self._guards_gaps:
            block.memory[used] = self._filler()
        block.memory.data[self._before] = block.memory.data[self._after] = self._band

    def _filler(self) -> Array:
        return np.resize(np.frombuffer(self._band, np.uint8), self._block.used.stop - self._block.used.start)

    def breach(self, memory: Array) -> str | None:
        """Where the kernel wrote outside its tensors, given the block's memory after the call."""
        names = " and ".join(self._block.tensors)
        for side, band in (("after the end", self._after), ("before the start", self._before)):
            if memory[band].tobytes() != self._band:
                return f"wrote {side} of {names}"
        if not self._guards_gaps:
            return None
        touched = np.zeros(memory.size, np.uint8)
        np.not_equal(memory[self._block.used], self._filler(), out=touched[self._block.used].view(bool))
        for name, tensor in self._block.tensors.items():
            elements = compact(self._block.view(name, touched), tensor)
            elements[...] = np.zeros(tensor.itemsize, np.uint8).view(elements.dtype)[0]
        return f"wrote between the elements of {names}" if touched.any() else None


_M_PERTURB = -6
_mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # glibc's
_CACHED_BYTES = 1032  # NumPy and glibc hand out freed blocks up to this size untouched, seven of a size each


@contextmanager
def poisoned_allocations(sizes: Iterable[int]) -> Iterator[None]:
    """Host memory that the kernel allocates itself starts as NaN, not as some earlier call's right answer."""
    for size in sizes:
        if 0 < size <= _CACHED_BYTES:
            stale = np.frombuffer(b"\xff" * size, np.uint8)
            [stale.copy() for _ in range(16)]
    if _mallopt:
        _mallopt(_M_PERTURB, 0x100)  # malloc fills with the complement of the low byte
    try:
        yield
    finally:
        if _mallopt:
            _mallopt(_M_PERTURB, 0)
