"""A file that stays open while the user's program runs.

The program may close any descriptor, as a daemon does, and its next file then gets the same number. So a descriptor
is checked before each use, by its mark: an unusual file offset, which is set when the file is opened. All reads and
writes here name their position, so they never move that offset.
"""

import itertools
import os
import sys
from os import SEEK_CUR, lseek

from optrace.store.files import write_at

# Offsets from 1 to 2 GiB are valid on every file system. Each descriptor of a process gets another one.
_FIRST_MARK = 1 << 30
_mark_numbers = itertools.count(int.from_bytes(os.urandom(4)))


def new_mark() -> int:
    """Return an offset by which a descriptor can be told from all others."""
    return _FIRST_MARK + next(_mark_numbers) % _FIRST_MARK


class ReopeningFile:
    """An existing file, which is opened when it is used, and opened again if the program has taken its descriptor.

    `descriptor` may be used only while its offset is `mark`.
    """

    __slots__ = ("descriptor", "mark", "path")

    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        """Take over `descriptor`, if the caller has the file open already."""
        self.path = path
        self.descriptor = -1
        self.mark = -1
        if descriptor is not None:
            self._keep(descriptor)

    def write_at(self, data: bytes, position: int) -> None:
        write_at(self._open(), data, position)

    def write_and_close(self, data: bytes, position: int) -> None:
        """Do what `write_at` and `close` do, with one check of the descriptor."""
        descriptor = self._open()
        self.descriptor = -1
        try:
            write_at(descriptor, data, position)
        finally:
            os.close(descriptor)

    def read_at(self, position: int, size: int) -> bytes:
        return os.pread(self._open(), size, position)

    def size(self) -> int:
        return os.fstat(self._open()).st_size

    def truncate(self, size: int) -> None:
        os.ftruncate(self._open(), size)

    def close(self) -> None:
        """Close the descriptor until the next use, unless it has become the program's."""
        if self.descriptor >= 0 and self._is_open():
            os.close(self.descriptor)
        self.descriptor = -1

    def __del__(self) -> None:
        if self.descriptor >= 0 and not self._is_finalizing():  # By then, this module's names may be gone.
            self.close()

    def _is_open(self) -> bool:
        try:
            return lseek(self.descriptor, 0, SEEK_CUR) == self.mark
        except OSError:
            return False

    def _open(self) -> int:
        """Return a descriptor that is this file's."""
        if not self._is_open():
            self._keep(os.open(self.path, os.O_RDWR))
        return self.descriptor

    def _keep(self, descriptor: int) -> None:
        self.mark = lseek(descriptor, new_mark(), os.SEEK_SET)
        self.descriptor = descriptor
