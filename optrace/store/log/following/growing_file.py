"""Reading the new lines of a log that another process is writing.

A log does not simply grow at its end. Its writer pads it with spaces, and later writes lines over those. Past the disk
limit, the writer also moves the latest lines back over older ones.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from optrace.store.log.lines import DECODING_ERRORS

Decoded = TypeVar("Decoded")

_CHUNK_BYTES = 1 << 20
_FARTHEST_MOVE = 2 << 20  # A writer reuses only the last megabyte of its file.


class GrowingFile(Generic[Decoded]):
    """A log file, and the place up to which it has been read."""

    def __init__(self, path: Path, decode: Callable[[bytes], Decoded]) -> None:
        self.times_moved = 0  # how often lines have moved. After that, some lines are read a second time.
        self._path = path
        self._decode = decode
        self._offset = 0
        self._last_line = b""  # It ends at `_offset`, unless lines have moved.

    def read_new_lines(self) -> list[Decoded]:
        """Return some of the lines that have not been read yet, decoded. The list is empty only if there are none."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                return self._read_from(file.fileno())
        except FileNotFoundError:
            return []

    def _read_from(self, descriptor: int) -> list[Decoded]:
        if os.pread(descriptor, len(self._last_line), self._offset - len(self._last_line)) != self._last_line:
            self._offset = max(0, min(self._offset, os.fstat(descriptor).st_size) - _FARTHEST_MOVE)
            self._last_line = b""
            self.times_moved += 1
        size = _CHUNK_BYTES
        while not (lines := self._decode_lines(_read_settled_lines(descriptor, self._offset, size))):
            if self._offset + size >= os.fstat(descriptor).st_size:
                break
            size *= 2  # A line, or the padding before it, is longer than the chunk.
        return lines

    def _decode_lines(self, texts: list[bytes]) -> list[Decoded]:
        """Decode the lines that start at `_offset`, and move that to the end of the last one that can be decoded.

        So a line that is only half written is read again the next time.
        """
        lines = []
        position = self._offset
        for text in texts:
            with suppress(*DECODING_ERRORS):
                lines.append(self._decode(text))
                self._last_line = text.rstrip()
                self._offset = position + len(self._last_line)
            position += len(text) + 1
        return lines


def _read_settled_lines(descriptor: int, offset: int, size: int) -> list[bytes]:
    """Return the lines in a part of a file, up to the first one that is being written.

    A read that overlaps with writes may see one line missing and a later one whole, so the part is read twice.
    """
    first_lines = os.pread(descriptor, size, offset).split(b"\n")
    second_lines = os.pread(descriptor, size, offset).split(b"\n")
    settled = []
    for first, second in zip(first_lines, second_lines, strict=False):
        if first != second:
            break
        settled.append(first)
    return settled
