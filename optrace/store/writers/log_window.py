"""A window: the part of a log file that one process fills with lines, and can reuse once the log may not grow.

The unused part of a window is spaces, and then one newline. Each line is written with its newline in front, so the
spaces follow the last line, and every line of the file is valid JSON at all times.
"""

import resource
from collections.abc import Callable
from os import SEEK_CUR, lseek, pwrite
from threading import RLock

import msgspec

from optrace.store.log.entries import MissingCalls
from optrace.store.log.lines import DECODING_ERRORS
from optrace.store.writers.reopening_file import ReopeningFile

MOST_REUSED_BYTES = 1 << 20  # room for the latest few thousand calls


class _CallLine(msgspec.Struct, gc=False):
    """The fields of a line of a call log or an event log that matter when its call is dropped."""

    call: int
    time: int
    op: str = ""
    case: str | None = ""  # the id of the call's case, or None if it has none
    omitted: str = ""  # why its case was left out on purpose

    @property
    def is_counted_as_missing(self) -> bool:
        """Whether the line ends a call that could not be recorded, and that the log counts already."""
        return self.case is None and not self.omitted


_decode_call_line = msgspec.json.Decoder(_CallLine).decode
encode_json_into = msgspec.json.Encoder().encode_into  # takes an object, a buffer, and where to begin in the buffer


class LogWindow:
    """The lines of one process, up to the final newline at the byte `end`. Hold `lock` for all but `append`."""

    def __init__(self, make_room: Callable[[int], None]) -> None:
        """`make_room(size)` is called when a line does not fit. It must make `size` bytes free, or raise `OSError`."""
        self.lock = RLock()
        self._make_room = make_room
        self._line = bytearray(b"\n")  # Every line is encoded into this one buffer, which saves growing a new one.
        self.place(ReopeningFile(""), 0, 0)

    def place(self, file: ReopeningFile, start: int, end: int) -> None:
        """Start again, in a part of a file that is blank."""
        self.file = file
        self.kept_until = start  # Lines before this byte are never dropped.
        self.position = start  # where the next line goes
        self.end = end
        self._blank_until = end  # less than `end` if a failed write may have left a part of a line

    @property
    def free_bytes(self) -> int:
        return self.end - self.position

    def append(self, entry: msgspec.Struct) -> None:
        """Write an entry as a line of JSON.

        This runs twice for every recorded call. So it takes the lock without `with`, which costs twice as much, and its
        first try does the work of `ReopeningFile.write_at` itself.
        """
        try:
            self.lock.acquire()
            line = self._line
            encode_json_into(entry, line, 1)
            size = len(line)
            if self.position + size > self._blank_until:
                self._prepare_for(size)
            position = self.position
            self.position = position + size
            file = self.file
            try:
                # The descriptor is still this file's if its offset is `mark`, an unusual value that was set on opening.
                if lseek(file.descriptor, 0, SEEK_CUR) == file.mark and pwrite(file.descriptor, line, position) == size:
                    return
            except OSError:
                pass  # The second try opens the file if it was closed, and raises any other error.
            self._write_carefully(bytes(line), position)
        finally:
            self.lock.release()

    def _write_carefully(self, line: bytes, position: int) -> None:
        """Write a line in as many tries as that takes. If the disk refuses, give its place to the next line."""
        try:
            self.file.write_at(line, position)
        except OSError:
            self.position = self._blank_until = position
            raise

    def _prepare_for(self, size: int) -> None:
        if self._blank_until < self.end:
            self.file.write_at(b" " * self.free_bytes, self.position)
            self._blank_until = self.end
        if size > self.free_bytes:
            self._make_room(size)

    def resize_file(self, size: int) -> None:
        """Move the end of a window that is the last part of its file. If the file cannot grow, it keeps what it got."""
        if size <= self.end:
            self.file.write_at(b"\n", size - 1)
            self.file.truncate(size)
            self.end = self._blank_until = size - 1
            return
        try:
            self.file.write_at(b"\n".rjust(size - self.end), self.end)
        except OSError:
            self.end = self._blank_until = max(self.file.size() - 1, self.end)
            self.file.write_at(b"\n", self.end)
            raise
        self.end = self._blank_until = size - 1

    def drop_older_calls(self, reason: str, count: Callable[[MissingCalls], None]) -> None:
        """Free about half of the reusable bytes, by dropping the oldest calls there that have ended.

        `count` is given those calls before they are overwritten, so that `kill -9` cannot lose calls uncounted.
        """
        largest_file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if 0 <= largest_file < self.position:
            return  # Only a part of the lines could be overwritten.
        start = max(self.kept_until, self.position - MOST_REUSED_BYTES)
        rest_of_line, *lines = self.file.read_at(start, self.position - start).split(b"\n")
        start += len(rest_of_line)
        older_count = min(len(lines), len(lines) // 2 + 2)
        kept_lines, dropped = _split_off_ended_calls(lines[:older_count], reason)
        if dropped is not None:
            count(dropped)
        text = b"\n".join([b"", *kept_lines, *lines[older_count:]])
        self.file.write_at(text.ljust(self.position - start), start)
        self.kept_until = start
        self.position = start + len(text)


def _split_off_ended_calls(lines: list[bytes], reason: str) -> tuple[list[bytes], MissingCalls | None]:
    """Return the lines to keep, and a count of the calls that are dropped.

    A call is dropped only if both the line that begins it and the line that ends it are among `lines`.
    """
    unpaired: dict[int, tuple[bytes, _CallLine]] = {}
    begins = []
    for text in lines:
        try:
            line = _decode_call_line(text)
        except DECODING_ERRORS:
            continue
        if line.call not in unpaired:
            unpaired[line.call] = (text, line)
            continue
        _, begin = unpaired.pop(line.call)
        if not line.is_counted_as_missing:
            begins.append(begin)
    kept_lines = [text for text, _ in unpaired.values()]
    if not begins:
        return kept_lines, None
    first = min(begins, key=lambda begin: begin.time)
    ops = list(dict.fromkeys(begin.op for begin in begins))
    return kept_lines, MissingCalls(reason, len(begins), first.time, ops, first.call)
