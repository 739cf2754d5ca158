"""A run's logged calls in a form that is small enough for millions to fit in memory."""

import heapq
import math
from collections.abc import Iterator
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from optrace.model.mask import Mask
from optrace.store.log.call_log import CallLog
from optrace.store.log.logged_call import CallStatus, shorten_site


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
    status: CallStatus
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


def read_compact_calls(logs: list[CallLog], ops: str | None, path_prefix: str) -> Iterator[CompactCall]:
    """Yield the calls of the ops in the mask `ops` whose cases' paths begin with `path_prefix`.

    The calls come in the order in which they ended, so that each comes after all those whose results it used.
    """
    is_selected = cache(Mask(ops).__contains__)
    for _, call in heapq.merge(*map(_read_with_end_times, logs), key=itemgetter(0)):
        if is_selected(call.context.op) and (call.case_path or "").startswith(path_prefix):
            yield call


def _read_with_end_times(log: CallLog) -> Iterator[tuple[float, CompactCall]]:
    """Yield each call after the time at which it ended, which is infinite if it never did."""
    process = log.process
    # The caches make calls share their contexts and paths, which would otherwise take most of the memory.
    shared_path = cache(process.case_path)

    @cache
    def shared_context(op: str, module: str, site: str, thread: int) -> CallContext:
        return CallContext(op, module, site, process.rank, process.pid, thread)

    for call in log.calls_in_end_order():
        begin = call.begin
        context = shared_context(begin.op, begin.module, begin.site, begin.thread)
        end_time = math.inf if call.end is None else call.end.time
        yield end_time, CompactCall(context, begin.call, begin.parent, call.status, shared_path(begin.op, call.case_id))
