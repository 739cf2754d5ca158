"""A file that stays open while the user's program runs.

The program may close any descriptor, as a daemon does, and its next file then gets the same number. So a descriptor
is checked before each use, by its mark: an unusual file offset, which is set when the file is opened. All reads and
writes here name their position, so they never move that offset.
"""

import itertools
import os
import sys
from os import SEEK_CUR, lseek, pwrite

from optrace.store.files import write_at

# Offsets from 1 to 2 GiB are valid on every file system. Each descriptor of a process gets another one.
_FIRST_MARK = 1 << 30
_mark_numbers = itertools.count(int.from_bytes(os.urandom(4)))


def new_mark() -> int:
    """Return an offset by which a descriptor can be told from all others."""
    return _FIRST_MARK + next(_mark_numbers) % _FIRST_MARK


class OwnFile:
    """An existing file, which is opened when it is used, and opened again if the program has taken its descriptor."""

    __slots__ = ("_descriptor", "_mark", "path")

    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        """Take over `descriptor`, if the caller has the file open already."""
        self.path = path
        self._descriptor = -1
        self._mark = -1
        if descriptor is not None:
            self._keep(descriptor)

    def write_at(self, data: bytes, position: int) -> None:
        """Write all of `data` at a position. This does the work of `_is_open` itself, since it runs on every call."""
        descriptor = self._descriptor
        try:
            if lseek(descriptor, 0, SEEK_CUR) == self._mark and pwrite(descriptor, data, position) == len(data):
                return
        except OSError:
            pass  # The second try opens the file if it was closed, and raises any other error.
        write_at(self._open(), data, position)

    def read_at(self, position: int, size: int) -> bytes:
        return os.pread(self._open(), size, position)

    def size(self) -> int:
        return os.fstat(self._open()).st_size

    def truncate(self, size: int) -> None:
        os.ftruncate(self._open(), size)

    def close(self) -> None:
        """Close the descriptor until the next use, unless it has become the program's."""
        if self._descriptor >= 0 and self._is_open():
            os.close(self._descriptor)
        self._descriptor = -1

    def __del__(self) -> None:
        if not self._is_finalizing():  # By then, this module's names may be gone.
            self.close()

    def _is_open(self) -> bool:
        try:
            return lseek(self._descriptor, 0, SEEK_CUR) == self._mark
        except OSError:
            return False

    def _open(self) -> int:
        """Return a descriptor that is this file's."""
        if not self._is_open():
            self._keep(os.open(self.path, os.O_RDWR))
        return self._descriptor

    def _keep(self, descriptor: int) -> None:
        self._mark = lseek(descriptor, new_mark(), os.SEEK_SET)
        self._descriptor = descriptor
