"""Calling C through ctypes, and the special buffers that show a read or a write out of bounds."""

import ctypes
import hashlib
import mmap
import os
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np

SPARE_ELEMENTS = 256  # More than any kernel of the collection writes past a buffer.


def compile_beside(module_file):
    """Compile the C file that is named like this Python module, and return `call(function_name, *arguments)`.

    An array is passed as a pointer, a float as `float`, and an integer or a boolean as `long`.
    """
    source = Path(module_file).with_suffix(".c")
    library_path = source.parent / "__pycache__" / f"{hashlib.sha256(source.read_bytes()).hexdigest()[:16]}.so"
    if not library_path.exists():
        library_path.parent.mkdir(exist_ok=True)
        unfinished = library_path.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", unfinished, "-lm"], check=True)
        unfinished.rename(library_path)
    library = ctypes.CDLL(str(library_path))
    return lambda function_name, *arguments: library[function_name](*map(as_c_argument, arguments))


def as_c_argument(value):
    if isinstance(value, np.ndarray):
        return value.ctypes  # This keeps a temporary array alive until the call ends.
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_long(value)


def dense(array, dtype=np.float32):
    """Return the array in row-major order, copied only if it must be. Refuse any other dtype."""
    if array.dtype != dtype:
        raise TypeError(f"expected {np.dtype(dtype)}, not {array.dtype}")
    return np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"])


def beside_unreadable_page(array, *, side):
    """Return a copy of a small array that has an unreadable page just "before" or just "after" it."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for offset in (0, 2 * page):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0)
    start = page if side == "before" else 2 * page - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def result_and_overrun(library, op, *arguments):
    """Return the result of `op`, and whether it wrote past a 1-D buffer that it got from `library.empty`."""
    spares = []

    def empty_with_spare(count, dtype):
        buffer = library.zeros(count + SPARE_ELEMENTS, dtype=dtype)
        spares.append(buffer[count:])
        return buffer[:count]

    with mock.patch.object(library, "empty", empty_with_spare):
        result = op(*arguments)
    return result, any(spare.any() for spare in spares)
