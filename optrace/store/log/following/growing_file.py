"""Reading the new lines of a log that another process is writing.

A log does not simply grow at its end. Its writer pads it with spaces, and later writes lines over those spaces. When
the log may take no more disk space, the writer also *moves* its latest lines towards the start, so that they replace
older lines.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from optrace.store.log.lines import DECODING_ERRORS

Decoded = TypeVar("Decoded")

_CHUNK_BYTES = 1 << 20
# After lines have moved, reading goes back this far. That is enough, since a writer moves only its last megabyte.
_REREAD_BYTES = 2 << 20


class GrowingFile(Generic[Decoded]):
    """A log file, and the place up to which it has been read."""

    def __init__(self, path: Path, decode: Callable[[bytes], Decoded]) -> None:
        self.times_moved = 0  # how often the writer was seen to move lines. After a move, some lines are read again.
        self._path = path
        self._decode = decode
        self._offset = 0
        self._last_line = b""  # the last line that was read. It ends at `_offset`, unless lines have moved.

    def read_new_lines(self) -> list[Decoded]:
        """Return some of the lines that have not been read yet, decoded. The list is empty only if there are none."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                return self._read_from(file.fileno())
        except FileNotFoundError:
            return []

    def _read_from(self, descriptor: int) -> list[Decoded]:
        text_before_offset = os.pread(descriptor, len(self._last_line), self._offset - len(self._last_line))
        if text_before_offset != self._last_line:  # The writer has moved lines.
            self._offset = max(0, min(self._offset, os.fstat(descriptor).st_size) - _REREAD_BYTES)
            self._last_line = b""
            self.times_moved += 1
        size = _CHUNK_BYTES
        while not (lines := self._decode_lines(_read_settled_lines(descriptor, self._offset, size))):
            if self._offset + size >= os.fstat(descriptor).st_size:
                break
            size *= 2  # A line, or the padding before it, is longer than the chunk.
        return lines

    def _decode_lines(self, texts: list[bytes]) -> list[Decoded]:
        """Return the decoded lines of `texts`, which are the file's lines from `_offset` on.

        `_offset` advances to the end of the last line that can be decoded. So a half-written line is read again later.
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

    A read during a write may miss one line and still see a later one. So the part is read twice, and only the lines
    before the first difference count as settled.
    """
    first_lines = os.pread(descriptor, size, offset).split(b"\n")
    second_lines = os.pread(descriptor, size, offset).split(b"\n")
    settled = []
    for first, second in zip(first_lines, second_lines, strict=False):
        if first != second:
            break
        settled.append(first)
    return settled
