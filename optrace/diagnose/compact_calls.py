"""A run's logged calls in a form that is small enough for millions to fit in memory.

A *run* is one execution of a recorded program. Usually each of its processes writes a `CallLog`, which lists its calls,
and each call has a *case*: a file with its arguments and results. With `--mode 3`, the run writes no cases, and one
`EventLog` has a summary of each call. A *rank* is one process of a distributed run.

A *fingerprint* is the few numbers that `--stats` logs in place of a tensor's values.
"""

import heapq
import math
import os
from array import array
from collections.abc import Hashable, Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from optrace.model.errors import UsageError
from optrace.model.mask import OpMask
from optrace.model.scope import EVERY_CALL, ChosenCalls
from optrace.model.scope.matching import ScopeFilter
from optrace.store.files import safe_name
from optrace.store.log.call_log import CallLog
from optrace.store.log.event_log import EventLog, is_event_log
from optrace.store.log.gaps import Gap, find_gaps
from optrace.store.log.logged_call import UNKNOWN_TENSORS, CallStatus, LoggedCall, LoggedProcess, shorten_site
from optrace.store.log.recorded_scope import RecordedScope
from optrace.store.log.runs import case_path_prefix, find_logs, logs_of_run, recorded_scope, run_names
from optrace.store.log.tensor_summary import TensorSummary

# Calls of one case share the string of its path. A case that repeats mostly does so soon, so a small cache is enough.
_MOST_CACHED_PATHS = 1 << 15
_ADDRESS_BITS = 2**64 - 1  # Addresses are cut to 64 bits, since a damaged log may have any integer for one.


class CallContext(NamedTuple):
    """Which op was called, from where, and by which thread. Many calls share one of these."""

    op: str
    module: str  # the path of the `nn.Module` that made the call
    site: str  # `file:line`
    rank: int
    pid: int
    thread: int


class CallFromEvents(NamedTuple):
    """What an event log says of a call in place of a case. Many calls share one of these."""

    op: str
    inputs: tuple[TensorSummary, ...]
    outputs: tuple[TensorSummary, ...]
    arguments: bytes  # a JSON object with the arguments that hold no tensor


class LoggedFingerprints(msgspec.Struct, gc=False):
    """What `--stats` has logged of one call."""

    text: bytes  # the fingerprints, as JSON
    addresses: "array[int]"  # of the call's input tensors, and then of the tensors that it made


class RecordedCall(msgspec.Struct, gc=False, eq=False):
    """A logged call without its times. Two of them are equal only if they are the same object."""

    context: CallContext
    number: int  # its place among the calls of its process
    parent_number: int | None  # the number of the call inside which this one was made
    status: CallStatus  # "ok", "raised" or "unfinished"
    case_path: str | None
    step: int = 0  # the step of the program, such as one of training, in which the call was made
    logged_fingerprints: LoggedFingerprints | None = None
    event_log_summary: CallFromEvents | None = None  # It is set only for a call in an event log, which has no case.
    partner: "RecordedCall | None" = None  # the same call in the other run, once `diff` has aligned two runs

    def json_row(self) -> dict[str, Any]:
        """Return the fields that a command shows for this call under `--json`."""
        case_id = None
        if self.case_path is not None:
            case_id = self.case_path.rpartition("/")[2].removesuffix(".json")
        row = {"call": self.number, "id": case_id, "path": self.case_path, "status": self.status, "step": self.step}
        return row | self.context._asdict()

    def __str__(self) -> str:
        context = self.context
        text = f"{context.op} #{self.number}"
        if self.step:
            text += f" of step {self.step}"
        if context.rank:
            text += f" on rank {context.rank}"
        if context.module:
            text += f" in {context.module}"
        if context.site:
            text += f" at {shorten_site(context.site)}"
        return text


class CallSelection:
    """The calls of one run that the user has selected. `read` fills `called_ops` and `left_out`.

    `path` is the folder, case or log that the user named. `ops` is the text of `--ops`, and `scope` has the user's
    choice of steps, modules and ranks.
    """

    def __init__(self, logs: list[CallLog], path: Path, ops: str | None, scope: ChosenCalls = EVERY_CALL) -> None:
        self.logs = logs
        self.scope_filter = ScopeFilter(scope)
        self.called_ops: set[str] = set()  # every op that the run called, whether it is selected or not
        self.left_out = 0  # how many calls were not selected
        self._is_one_log = path.suffix == ".jsonl"
        # The text that the path of each selected case begins with. It is empty if `path` selects all the cases.
        self._path_prefix = case_path_prefix(path) if logs else ""
        self._is_op_selected = cache(OpMask(ops).__contains__)  # An `OpMask` is the parsed text of `--ops`.

    @property
    def run(self) -> str:
        """The run's name."""
        return self.logs[0].run

    @property
    def location(self) -> Path:
        """The folder or the file that has the run's calls."""
        return self.logs[0].path.parent

    @property
    def first_process(self) -> Hashable:
        """A value that identifies the first process that logged calls, wherever its log has been copied to."""
        header = self.logs[0].header
        return header.run, header.pid, header.time

    @property
    def recorded_scope(self) -> RecordedScope:
        """The steps, modules and ranks that the user chose when the run was recorded."""
        return recorded_scope(self.logs)

    def read(self) -> Iterator[RecordedCall]:
        """Yield the selected calls, in the order in which they ended."""
        is_all_in_scope = not self.scope_filter.scope
        for call in self.read_all():
            op = call.context.op
            self.called_ops.add(op)
            context = call.context
            is_in_scope = is_all_in_scope or self.scope_filter.is_chosen(call.step, context.module, context.rank)
            if is_in_scope and self._is_op_selected(op) and (not self._path_prefix or self._is_under_path(call)):
                yield call
            else:
                self.left_out += 1

    def read_all(self) -> Iterator[RecordedCall]:
        """Yield all calls in the order in which they ended, so that each comes after those whose results it used."""
        calls_by_log = [log.calls_in_end_order() for log in self.logs]
        return _compact_calls(calls_by_log[0] if len(calls_by_log) == 1 else heapq.merge(*calls_by_log, key=_end_time))

    def _is_under_path(self, call: RecordedCall) -> bool:
        """Return whether the call's case lies under the path that the user gave."""
        if call.case_path is None:  # The call's case was not written, but it would have been in its op's folder.
            return os.path.basename(os.path.dirname(self._path_prefix)) == safe_name(call.context.op)
        return call.case_path.startswith(self._path_prefix)

    def find_gaps(self) -> list[Gap]:
        """Return what is missing from the logs: calls that were not logged or have no case, and ranks that have no log.

        Call this after `read`.
        """
        gaps = find_gaps(self.logs)
        # Other ranks do not count as missing if only rank 0 has a log, which is common, or if the user named one log.
        if not self._is_one_log and any(log.header.rank for log in self.logs):
            lost_ranks = filter(self._is_rank_expected, self.ranks_without_log())
            gaps += [Gap(f"rank {rank} has no log in this folder", calls=None, rank=0, pid=0) for rank in lost_ranks]
        return gaps

    def _is_rank_expected(self, rank: int) -> bool:
        """Return whether the user chose this rank, both for recording and for reading."""
        return rank in self.scope_filter.scope.ranks and self.recorded_scope.has_chosen_rank(rank)

    def ranks_without_log(self) -> list[int]:
        world_size = max((log.header.world_size for log in self.logs), default=0)
        return sorted(set(range(world_size)) - {log.header.rank for log in self.logs})

    def require_calls(self) -> None:
        """Raise `UsageError` if the run made no call at all. Call this after `read`."""
        if self.called_ops:
            return
        raise UsageError(
            f"run {self.run} in {self.location} recorded no calls; capture it again, or name an earlier run with --run"
        )


class EventSelection(CallSelection):
    """The selected calls of one run in an event log."""

    def __init__(self, log: EventLog, path: Path, ops: str | None, scope: ChosenCalls = EVERY_CALL) -> None:
        super().__init__([], path, ops, scope)
        self._log = log
        self._path = path

    @property
    def run(self) -> str:
        return self._log.run

    @property
    def location(self) -> Path:
        return self._path

    @property
    def first_process(self) -> Hashable:
        start = self._log.starts[0]  # the line that a process writes before its calls
        return start.run, start.pid, start.time

    @property
    def recorded_scope(self) -> RecordedScope:
        return self._log.scope()

    def read_all(self) -> Iterator[RecordedCall]:
        return _compact_calls(_sort_by_end(self._log.calls()))

    def find_gaps(self) -> list[Gap]:
        return self._log.gaps()


def select_run(path: Path, run: str | None, ops: str | None, scope: ChosenCalls = EVERY_CALL) -> CallSelection:
    """Return the selected calls of the named run, or of the latest, in a folder of cases or in an event log."""
    if is_event_log(path):
        return EventSelection(EventLog(path, run), path, ops, scope)
    return CallSelection(logs_of_run(find_logs(path), run), path, ops, scope)


def list_runs(path: Path) -> list[str]:
    """Return the names of the runs in a folder of cases or in an event log, oldest first."""
    return EventLog(path).runs if is_event_log(path) else run_names(find_logs(path))


def _compact_calls(logged_calls: Iterable[LoggedCall]) -> Iterator[RecordedCall]:
    """Yield the calls in their compact form. They share their equal parts, which would otherwise take most memory.

    This loop runs for millions of calls. For speed, it handles a usual call without calling another Python function.
    """
    shared_context = cache(_make_context)
    shared_path = lru_cache(_MOST_CACHED_PATHS)(LoggedProcess.case_path)
    shared_summary = cache(CallFromEvents)
    for logged in logged_calls:
        process = logged.process
        begin = logged.begin  # the line that was logged before the call ran; its `call` is the call's number
        end = logged.end  # the line after it
        context = shared_context(process, begin.op, begin.module, begin.file, begin.line, begin.thread)
        if end is not None and not end.raised:
            call = RecordedCall(context, begin.call, begin.parent, "ok", shared_path(process, begin.op, end.case))
        else:
            call = RecordedCall(context, begin.call, begin.parent, logged.status, logged.case_path)
        call.step = begin.step
        # `stats` has the fingerprints as JSON. `begin.at` and `end.at` have the addresses of inputs and of outputs.
        if end is not None and end.stats:
            addresses = [address & _ADDRESS_BITS for address in (*begin.at, *end.at)]
            call.logged_fingerprints = LoggedFingerprints(bytes(end.stats), array("Q", addresses))
        # Only an event log has `summaries` of the input and output tensors. They are `UNKNOWN_TENSORS` if damaged.
        if logged.summaries is not None and logged.summaries is not UNKNOWN_TENSORS:
            inputs, outputs = map(_without_addresses, logged.summaries)
            call.event_log_summary = shared_summary(begin.op, inputs, outputs, logged.arguments())
        yield call


def _sort_by_end(logged_calls: Iterable[LoggedCall]) -> Iterator[LoggedCall]:
    """Yield, in the order in which they ended, calls that come in the order in which they began."""
    waiting: list[tuple[float, int, LoggedCall]] = []  # Each waits until another call begins after its end.
    for position, logged in enumerate(logged_calls):
        while waiting and waiting[0][0] <= logged.begin.time:
            yield heapq.heappop(waiting)[-1]
        heapq.heappush(waiting, (_end_time(logged), position, logged))
    yield from (logged for _, _, logged in sorted(waiting))


def _make_context(process: LoggedProcess, op: str, module: str, file: str, line: int, thread: int) -> CallContext:
    return CallContext(op, module, f"{file}:{line}" if file else "", process.rank, process.pid, thread)


def _without_addresses(tensors: tuple[TensorSummary, ...]) -> tuple[TensorSummary, ...]:
    return tuple(
        TensorSummary(
            tensor.name, tensor.dtype, tensor.shape, tensor.device, tensor.relative_byte_range, tensor.strides
        )
        for tensor in tensors
    )


def _end_time(logged: LoggedCall) -> float:
    return math.inf if logged.end is None else logged.end.time
