"""The call log: what varies from call to call. Each process appends to a file of its own, unbuffered."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from optrace.model.errors import CaseError, UsageError, did_you_mean
from optrace.model.record import FORMAT
from optrace.store.files import safe_name
from optrace.store.log.entries import CallBegin, CallEnd, LogHeader

T = TypeVar("T")

_PATIENCE = 10_000  # calls


_decode = msgspec.json.Decoder(LogHeader | CallBegin | CallEnd).decode


@dataclass(slots=True)
class Call:
    begin: CallBegin
    end: CallEnd | None = None

    @property
    def case(self) -> str | None:
        return self.end.case if self.end else self.begin.case

    @property
    def status(self) -> str:
        return "unfinished" if self.end is None else "raised" if self.end.raised else "ok"

    @property
    def site(self) -> str:
        return self.begin.site

    @property
    def ended(self) -> float:
        return self.end.time if self.end else math.inf


@dataclass(frozen=True)
class Log:
    path: Path
    header: LogHeader

    def _entries(self) -> Iterator[CallBegin | CallEnd]:
        return (entry for entry in decoded_lines(self.path, _decode) if type(entry) is not LogHeader)

    def in_order(self) -> Iterator[Call]:
        """Each call, by the time at which it began."""
        pairs: Iterator[Any] = in_order(lambda: ((e.call, type(e) is CallBegin, e) for e in self._entries()))
        return starmap(Call, pairs)

    def finished_first(self) -> Iterator[Call]:
        """Each call as it ends, then those that never did. Memory holds only the calls in flight."""
        running: dict[int, CallBegin] = {}
        for entry in self._entries():
            if isinstance(entry, CallBegin):
                running[entry.call] = entry
            elif begin := running.pop(entry.call, None):
                yield Call(begin, entry)
        yield from map(Call, running.values())

    def case_path(self, op: str, case: str | None) -> str | None:
        return case and f"{self._folder}/{safe_name(op)}/{case.rpartition('/')[2]}.json"

    @cached_property
    def _folder(self) -> str:
        return str(self.path.parent)


def logs_in(folder: Path, report: Callable[[CaseError], None] | None = None) -> list[Log]:
    """The logs of all the runs in a `gen_case` folder, oldest first. A damaged one is reported, or else raises."""
    logs = []
    for path in filter(Path.is_file, folder.glob("calls-*.jsonl")):
        try:
            logs += [Log(path, header)] if (header := _header(path)) else []
        except CaseError as error:
            if report is None:
                raise
            report(error)
    return sorted(logs, key=lambda log: log.header.time)


def runs_in(logs: list[Log]) -> list[str]:
    return list(dict.fromkeys(log.header.run for log in logs))


def logs_of_run(logs: list[Log], run: str | None = None) -> list[Log]:
    """Those of one run: by default, of the one that started last."""
    run = pick_run(runs_in(logs), run)
    return [log for log in logs if log.header.run == run]


def pick_run(runs: list[str], run: str | None) -> str:
    runs = list(dict.fromkeys(runs))
    if run is not None and run not in runs:
        raise UsageError(f"there is no run {run!r}{did_you_mean(run, runs)}; the latest are: {', '.join(runs[-5:])}")
    return run or runs[-1]


def decoded_lines(path: Path, decode: Callable[[bytes], T]) -> Iterator[T]:
    """Streamed. A line that a full disk or a dying process tore is passed over."""
    with open(path, "rb") as file:
        for line in file:
            try:
                yield decode(line)
            except (msgspec.MsgspecError, UnicodeError, RecursionError):
                continue


def in_order(steps: Callable[[], Iterator[tuple[Hashable, bool, T]]]) -> Iterator[tuple[T, T | None]]:
    """Each begin with its end, in the order of the begins. A step is a call's key, whether it begins, and the entry.

    A call that lasts long, or for ever, would hold back all those after it. To keep memory flat, the ends of
    such calls are then looked up ahead, in one more pass over the steps.
    """
    waiting: deque[Hashable] = deque()
    calls: dict[Hashable, list[Any]] = {}
    late: dict[Hashable, T] | None = None
    for key, begins, entry in steps():
        if begins and key not in calls:
            waiting.append(key)
            calls[key] = [entry, None]
        elif key in calls:
            calls[key][1] = entry
        while waiting and (calls[waiting[0]][1] is not None or len(waiting) > _PATIENCE):
            begin, end = calls.pop(first := waiting.popleft())
            if end is None:
                late = _late_ends(steps()) if late is None else late
                end = late.get(first)
            yield begin, end
    yield from ((calls[key][0], calls[key][1]) for key in waiting)


def _late_ends(steps: Iterator[tuple[Hashable, bool, T]]) -> dict[Hashable, T]:
    begun, began_at, late = 0, dict[Hashable, int](), {}
    for key, begins, entry in steps:
        if begins:
            began_at[key] = begun = begun + 1
        elif begun - began_at.pop(key, begun) >= _PATIENCE:
            late[key] = entry
    return late


def _header(path: Path) -> LogHeader | None:
    with open(path, "rb") as file:
        line = file.readline(1 << 24)
    if not line.endswith(b"\n"):
        return None  # the process died, or the disk filled, before the first call
    try:
        header = _decode(line)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise CaseError(f"{path}:1: not a call log: {error}") from error
    if not isinstance(header, LogHeader) or header.format != FORMAT:
        raise CaseError(f"{path}:1: not a call log of format version {FORMAT}")
    return header
