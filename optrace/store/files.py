"""Writing files so that `kill -9` tears none, in folders that threads, processes and ranks share."""

import ctypes
import itertools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from io import FileIO
from typing import Any

import xxhash

from optrace.model.errors import CaseError

# Linux writes a quarter faster into reserved blocks. `os.posix_fallocate` would imitate that, slowly, where it cannot.
_reserve = getattr(ctypes.CDLL(None), "fallocate64", None)
_RESERVED_BYTES = 1 << 20

digest: Callable[[Any], str] = xxhash.xxh3_128_hexdigest  # of any buffer; NumPy's stubs do not call arrays that

_counter = itertools.count()
_process = os.urandom(4).hex()


class Appender(FileIO):
    """An unbuffered file that stays open for as long as it is referred to, and then closes without a warning."""

    def __init__(self, path: str) -> None:
        super().__init__(path, "a")

    def __del__(self) -> None:
        self.close()


@lru_cache(4096)
def safe_name(text: str) -> str:
    """A file name for text that may hold anything."""
    return re.sub(r"^[.-]|[^\w.+-]", "_", text).encode()[:120].decode(errors="ignore") or "_"


def unique_name() -> str:
    """A name that no other thread, process or machine will make."""
    return f"{_process}-{next(_counter)}"


def create_file(path: str, data: Any) -> None:
    os.close(create_open(path, data))


def create_open(path: str, data: Any) -> int:
    """Write a new file, and leave none if that fails. Returns its descriptor."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, 0o666)
    try:
        if _reserve and len(data) > _RESERVED_BYTES:
            _reserve(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(len(data)))
        write_at(descriptor, data, 0)
    except BaseException:
        os.close(descriptor)
        os.unlink(path)
        raise
    return descriptor


def write_at(descriptor: int, data: Any, position: int) -> None:
    written = os.pwrite(descriptor, data, position)
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], position + written)


def rename_unless_present(temporary: str, path: str) -> None:
    """Give a whole file its name. Names are digests, so a file that has the name already is left alone."""
    if os.access(path, os.F_OK):
        os.unlink(temporary)
    else:
        os.rename(temporary, path)


def write_atomically(path: str, data: Any) -> None:
    temporary = f"{os.path.dirname(path)}/.{unique_name()}.tmp"
    create_file(temporary, data)
    rename_unless_present(temporary, path)


def link(existing: str, path: str) -> bool:
    """Whether `path` could be made a hard link. Some file systems have none, and ext4 allows 65,000."""
    with suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.link(existing, path)
        return True
    return False


def value_file_path(case: os.PathLike[str], name: str) -> str:
    """The path of a regular file that a case names, which must lie in the case's folder or below it."""
    folder = os.path.realpath(os.path.dirname(case))
    if "\0" in name or not (path := os.path.realpath(os.path.join(folder, name))).startswith(folder + os.sep):
        raise CaseError(f"{case}: the value file {name!r} is outside the case's folder")
    if not os.path.isfile(path):
        raise CaseError(f"{case}: the value file {name} is missing")
    return path


def _renew() -> None:
    global _process
    _process = os.urandom(4).hex()


os.register_at_fork(after_in_child=_renew)
