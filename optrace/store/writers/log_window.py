"""A window: the part of a log file that one process fills with lines, and reuses when the log may not grow.

A log has a line of JSON as each call begins, and another as it ends. The unused part of a window is spaces, and then
one newline. Each line is written with its newline in front. So the spaces are always at the end of the last line, and
every line of the file is valid JSON at all times.
"""

import resource
from collections.abc import Callable
from os import SEEK_CUR, lseek, pwrite
from threading import RLock

import msgspec

from optrace.store.log.entries import MissingCalls
from optrace.store.log.lines import DECODING_ERRORS
from optrace.store.writers.reopening_file import ReopeningFile

# Only this many bytes at the end of a window are ever reused. They hold the latest few thousand calls.
_MOST_REUSED_BYTES = 1 << 20


class _CallLine(msgspec.Struct, gc=False):
    """The fields of a log's line that are needed in order to drop its call and to count that call as missing."""

    call: int  # the call's number, which is the same in the lines that begin and end the call
    time: int
    op: str = ""
    case: str | None = ""  # the id of the test case as which the call was saved, or None if it was not saved
    omitted: str = ""  # the reason, if the call was not saved because of the limit on disk space

    @property
    def is_counted_as_missing(self) -> bool:
        """Whether the line ends a call that could not be saved, and that the log already counts as missing."""
        return self.case is None and not self.omitted


_decode_call_line = msgspec.json.Decoder(_CallLine).decode
encode_json_into = msgspec.json.Encoder().encode_into  # takes an object, a buffer, and where to begin in the buffer


class LogWindow:
    """The part of a log file that has one process's lines. Its final newline is at the position `end`.

    The caller must hold `lock` for every method except `append`, which takes the lock itself.
    """

    def __init__(self, make_room: Callable[[int], None]) -> None:
        """`make_room(size)` is called when a line does not fit. It must make `size` bytes free, or raise `OSError`."""
        self.lock = RLock()
        self._make_room = make_room
        self._line = bytearray(b"\n")  # Every line is encoded into this one buffer, which saves growing a new one.
        self.place(ReopeningFile(""), 0, 0)

    def place(self, file: ReopeningFile, start: int, end: int) -> None:
        """Put the window on the bytes from `start` to `end` of a file. Those bytes must all be spaces."""
        self.file = file
        self.kept_until = start  # Lines before this byte are never dropped.
        self.position = start  # where the next line goes
        self.end = end
        # The bytes from `position` up to here are known to be spaces. A failed write may leave a part of a line, and
        # this is then less than `end`.
        self._blank_until = end

    @property
    def free_bytes(self) -> int:
        return self.end - self.position

    def append(self, entry: msgspec.Struct) -> None:
        """Write an entry as a line of JSON.

        This runs twice for every recorded call. So it takes the lock without `with`, which costs twice as much. It also
        tries `pwrite` directly, before it falls back to the slower `self.file.write_at`.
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
                # The user's program may have closed the descriptor and reused its number. It is still ours if its
                # offset is `file.mark`, an unusual value that was set when the file was opened.
                if lseek(file.descriptor, 0, SEEK_CUR) == file.mark and pwrite(file.descriptor, line, position) == size:
                    return
            except OSError:
                pass  # `_write_carefully` opens the file if it was closed, and raises any other error.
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
        """Erase what a failed write has left, and make sure that `size` bytes are free."""
        if self._blank_until < self.end:
            self.file.write_at(b" " * self.free_bytes, self.position)
            self._blank_until = self.end
        if size > self.free_bytes:
            self._make_room(size)

    def resize_file(self, size: int) -> None:
        """Change the file's size, and move the window's end with it. The window must be the last part of the file.

        If the file can grow only partly, the window keeps the bytes that were added, and `OSError` is raised.
        """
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

    def drop_older_calls(self, reason: str, count_dropped: Callable[[MissingCalls], None]) -> None:
        """Free about half of the window's reusable part, by dropping the oldest calls in it that have ended.

        `count_dropped` is called before those calls are overwritten, so that they are counted even after `kill -9`.
        """
        largest_file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if 0 <= largest_file < self.position:
            return  # The system's limit on file size would refuse a part of the write below.
        start = max(self.kept_until, self.position - _MOST_REUSED_BYTES)
        rest_of_line, *lines = self.file.read_at(start, self.position - start).split(b"\n")
        start += len(rest_of_line)
        older_count = min(len(lines), len(lines) // 2 + 2)
        kept_lines, dropped = _split_off_ended_calls(lines[:older_count], reason)
        if dropped is not None:
            count_dropped(dropped)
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
    return kept_lines, MissingCalls(reason, calls=len(begins), time=first.time, ops=ops, first_call=first.call)
