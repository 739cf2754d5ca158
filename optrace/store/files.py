"""Naming, writing and finding files in a folder that threads, processes and ranks share without locks.

A file gets its final name only when it is whole, so `kill -9` never leaves half a file under that name.
"""

import ctypes
import itertools
import os
import re
from collections.abc import Callable
from functools import lru_cache
from io import FileIO
from typing import Any

import xxhash

# Linux writes a quarter faster into blocks that were reserved first. `os.posix_fallocate` is not used, because it
# imitates reserving, slowly, on file systems that cannot do it.
_fallocate = getattr(ctypes.CDLL(None), "fallocate64", None)
_RESERVE_ABOVE_BYTES = 1 << 20

_MAX_NAME_BYTES = 120

# Returns the hash of any buffer, in hex. The parameter's type is `Any` since NumPy's stubs do not call arrays buffers.
digest: Callable[[Any], str] = xxhash.xxh3_128_hexdigest

_name_counter = itertools.count()
_process_token = os.urandom(4).hex()


class Appender(FileIO):
    """An unbuffered file to append to. It stays open while it is referred to, and then closes without a warning."""

    def __init__(self, path: str) -> None:
        super().__init__(path, "a")

    def __del__(self) -> None:
        self.close()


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
    os.close(create_and_keep_open(path, data))


def create_and_keep_open(path: str, data: Any) -> int:
    """Write a new file as `create_file` does, but leave it open, and return its descriptor."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, 0o666)
    try:
        if _fallocate and len(data) > _RESERVE_ABOVE_BYTES:
            _fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(len(data)))
        write_at(descriptor, data, 0)
    except BaseException:
        os.close(descriptor)
        os.unlink(path)
        raise
    return descriptor


def write_at(descriptor: int, data: Any, position: int) -> None:
    """Write all of `data` at a position in an open file, in as many system calls as that takes."""
    written = os.pwrite(descriptor, data, position)
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], position + written)


def rename_unless_present(temporary: str, path: str) -> None:
    """Rename `temporary` to `path`, or delete it if `path` exists. Names are digests, so both have the same content."""
    if os.access(path, os.F_OK):
        os.unlink(temporary)
    else:
        os.rename(temporary, path)


def write_atomically(path: str, data: Any) -> None:
    """Write a file that appears whole or not at all. A file that is already at `path` is kept."""
    temporary = f"{os.path.dirname(path)}/.{unique_name()}.tmp"
    create_file(temporary, data)
    rename_unless_present(temporary, path)


def try_link(existing: str, path: str) -> bool:
    """Try to make `path` a hard link to `existing`, and return whether that worked.

    Some file systems have no hard links, and ext4 allows only 65,000 to a file.
    """
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.link(existing, path)
    except OSError:
        return False
    return True


def _renew_process_token() -> None:
    """Keep a forked child from making the same names as its parent."""
    global _process_token
    _process_token = os.urandom(4).hex()


os.register_at_fork(after_in_child=_renew_process_token)
