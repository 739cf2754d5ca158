"""Streaming the lines of a log, and pairing the line that begins each call with the line that ends it."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import msgspec

Decoded = TypeVar("Decoded")  # a decoded line of a log. It has a `time`.

# `(key, is_begin, line)`. The line that begins a call has the same key as the line that ends it.
KeyedLine: TypeAlias = tuple[Hashable, bool, Decoded]

# A function that is called for a bad line, which is one that cannot be decoded. It gets the line's text, the line's
# number, the `time` of the last good line before it, and whether it is the last line of the file.
BadLineHandler: TypeAlias = Callable[[bytes, int, int, bool], None]

DECODING_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)

_BLOCK_BYTES = 1 << 16
_MAX_WAITING_CALLS = 10_000  # the most calls that are kept in memory while an earlier one has not ended


@dataclass
class LineDamage:
    """The lines of a log that could not be read."""

    bad_lines: int = 0  # how many lines cannot be read, not counting the file's last line
    first_bad_line: int = 0  # the number of the first such line, counted from 1
    is_last_line_bad: bool = False  # A crash or a full disk may cut the file's last line short.
    last_good_time: int = 0  # the time of the last good line before the first bad line

    def add(self, line_number: int, last_good_time: int, is_last: bool) -> None:
        if not self.bad_lines:
            self.last_good_time = last_good_time
        if is_last:
            self.is_last_line_bad = True
        else:
            self.bad_lines += 1
            self.first_bad_line = self.first_bad_line or line_number


def read_lines(path: Path, decode: Callable[[bytes], Decoded], on_bad_line: BadLineHandler) -> Iterator[Decoded]:
    """Return each line of a file, decoded. Blank lines are skipped, and bad lines are passed to `on_bad_line`."""
    return chain.from_iterable(read_blocks(path, decode, on_bad_line))


def read_blocks(path: Path, decode: Callable[[bytes], Decoded], on_bad_line: BadLineHandler) -> Iterator[list[Decoded]]:
    """Yield the decoded lines of a file in lists, so that no Python code has to run for each line.

    A bad line is reported after all the lines before it have been yielded, and before any later one is.
    """
    last_good_line: Any = None
    line_number = 0  # the number of the latest line that was yielded or reported
    with open(path, "rb") as file:
        while texts := file.readlines(_BLOCK_BYTES):
            end_of_block = line_number + len(texts)
            for part in _decode_block(texts, decode):
                if isinstance(part, list):
                    line_number += len(part)
                    last_good_line = part[-1]
                    yield part
                    continue
                line_number += 1
                if not part.isspace():
                    is_last = line_number == end_of_block and not file.peek(1)
                    on_bad_line(part, line_number, 0 if last_good_line is None else last_good_line.time, is_last)


def _decode_block(texts: list[bytes], decode: Callable[[bytes], Decoded]) -> list[list[Decoded] | bytes]:
    """Return, in order, lists of decoded lines and the text of each line that cannot be decoded."""
    try:
        return [list(map(decode, texts))]
    except DECODING_ERRORS:
        if len(texts) == 1:
            return [texts[0]]
    return [part for text in texts for part in _decode_block([text], decode)]


def pair_lines(read_log: Callable[[], Iterator[KeyedLine[Decoded]]]) -> Iterator[tuple[Decoded, Decoded | None]]:
    """Yield each call's begin and end, in the order of the begins. The end is None if the call never ended.

    If a begin has the same key as a call that has not ended, it starts a new call, and the earlier call never ended.

    A call that lasts long, or for ever, would keep all later calls waiting in memory. So when too many are waiting,
    `read_log` is called again, to read the log from its start and find the ends of all the long calls at once.
    """
    calls_begun = 0  # The first call that begins has the serial number 1, the second has 2, and so on.
    running: dict[Hashable, int] = {}  # the serial number of each call that has not ended, by its key
    waiting: deque[tuple[int, Decoded]] = deque()  # the serial number and the begin of each call not yet yielded
    ends: dict[int, Decoded] = {}  # the ends of the waiting calls, by serial number

    @cache
    def ends_of_long_calls() -> dict[int, Decoded]:
        return _find_ends_of_long_calls(read_log())

    for key, is_begin, line in read_log():
        if is_begin:
            calls_begun += 1
            running[key] = calls_begun
            waiting.append((calls_begun, line))
        elif key in running:
            ends[running.pop(key)] = line
        while waiting and (waiting[0][0] in ends or len(waiting) > _MAX_WAITING_CALLS):
            serial, begin = waiting.popleft()
            end = ends.pop(serial) if serial in ends else ends_of_long_calls().get(serial)
            yield begin, end
    for serial, begin in waiting:
        yield begin, ends.get(serial)


def _find_ends_of_long_calls(lines: Iterator[KeyedLine[Decoded]]) -> dict[int, Decoded]:
    """Return, by serial number, the end of each call during which `_MAX_WAITING_CALLS` or more other calls began."""
    calls_begun = 0
    running: dict[Hashable, int] = {}
    ends: dict[int, Decoded] = {}
    for key, is_begin, line in lines:
        if is_begin:
            calls_begun += 1
            running[key] = calls_begun
        elif key in running:
            serial = running.pop(key)
            if calls_begun - serial >= _MAX_WAITING_CALLS:
                ends[serial] = line
    return ends
