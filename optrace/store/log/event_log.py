"""Reading an event log: the file of JSON lines that the variable `GEN_CASE_LOG` names.

A program writes it in mode 3 (`GEN_CASE=3`), which logs calls and saves no test cases. The other modes write another
format, the call log. Each event is converted to the `CallBegin` or `CallEnd` line that a call log would have, so that
both formats give the same `LoggedCall`.

One file may have several *runs*. A run is one execution of a program, with all its processes.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from optrace.model.errors import CaseError
from optrace.store.log.entries import CallBegin, CallEnd
from optrace.store.log.events import CalledEvent, EventTensor, RaisedEvent, ReturnedEvent, StartEvent
from optrace.store.log.gaps import Gap, gap_from_count, gaps_from_damage
from optrace.store.log.lines import DECODING_ERRORS, KeyedLine, LineDamage, pair_lines, read_lines
from optrace.store.log.logged_call import UNKNOWN_TENSORS, LoggedCall, LoggedProcess, TensorSummaries
from optrace.store.log.recorded_scope import RecordedScope, merge_scopes
from optrace.store.log.runs import choose_run

_MAX_FIRST_LINE_BYTES = 1 << 16


class _AnyEvent(msgspec.Struct):
    event: str


_decode_any_event = msgspec.json.Decoder(_AnyEvent).decode
decode_event = msgspec.json.Decoder(StartEvent | CalledEvent | ReturnedEvent | RaisedEvent).decode
_decode_tensors = msgspec.json.Decoder(tuple[EventTensor, ...]).decode


def is_event_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return b'"event":' in file.readline(_MAX_FIRST_LINE_BYTES)


class EventLog:
    """One run in an event log: the run that is named `run`, or by default the latest run."""

    def __init__(self, path: Path, run: str | None = None) -> None:
        self._path = path
        self._latest_start: StartEvent | None = None
        self._damage_by_run: dict[str, LineDamage] = defaultdict(LineDamage)
        starts = []
        for event in read_lines(path, decode_event, self._add_bad_line):
            # Each process writes a start event, which names its run and counts the calls that it could not log.
            if type(event) is StartEvent:
                self._latest_start = event
                starts.append(event)
        if not starts:
            raise CaseError(f"{path}: no calls are logged in this file; only mode 3 logs them here")
        self.runs = list(dict.fromkeys(start.run for start in starts))  # the names of all the runs in the file
        self.run = choose_run(self.runs, run)
        self.starts = [start for start in starts if start.run == self.run]

    def _add_bad_line(self, text: bytes, number: int, last_good_time: int, is_last: bool) -> None:
        """Count a line that cannot be decoded. It is taken to belong to the run of the latest start event."""
        if self._latest_start is not None and not _is_other_event(text):
            self._damage_by_run[self._latest_start.run].add(number, last_good_time, is_last)

    def scope(self) -> RecordedScope:
        """Return the steps, modules and ranks that the user chose to record."""
        return merge_scopes(start.scope for start in self.starts)

    def gaps(self) -> list[Gap]:
        """Return the gaps, earliest first. A gap is a group of calls that are missing from the run's log."""
        # It is not known which process wrote a damaged line, and 0 stands for that.
        gaps = list(gaps_from_damage(self._damage_by_run[self.run], self._path, rank=0, pid=0))
        for start in self.starts:
            gaps += [gap_from_count(missing, start.rank, start.pid) for missing in start.missing]
        return sorted(gaps, key=lambda gap: gap.time)

    def calls(self) -> Iterator[LoggedCall]:
        """Yield the run's calls in the order in which they began."""
        processes = {start.pid: LoggedProcess(start.pid, start.rank) for start in self.starts}
        scopes = {start.pid: start.scope or RecordedScope() for start in self.starts}
        # `pair_lines` matches the event that begins each call with the event that ends it.
        for called, ended in pair_lines(self._read_call_events):
            call = to_logged_call(processes[called.pid], called, ended)
            scope = scopes[called.pid]
            # `recounts` are periods whose calls were logged with wrong step numbers, and belong to step 0. If the user
            # did not choose to record step 0, those calls were recorded by mistake.
            if scope.recounts:
                call.begin.correct_step(scope)
                if scope.was_recorded_by_mistake(called.time):
                    continue
            yield call

    def _read_call_events(self) -> Iterator[KeyedLine[Any]]:
        """Yield `((pid, call number), is_begin, event)` for each event of the run's calls."""
        pids = {start.pid for start in self.starts}
        run_by_pid: dict[int, str] = {}  # A later run may use a process id again.
        for event in read_lines(self._path, decode_event, _ignore_bad_line):
            if type(event) is StartEvent:
                run_by_pid[event.pid] = event.run
            elif event.pid in pids and run_by_pid.get(event.pid) == self.run:
                yield (event.pid, event.call), type(event) is CalledEvent, event


def _ignore_bad_line(*_: object) -> None:
    """Do nothing, since `EventLog.__init__` has counted the line already."""


def _is_other_event(text: bytes) -> bool:
    """Return whether a line is a valid event that is not about a call, such as a warning or the summary."""
    try:
        return _decode_any_event(text).event not in ("start", "call", "return", "raise")
    except DECODING_ERRORS:
        return False


def to_logged_call(
    process: LoggedProcess, called: CalledEvent, ended: ReturnedEvent | RaisedEvent | None
) -> LoggedCall:
    """Return the call that has these events. `ended` is None if the call has not ended."""
    try:
        inputs = _decode_tensors(called.tensors)
        outputs = _decode_tensors(ended.tensors) if isinstance(ended, ReturnedEvent) else ()
        summaries: tuple[TensorSummaries, TensorSummaries] = (inputs, outputs)
    except DECODING_ERRORS:
        inputs = outputs = ()
        summaries = UNKNOWN_TENSORS  # The call is still worth listing.
    begin = CallBegin(
        call=called.call,
        time=called.time,
        thread=called.thread,
        op=called.op,
        case="",  # An event log has no cases.
        at=_addresses(inputs),
        file=called.file,
        line=called.line,
        module=called.module,
        parent=called.parent,
        step=called.step,
    )
    end = None
    if ended is not None:
        end = CallEnd(ended.call, ended.time, case=None, at=_addresses(outputs), raised=type(ended) is RaisedEvent)
        if isinstance(ended, ReturnedEvent):
            end.stats = ended.stats  # statistics of the outputs' values, if they were logged
    return LoggedCall(process, begin, end, summaries=summaries, logged_arguments=bytes(called.arguments))


def _addresses(tensors: tuple[EventTensor, ...]) -> list[int]:
    return [int(tensor.address, 16) for tensor in tensors]
