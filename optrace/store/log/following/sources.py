"""Turning the new lines of a running program's logs into calls.

A *run* is one execution of a program, with all its processes. Either each process writes a *call log* in the folder of
recorded cases, or all processes share one file, an *event log*. A `CallSource` reads one or the other. It returns each
call twice: without an `end` when the call begins, and with an `end` when the call ends.

A log's *scope* has the steps, modules and ranks that the user chose to record. It also lists periods whose calls were
logged with a wrong step. `correct_step` repairs such a call, and `was_recorded_by_mistake` says whether its true step
is one that the user did not choose.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Protocol

from optrace.model.errors import CaseError, UsageError
from optrace.store.log.call_log import CallLog, decode_call_line
from optrace.store.log.entries import CallBegin, CallEnd
from optrace.store.log.event_log import decode_event, to_logged_call
from optrace.store.log.events import CalledEvent, RaisedEvent, ReturnedEvent, StartEvent
from optrace.store.log.following.growing_file import GrowingFile
from optrace.store.log.logged_call import LoggedCall, LoggedProcess
from optrace.store.log.recorded_scope import RecordedScope
from optrace.store.log.runs import case_path_prefix, find_logs, logs_of_run


class CallSource(Protocol):
    """A reader of the growing logs of one run."""

    pids: set[int]  # the ids of the processes that have logged calls so far
    has_other_hosts: bool  # whether any of those processes is on another machine

    def read_new_calls(self) -> list[LoggedCall] | None:
        """Return some of the calls that have begun or ended since the last time, or None if no log has a new line."""


class _SeenBegins:
    """Recognises the calls of one file that are read a second time.

    When a log may take no more disk space, its writer moves the latest lines back over older ones. The reader then goes
    back too, and sees some lines again.
    """

    def __init__(self) -> None:
        self._times_moved = 0
        self._last_number_by_pid: dict[int, int] = {}  # A process numbers its calls from 1, in order.
        self._last_number_before_move: dict[int, int] = {}

    def is_new(self, pid: int, number: int, times_moved: int) -> bool:
        """Return whether the call with this number is seen for the first time.

        `times_moved` is how often the file's lines have moved so far.
        """
        if times_moved != self._times_moved:
            self._times_moved = times_moved
            self._last_number_before_move = dict(self._last_number_by_pid)
        self._last_number_by_pid[pid] = max(number, self._last_number_by_pid.get(pid, 0))
        return number > self._last_number_before_move.get(pid, 0)


class _FollowedCallLog:
    """One process's call log."""

    def __init__(self, path: Path) -> None:
        self._file = GrowingFile(path, decode_call_line)
        self._seen = _SeenBegins()
        self._running: dict[int, CallBegin] = {}  # by the call's number

    def read_new_calls(self, log: CallLog) -> list[LoggedCall] | None:
        """Return the calls of the new lines, or None if there are no new lines. `log` has the current header."""
        lines = self._file.read_new_lines()
        scope = log.header.scope or RecordedScope()
        calls = []
        for line in lines:
            if type(line) is CallBegin and self._seen.is_new(log.header.pid, line.call, self._file.times_moved):
                if not scope.was_recorded_by_mistake(line.time):
                    line.correct_step(scope)
                    self._running[line.call] = line
                    calls.append(LoggedCall(log.process, line))
            elif type(line) is CallEnd and line.call in self._running:
                calls.append(LoggedCall(log.process, self._running.pop(line.call), line))
        return calls if lines else None


class FolderSource:
    """The `CallSource` for call logs. `path` is the folder of recorded cases, one op's subfolder, or one log."""

    def __init__(self, path: Path, run: str) -> None:
        self.pids: set[int] = set()
        self.has_other_hosts = False
        self._path = path
        self._run = run
        self._case_prefix = case_path_prefix(path)  # how the paths of the cases under `path` begin
        self._followed: dict[Path, _FollowedCallLog] = {}

    def read_new_calls(self) -> list[LoggedCall] | None:
        calls_per_log = [calls for calls in self._read_each_log() if calls is not None]
        if not calls_per_log:
            return None
        all_calls = chain.from_iterable(calls_per_log)
        calls = [call for call in all_calls if (call.case_path or "").startswith(self._case_prefix)]
        return sorted(calls, key=lambda call: call.begin.time)

    def _read_each_log(self) -> Iterator[list[LoggedCall] | None]:
        with suppress(CaseError, UsageError):  # The folder was deleted, or a header is being rewritten.
            for log in logs_of_run(find_logs(self._path), self._run):
                if log.path not in self._followed:
                    self._followed[log.path] = _FollowedCallLog(log.path)
                    self.pids.add(log.header.pid)
                    self.has_other_hosts |= log.header.host != os.uname().nodename
                yield self._followed[log.path].read_new_calls(log)


class EventSource:
    """The `CallSource` for a run in an event log. Such a log does not name its machines."""

    def __init__(self, path: Path, run: str) -> None:
        self.pids: set[int] = set()
        self.has_other_hosts = False
        self._run = run
        self._file = GrowingFile(path, decode_event)
        self._seen = _SeenBegins()
        self._starts: dict[int, StartEvent] = {}  # the line that each process of the run wrote before its calls
        self._running: dict[tuple[int, int], CalledEvent] = {}  # by the process's id and the call's number

    def read_new_calls(self) -> list[LoggedCall] | None:
        events = self._file.read_new_lines()
        calls = []
        for event in events:
            if isinstance(event, StartEvent):
                self._add_process(event)
            elif event.pid in self._starts and (call := self._read_call(event)):
                calls.append(call)
        return calls if events else None

    def _add_process(self, start: StartEvent) -> None:
        if start.run == self._run:
            self._starts[start.pid] = start
            self.pids.add(start.pid)
        else:  # A process of another run may have reused the id of one of this run's processes.
            self._starts.pop(start.pid, None)

    def _read_call(self, event: CalledEvent | ReturnedEvent | RaisedEvent) -> LoggedCall | None:
        start = self._starts[event.pid]
        process = LoggedProcess(start.pid, start.rank)
        key = (event.pid, event.call)
        if isinstance(event, CalledEvent) and self._seen.is_new(*key, self._file.times_moved):
            self._running[key] = event
            call = to_logged_call(process, event, None)
        elif not isinstance(event, CalledEvent) and key in self._running:
            call = to_logged_call(process, self._running.pop(key), event)
        else:
            return None
        scope = start.scope or RecordedScope()
        call.begin.correct_step(scope)
        return None if scope.was_recorded_by_mistake(call.begin.time) else call
