"""Streaming the lines of a log, and pairing the line that begins each call with the line that ends it."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from pathlib import Path
from typing import TypeAlias, TypeVar

import msgspec

Decoded = TypeVar("Decoded")  # a line of either log format, once it is decoded

# A key that is the same for both lines of a call, whether this line begins the call, and the line.
KeyedLine: TypeAlias = tuple[Hashable, bool, Decoded]

DECODING_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)

_MAX_WAITING_CALLS = 10_000  # the most calls that are kept in memory while an earlier one has not ended


def read_lines(path: Path, decode: Callable[[bytes], Decoded]) -> Iterator[Decoded]:
    """Yield each line of a file, decoded. Skip one that cannot be, since a full disk or a crash can cut a line."""
    with open(path, "rb") as file:
        for line in file:
            try:
                yield decode(line)
            except DECODING_ERRORS:
                continue


def pair_lines(read_log: Callable[[], Iterator[KeyedLine[Decoded]]]) -> Iterator[tuple[Decoded, Decoded | None]]:
    """Yield each call's begin and end, in the order of the begins. The end is None if the call never ended.

    A call that lasts long, or for ever, would keep all later calls waiting in memory. So when too many are waiting,
    `read_log` is called a second time, to find the ends of all the long calls at once.
    """
    waiting: deque[Hashable] = deque()
    begins: dict[Hashable, Decoded] = {}
    ends: dict[Hashable, Decoded] = {}

    @cache
    def ends_of_long_calls() -> dict[Hashable, Decoded]:
        return _find_ends_of_long_calls(read_log())

    for key, is_begin, line in read_log():
        if key in begins:
            ends[key] = line
        elif is_begin:
            waiting.append(key)
            begins[key] = line
        while waiting and (waiting[0] in ends or len(waiting) > _MAX_WAITING_CALLS):
            oldest = waiting.popleft()
            end = ends.pop(oldest) if oldest in ends else ends_of_long_calls().get(oldest)
            yield begins.pop(oldest), end
    for key in waiting:
        yield begins[key], ends.get(key)


def _find_ends_of_long_calls(lines: Iterator[KeyedLine[Decoded]]) -> dict[Hashable, Decoded]:
    """Return, by key, the end of each call during which `_MAX_WAITING_CALLS` or more other calls began."""
    calls_begun = 0
    calls_begun_at_start: dict[Hashable, int] = {}  # for each call that is running
    ends: dict[Hashable, Decoded] = {}
    for key, is_begin, line in lines:
        if is_begin:
            calls_begun += 1
            calls_begun_at_start[key] = calls_begun
        elif key in calls_begun_at_start:
            calls_begun_meanwhile = calls_begun - calls_begun_at_start.pop(key)
            if calls_begun_meanwhile >= _MAX_WAITING_CALLS:
                ends[key] = line
    return ends
