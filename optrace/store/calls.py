"""Reading calls back, in order, and counting how often each case was called."""

import heapq
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import msgspec

from optrace.model.errors import CaseError
from optrace.model.record import Record, Tensor
from optrace.store.call_log import Begin, Call, Log, logs_in, logs_of_run
from optrace.store.case import Case
from optrace.store.case_file import parse, read_text


class Located(msgspec.Struct, omit_defaults=True):
    """A tensor of one call, at its address."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    device: str
    address: str
    extent: tuple[int, int]
    strides: tuple[int, ...] | None = None

    def covers(self, address: int) -> bool:
        start = int(self.address, 16)
        return start != 0 and start + self.extent[0] <= address < start + self.extent[1]


@dataclass(slots=True)
class Logged:
    """A call, with the process that made it."""

    call: Call
    pid: int
    rank: int
    path: str | None = None  # of its case
    tensors: list[Located] | None = None  # known from the start for a log line, and else from its case

    def located(self) -> list[Located]:
        if self.tensors is None:
            record = record_at(self.path) if self.path else None
            self.tensors = [] if record is None else _locate(record, self.call)
        return self.tensors


@lru_cache(1024)
def record_at(path: str) -> Record | None:
    """None if the case has been deleted or renamed since."""
    return parse(read_text(Path(path)), Path(path)) if os.path.isfile(path) else None


def _locate(record: Record, call: Call) -> list[Located]:
    sides: list[tuple[dict[str, Tensor], list[int]]] = [(record.tensors, call.begin.at)]
    if call.end and record.outcome:
        sides.append((record.outcome.tensors, call.end.at))
    return [
        Located(name, t.dtype, t.shape, t.device, hex(address), t.extent, t.strides)
        for tensors, addresses in sides
        for (name, t), address in zip(tensors.items(), addresses, strict=False)
    ]


def log_folder(path: Path) -> Path:
    """The folder that has the call logs, given it, its parent, an op's folder or a case."""
    candidates = (path / "gen_case", path, *path.absolute().parents[: 2 if path.is_file() else 1])
    return next((folder for folder in candidates if any(folder.glob("calls-*.jsonl"))), path)


def logs_of(path: Path, run: str | None = None) -> list[Log]:
    if not path.exists():
        raise CaseError(f"{path}: no such file or folder")
    logs = logs_in(log_folder(path))
    if not logs:
        raise CaseError(f"{path}: there is no call log here")
    return [log for log in logs if log.path == path.absolute() or log.path == path] or logs_of_run(logs, run)


def read_calls(path: Path, run: str | None = None) -> Iterator[Logged]:
    """One run's calls, by the time at which they began."""
    return heapq.merge(*map(calls_of, logs_of(path, run)), key=lambda logged: logged.call.begin.time)


def calls_of(log: Log) -> Iterator[Logged]:
    return (Logged(call, log.header.pid, log.header.rank, log.case_path(call)) for call in log.in_order())


@dataclass
class Usage:
    """What all the runs in a folder did with each case, by its id."""

    calls: Counter[str] = field(default_factory=Counter)
    first: dict[str, Begin] = field(default_factory=dict)
    unfinished: dict[str, tuple[Call, Log]] = field(default_factory=dict)

    def status(self, case: Case) -> str:
        """A repeated call that never ended has no case of its own: only the log knows of it."""
        return "unfinished" if case.id in self.unfinished else case.status


def usage_of(path: Path) -> Usage:
    usage = Usage()
    for log in logs_in(log_folder(path)):
        for call in log.finished_first():
            if case := call.case:
                usage.calls[case] += 1
                usage.first.setdefault(case, call.begin)
                if call.end is None:
                    usage.unfinished[case] = (call, log)
    return usage
