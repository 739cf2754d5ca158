"""Reading calls back from the JSON lines that mode 3 writes to `GEN_CASE_LOG`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from optrace.model.errors import CaseError
from optrace.store.log.call_log import Call, decoded_lines, in_order, pick_run
from optrace.store.log.calls import Logged, Slot
from optrace.store.log.entries import CallBegin, CallEnd


class _Located(Slot, frozen=True, kw_only=True):
    address: Annotated[str, msgspec.Meta(pattern="^0x[0-9a-f]+$")]


class _Event(msgspec.Struct):
    event: str
    pid: int = 0
    call: int = 0
    time: int = 0
    thread: int = 0
    op: str = ""
    file: str = ""
    line: int = 0
    module: str = ""
    parent: int | None = None
    run: str = ""
    rank: int = 0
    tensors: tuple[_Located, ...] = ()

    @property
    def at(self) -> list[int]:
        return [int(tensor.address, 16) for tensor in self.tensors]


_decode = msgspec.json.Decoder(_Event).decode


def is_event_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return b'"event":' in file.readline(1 << 16)


def read_events(path: Path, run: str | None = None) -> Iterator[Logged]:
    starts = [event for event in decoded_lines(path, _decode) if event.event == "start"]
    if not starts:
        raise CaseError(f"{path}: no calls are logged in this file; only mode 3 logs them here")
    run = pick_run([start.run for start in starts], run)
    ranks = {start.pid: start.rank for start in starts if start.run == run}
    for begin, end in in_order(lambda: _steps(path, run)):
        where = (begin.file, begin.line, begin.module, begin.parent)
        entry = CallBegin(begin.call, begin.time, begin.thread, begin.op, "", begin.at, *where)
        call = Call(entry, CallEnd(end.call, end.time, None, end.at, end.event == "raise") if end else None)
        yield Logged(call, begin.pid, ranks[begin.pid], slots=(begin.tensors, end.tensors if end else ()))


def _steps(path: Path, run: str) -> Iterator[tuple[tuple[int, int], bool, _Event]]:
    runs: dict[int, str] = {}  # by process
    for event in decoded_lines(path, _decode):
        if event.event == "start":
            runs[event.pid] = event.run
        elif event.op and runs.get(event.pid) == run:
            yield (event.pid, event.call), event.event == "call", event
