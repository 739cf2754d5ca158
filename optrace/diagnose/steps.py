"""A run's calls in the order in which they ended, so that each comes after all that it depends on."""

import heapq
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec

from optrace.model.mask import Mask
from optrace.store.log.call_log import Log
from optrace.store.log.calls import short_site


class Place(NamedTuple):
    """What many calls have in common."""

    op: str
    module: str
    site: str
    rank: int
    pid: int
    thread: int


class Step(msgspec.Struct, gc=False, eq=False):
    """A call, small enough that millions fit in memory."""

    place: Place
    number: int
    parent: int | None
    status: str
    path: str | None  # of its case
    partner: "Step | None" = None  # the same call in another run

    def row(self) -> dict[str, Any]:
        case = self.path and self.path.rpartition("/")[2].removesuffix(".json")
        return {"call": self.number, "id": case, "path": self.path, "status": self.status, **self.place._asdict()}

    def __str__(self) -> str:
        op, module, site, rank, *_ = self.place
        where = (rank and f"on rank {rank}", module and f"in {module}", site and f"at {short_site(site)}")
        return " ".join([op, f"#{self.number}", *(words for words in where if words)])


def steps_of(logs: list[Log], ops: str | None, scope: str) -> Iterator[Step]:
    """Those of the ops in the mask, whose cases' paths begin with `scope`."""
    selects = cache(Mask(ops).__contains__)
    timed = heapq.merge(*map(_timed, logs), key=lambda pair: pair[0])
    return (step for _, step in timed if selects(step.place.op) and (step.path or "").startswith(scope))


def _timed(log: Log) -> Iterator[tuple[float, Step]]:
    @cache
    def place(op: str, module: str, site: str, thread: int) -> Place:
        return Place(op, module, site, log.header.rank, log.header.pid, thread)

    case_path = cache(log.case_path)
    for call in log.finished_first():
        begin = call.begin
        where = place(begin.op, begin.module, begin.site, begin.thread)
        yield call.ended, Step(where, begin.call, begin.parent, call.status, case_path(begin.op, call.case))
