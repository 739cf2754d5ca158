"""Reading an event log: the JSON lines that mode 3 writes to `GEN_CASE_LOG`.

Each event is turned into the line that a call log would have, so that both formats give the same `LoggedCall`.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from optrace.model.errors import CaseError
from optrace.store.log.entries import CallBegin, CallEnd
from optrace.store.log.events import CalledEvent, EventTensor, RaisedEvent, ReturnedEvent, StartEvent
from optrace.store.log.lines import DECODING_ERRORS, KeyedLine, pair_lines, read_lines
from optrace.store.log.logged_call import LoggedCall, LoggedProcess
from optrace.store.log.runs import choose_run

_SNIFFED_BYTES = 1 << 16

_decode_event = msgspec.json.Decoder(StartEvent | CalledEvent | ReturnedEvent | RaisedEvent).decode
_decode_tensors = msgspec.json.Decoder(tuple[EventTensor, ...]).decode


def is_event_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return b'"event":' in file.readline(_SNIFFED_BYTES)


def read_event_log(path: Path, run: str | None = None) -> Iterator[LoggedCall]:
    """Yield the calls of the named run, or by default of the latest, in the order in which they began."""
    starts = [event for event in read_lines(path, _decode_event) if type(event) is StartEvent]
    if not starts:
        raise CaseError(f"{path}: no calls are logged in this file; only mode 3 logs them here")
    run = choose_run([start.run for start in starts], run)
    processes = {start.pid: LoggedProcess(start.pid, start.rank) for start in starts if start.run == run}
    for called, ended in pair_lines(lambda: _read_call_events(path, run)):
        yield _to_logged_call(processes[called.pid], called, ended)


def _read_call_events(path: Path, run: str) -> Iterator[KeyedLine[Any]]:
    """Yield the events of one run's calls, each keyed by its process and its call's number."""
    run_by_pid: dict[int, str] = {}  # A later run may use a process id again.
    for event in read_lines(path, _decode_event):
        if type(event) is StartEvent:
            run_by_pid[event.pid] = event.run
        elif run_by_pid.get(event.pid) == run:
            yield (event.pid, event.call), type(event) is CalledEvent, event


def _to_logged_call(
    process: LoggedProcess, called: CalledEvent, ended: ReturnedEvent | RaisedEvent | None
) -> LoggedCall:
    inputs = _read_tensors(called)
    outputs = _read_tensors(ended) if isinstance(ended, ReturnedEvent) else ()
    begin = CallBegin(
        call=called.call,
        time=called.time,
        thread=called.thread,
        op=called.op,
        case="",
        at=_addresses(inputs),
        file=called.file,
        line=called.line,
        module=called.module,
        parent=called.parent,
    )
    end = None
    if ended is not None:
        end = CallEnd(ended.call, ended.time, case=None, at=_addresses(outputs), raised=type(ended) is RaisedEvent)
    return LoggedCall(process, begin, end, (inputs, outputs))


def _read_tensors(event: CalledEvent | ReturnedEvent) -> tuple[EventTensor, ...]:
    try:
        return _decode_tensors(event.tensors)
    except DECODING_ERRORS:
        return ()  # The call is still worth listing.


def _addresses(tensors: tuple[EventTensor, ...]) -> list[int]:
    return [int(tensor.address, 16) for tensor in tensors]
