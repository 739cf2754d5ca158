"""A run's logged calls in a form that is small enough for millions to fit in memory.

A *run* is one execution of a recorded program. Each of its processes writes a `CallLog`, which lists its calls.
"""

import heapq
import math
import os
from collections.abc import Iterator
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from optrace.model.errors import UsageError
from optrace.model.mask import Mask
from optrace.store.files import safe_name
from optrace.store.log.call_log import CallLog
from optrace.store.log.gaps import Gap, find_gaps
from optrace.store.log.logged_call import CallStatus, shorten_site
from optrace.store.log.runs import case_path_prefix


class CallContext(NamedTuple):
    """Which op was called, from where, and by which thread. Many calls share one of these."""

    op: str
    module: str  # the path of the `nn.Module` that made the call
    site: str  # `file:line`
    rank: int
    pid: int
    thread: int


class CompactCall(msgspec.Struct, gc=False, eq=False):
    """A logged call without its times and addresses. Two of them are equal only if they are the same object."""

    context: CallContext
    number: int  # in its process
    parent: int | None  # the number of the call inside which this one was made
    status: CallStatus  # "ok", "raised" or "unfinished"
    case_path: str | None
    partner: "CompactCall | None" = None  # the same call in the other run, once `diff` has aligned two runs

    def json_row(self) -> dict[str, Any]:
        case_id = None
        if self.case_path is not None:
            case_id = self.case_path.rpartition("/")[2].removesuffix(".json")
        row = {"call": self.number, "id": case_id, "path": self.case_path, "status": self.status}
        return row | self.context._asdict()

    def __str__(self) -> str:
        context = self.context
        text = f"{context.op} #{self.number}"
        if context.rank:
            text += f" on rank {context.rank}"
        if context.module:
            text += f" in {context.module}"
        if context.site:
            text += f" at {shorten_site(context.site)}"
        return text


class CallSelection:
    """The calls of one run that the user's path and `--ops` select. Reading them fills the public attributes."""

    def __init__(self, logs: list[CallLog], path: Path, ops: str | None) -> None:
        self.logs = logs
        self.called_ops: set[str] = set()  # selected or not
        self.left_out = 0  # how many calls were not selected
        self._is_one_log = path.suffix == ".jsonl"
        self._path_prefix = case_path_prefix(path)  # how the selected cases' paths begin; empty for all cases
        self._is_op_selected = cache(Mask(ops).__contains__)  # A `Mask` is the parsed text of `--ops`.

    def read(self) -> Iterator[CompactCall]:
        """Yield the selected calls, in the order in which they ended."""
        for call in self.read_all():
            op = call.context.op
            self.called_ops.add(op)
            if self._is_op_selected(op) and (not self._path_prefix or self._is_under_path(call)):
                yield call
            else:
                self.left_out += 1

    def read_all(self) -> Iterator[CompactCall]:
        """Yield all calls in the order in which they ended, so that each comes after those whose results it used."""
        return map(itemgetter(1), heapq.merge(*map(_read_with_end_times, self.logs), key=itemgetter(0)))

    def _is_under_path(self, call: CompactCall) -> bool:
        """Return whether the call's case lies under the path that the user gave."""
        if call.case_path is None:  # The call's case was not written, but it would have been in its op's folder.
            return os.path.basename(os.path.dirname(self._path_prefix)) == safe_name(call.context.op)
        return call.case_path.startswith(self._path_prefix)

    def find_gaps(self) -> list[Gap]:
        """Return the gaps: calls that the logs lack or have without a case, and ranks that have no log.

        Call this after `read`.
        """
        gaps = find_gaps(self.logs)
        # A program often records only on rank 0, and the user may choose one log. Neither leaves a gap.
        if not self._is_one_log and any(log.header.rank for log in self.logs):
            gaps += [Gap(f"rank {rank} has no log in this folder", None, 0, 0) for rank in self.ranks_without_log()]
        return gaps

    def ranks_without_log(self) -> list[int]:
        world_size = max(log.header.world_size for log in self.logs)
        return sorted(set(range(world_size)) - {log.header.rank for log in self.logs})

    def require_calls(self) -> None:
        """Raise `UsageError` if the run made no call at all. Call this after `read`."""
        if self.called_ops:
            return
        first_log = self.logs[0]
        raise UsageError(
            f"run {first_log.run} in {first_log.path.parent} recorded no calls; "
            "capture it again, or name an earlier run with --run"
        )


def _read_with_end_times(log: CallLog) -> Iterator[tuple[float, CompactCall]]:
    """Yield `(end time, call)` for each call. The time is infinite if the call never ended."""
    process = log.process
    # The caches make calls share their contexts and paths, which would otherwise take most of the memory.
    shared_path = cache(process.case_path)

    @cache
    def shared_context(op: str, module: str, site: str, thread: int) -> CallContext:
        return CallContext(op, module, site, process.rank, process.pid, thread)

    for call in log.calls_in_end_order():
        begin = call.begin  # the line that was logged before the call ran; `end` is the one after it
        context = shared_context(begin.op, begin.module, begin.site, begin.thread)
        end_time = math.inf if call.end is None else call.end.time
        yield end_time, CompactCall(context, begin.call, begin.parent, call.status, shared_path(begin.op, call.case_id))
