"""Reading calls back, in order, and counting how often each case was called."""

import heapq
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

import msgspec

from optrace.model.errors import CaseError
from optrace.model.record import Tensor
from optrace.store.case import Case
from optrace.store.case_file import parse_record, read_text
from optrace.store.log.call_log import Call, Log, logs_in, logs_of_run, runs_in
from optrace.store.log.entries import CallBegin


class Slot(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What the log shows of a tensor, but for its address."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    device: str
    extent: tuple[int, int]
    strides: tuple[int, ...] | None = None


Slots: TypeAlias = tuple[Slot, ...]


@dataclass(slots=True)
class Logged:
    """A call, with the process that made it."""

    call: Call
    pid: int
    rank: int
    path: str | None = None  # of its case
    slots: tuple[Slots, Slots] | None = None  # inputs and outputs, if the log itself has them

    def tensors(self) -> list[tuple[Slot, int]]:
        """Each with its address."""
        (inputs, outputs), end = self.slots or _slots_at(self.path), self.call.end
        return [*zip(inputs, self.call.begin.at, strict=False), *zip(outputs, end.at if end else (), strict=False)]

    def covering(self, address: int) -> list[tuple[Slot, int]]:
        """The tensors that the address lies in, each with its distance from their first element."""
        return [(t, address - at) for t, at in self.tensors() if at and t.extent[0] <= address - at < t.extent[1]]


def case_at(path: str) -> Case | None:
    """None if the case has been deleted or renamed since."""
    file = Path(path)
    record = parse_record(read_text(file), file) if os.path.isfile(path) else None
    return Case(record, file, file.stem) if record else None


@lru_cache(1 << 17)
def _slots_at(path: str | None) -> tuple[Slots, Slots]:
    try:
        case = case_at(path) if path else None
    except CaseError:
        case = None  # the call is still worth listing, and `ls` names the damage
    if case is None:
        return (), ()
    return _slots(case.record.tensors), _slots(case.record.outcome.tensors if case.record.outcome else {})


def _slots(tensors: dict[str, Tensor]) -> Slots:
    return _shared(tuple(Slot(name, t.dtype, t.shape, t.device, t.extent, t.strides) for name, t in tensors.items()))


@lru_cache(4096)
def _shared(slots: Slots) -> Slots:
    """One copy for all the cases of a signature."""
    return slots


def log_folder(path: Path) -> Path:
    """The folder that has the call logs, given it, its parent, an op's folder or a case."""
    candidates = (path / "gen_case", path, *Path(os.path.abspath(path)).parents[: 2 if path.is_file() else 1])
    return next((folder for folder in candidates if any(folder.glob("calls-*.jsonl"))), path)


def scope_of(path: Path) -> str:
    """How the paths of the cases begin, if `path` is an op's folder or a case. Otherwise empty."""
    if path.suffix == ".jsonl" or log_folder(path) in (path, path / "gen_case"):
        return ""
    return os.path.abspath(path) + os.sep * path.is_dir()


@lru_cache(4096)
def short_site(site: str) -> str:
    """For people to read: from the working directory, if it lies below that."""
    return site.removeprefix(os.path.join(os.getcwd(), ""))


def all_logs(path: Path) -> list[Log]:
    """Those of every run in a folder, or the one that `path` is."""
    if not path.exists():
        raise CaseError(f"{path}: no such file or folder")
    logs = logs_in(log_folder(path))
    if not logs:
        raise CaseError(f"{path}: there is no call log here")
    return [log for log in logs if log.path.absolute() == path.absolute()] or logs


def read_calls(path: Path, run: str | None = None) -> Iterator[Logged]:
    """One run's calls, by the time at which they began."""
    logs, scope = logs_of_run(all_logs(path), run), scope_of(path)
    calls = heapq.merge(*map(_calls_of, logs), key=lambda logged: logged.call.begin.time)
    return (logged for logged in calls if (logged.path or "").startswith(scope)) if scope else calls


def _calls_of(log: Log) -> Iterator[Logged]:
    pid, rank = log.header.pid, log.header.rank
    return (Logged(call, pid, rank, log.case_path(call.begin.op, call.case)) for call in log.in_order())


@dataclass
class Usage:
    """What some runs did with each case, by its id."""

    runs: list[str] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)
    first: dict[str, CallBegin] = field(default_factory=dict)
    unfinished: dict[str, tuple[Call, Log]] = field(default_factory=dict)

    def status(self, case: Case) -> str:
        """A repeated call that never ended has no case of its own: only the log knows of it."""
        return "unfinished" if case.id in self.unfinished else case.status


def usage_in(logs: list[Log]) -> Usage:
    usage = Usage(runs_in(logs))
    for log in logs:
        for call in log.finished_first():
            if case := call.case:
                usage.calls[case] += 1
                usage.first.setdefault(case, call.begin)
                if call.end is None:
                    usage.unfinished[case] = (call, log)
    return usage
