"""Naming and writing files in a folder that many threads, processes and machines share without locks.

`write_atomically` gives a file its final name only when it is whole, so `kill -9` never leaves half a file there.
"""

import ctypes
import itertools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import xxhash

# Linux writes 25% faster into disk blocks that were reserved first. `os.posix_fallocate` is not used, because it falls
# back to slow writes on file systems that cannot reserve blocks.
_fallocate = getattr(ctypes.CDLL(None), "fallocate64", None)
_RESERVE_ABOVE_BYTES = 1 << 20

_MAX_NAME_BYTES = 120
_COMPARED_PIECE_BYTES = 1 << 20

# Returns the hash of any buffer, in hex. The parameter is `Any` because mypy does not accept an array as a buffer.
digest: Callable[[Any], str] = xxhash.xxh3_128_hexdigest

_name_counter = itertools.count()
_process_token = os.urandom(4).hex()  # a random text that sets this process's names apart from those of others


@lru_cache(4096)
def safe_name(text: str) -> str:
    """Return a file name for any text: short, not empty, and with no separator, leading dot or leading dash."""
    name = re.sub(r"^[.-]|[^\w.+-]", "_", text)
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") or "_"


def unique_name() -> str:
    """Return a name that no other thread, process or machine will make."""
    return f"{_process_token}-{next(_name_counter)}"


def create_file(path: str, data: Any) -> None:
    """Write a new file, and its folder if need be. If the writing fails, no file is left."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.close(create_and_keep_open(path, data))


def create_and_keep_open(path: str, data: Any) -> int:
    """Write a new file in a folder that exists, and return its descriptor. If the writing fails, no file is left."""
    descriptor = create_empty_file(path, len(data))
    try:
        write_at(descriptor, data, 0)
    except BaseException:
        os.close(descriptor)
        os.unlink(path)
        raise
    return descriptor


def create_empty_file(path: str, planned_size: int) -> int:
    """Create a file that `planned_size` bytes will be written to, and return its descriptor."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    if _fallocate and planned_size > _RESERVE_ABOVE_BYTES:
        _fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(planned_size))
    return descriptor


def write_at(descriptor: int, data: Any, position: int) -> None:
    """Write all of `data` at a position in an open file, in as many system calls as that takes."""
    written = os.pwrite(descriptor, data, position)
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], position + written)


def rename_or_delete(temporary: str, path: str) -> None:
    """Rename `temporary` to `path`, replacing any file there. If that fails, `temporary` is deleted."""
    try:
        os.rename(temporary, path)
    except OSError:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def write_atomically(path: str, data: Any) -> None:
    """Write a file that appears whole or not at all. Do nothing if `path` already has this content."""
    if not _has_content(path, memoryview(data)):
        temporary = f"{os.path.dirname(path)}/.{unique_name()}.tmp"
        create_file(temporary, data)
        rename_or_delete(temporary, path)


def _has_content(path: str, data: memoryview) -> bool:
    if not os.path.isfile(path) or os.path.getsize(path) != len(data):
        return False
    with open(path, "rb") as file:
        starts = range(0, len(data), _COMPARED_PIECE_BYTES)
        pieces = (data[start : start + _COMPARED_PIECE_BYTES].tobytes() for start in starts)
        return all(file.read(len(piece)) == piece for piece in pieces)


def _renew_process_token() -> None:
    """Keep a forked child from making the same names as its parent."""
    global _process_token
    _process_token = os.urandom(4).hex()


os.register_at_fork(after_in_child=_renew_process_token)
