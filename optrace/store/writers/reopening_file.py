"""A file that stays open while the user's program runs, even though that program may close any file descriptor.

A daemon, for example, closes all descriptors. The next file that it opens may then get the same number as ours. So a
descriptor is checked before each use. When the file is opened, its offset is set to an unusual value, called its
*mark*. A descriptor that has another offset is no longer ours. All reads and writes here pass their position
explicitly, so they never move the offset.
"""

import itertools
import os
import sys
from os import SEEK_CUR, lseek

from optrace.store.files import write_at

# Offsets from 1 to 2 GiB are valid on every file system. Each descriptor of a process gets a different one.
_FIRST_MARK = 1 << 30
_mark_numbers = itertools.count(int.from_bytes(os.urandom(4)))


def new_mark() -> int:
    """Return a file offset that no other descriptor is likely to have."""
    return _FIRST_MARK + next(_mark_numbers) % _FIRST_MARK


class ReopeningFile:
    """An existing file, which is opened when it is used, and opened again if the program has closed its descriptor.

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
            self._adopt_descriptor(descriptor)

    def write_at(self, data: bytes, position: int) -> None:
        write_at(self._checked_descriptor(), data, position)

    def write_and_close(self, data: bytes, position: int) -> None:
        """Do what `write_at` and `close` do, with one check of the descriptor."""
        descriptor = self._checked_descriptor()
        self.descriptor = -1
        try:
            write_at(descriptor, data, position)
        finally:
            os.close(descriptor)

    def read_at(self, position: int, size: int) -> bytes:
        return os.pread(self._checked_descriptor(), size, position)

    def size(self) -> int:
        return os.fstat(self._checked_descriptor()).st_size

    def truncate(self, size: int) -> None:
        os.ftruncate(self._checked_descriptor(), size)

    def close(self) -> None:
        """Close the file until its next use. A descriptor that now belongs to the user's program is left open."""
        if self.descriptor >= 0 and self._owns_descriptor():
            os.close(self.descriptor)
        self.descriptor = -1

    def __del__(self) -> None:
        # While Python shuts down, this module's globals may have been cleared, so `close` could fail.
        if self.descriptor >= 0 and not self._is_finalizing():
            self.close()

    def _owns_descriptor(self) -> bool:
        try:
            return lseek(self.descriptor, 0, SEEK_CUR) == self.mark
        except OSError:
            return False

    def _checked_descriptor(self) -> int:
        """Return a descriptor of this file. Open the file first if the old descriptor is no longer ours."""
        if not self._owns_descriptor():
            self._adopt_descriptor(os.open(self.path, os.O_RDWR))
        return self.descriptor

    def _adopt_descriptor(self, descriptor: int) -> None:
        self.mark = lseek(descriptor, new_mark(), os.SEEK_SET)
        self.descriptor = descriptor
