"""Supervising the ranks of collective cases, so that one that dies or hangs costs one case.

Alone, a command starts all the ranks. Under torchrun each member of the team starts the one of its own number.
"""

import math
import re
import time
from dataclasses import replace
from functools import partial
from itertools import count
from multiprocessing.connection import wait
from multiprocessing.context import ForkServerContext
from pathlib import Path
from tempfile import TemporaryDirectory

from optrace.model.protocols import Seat
from optrace.replay.checking.verdict import Verdict
from optrace.replay.distributed.collective import FRAMEWORK
from optrace.replay.distributed.launch import POLL_SECONDS, Team
from optrace.replay.distributed.merging import WAITING, combined
from optrace.replay.distributed.rank import await_others, serve
from optrace.replay.distributed.sharing import Sent
from optrace.replay.plan import Plan
from optrace.replay.trial import Stage
from optrace.replay.workers.child import Child
from optrace.replay.workers.worker import death_verdict
from optrace.runtime import adapters
from optrace.store.case import Case

MAX_LOCAL_RANKS = 64
_KEPT_GROUPS = 3  # suites go back and forth between a few sizes
_GRACE_SECONDS = 1.0  # for the other ranks to have their say, once one has left the case
_TOP_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Ranks:
    """Keeps a group of each size for as long as it is sound. All members of the team must give it the same cases."""

    def __init__(self, plan: Plan, team: Team, context: ForkServerContext) -> None:
        self._plan, self._team, self._context = plan, team, context
        self._groups: dict[int, _Group] = {}
        self._numbers = count()

    def verdict(self, case: Case) -> Verdict:
        size = case.record.world_size
        if size > (limit := self._team.size if self._team.name else MAX_LOCAL_RANKS):
            has = "torchrun started" if self._team.name else "without torchrun, the limit is"
            return Verdict("error", f"the case needs {size} ranks, and {has} {limit}").of(case)
        own = self._watch(self._group(size), case)
        by_rank = {rank: v for part in self._team.gather(own, dict[int, Sent]) for rank, v in part.items()}
        if not _is_sound(list(by_rank.values()), size):
            self._groups.pop(size).stop()
        return combined(by_rank, size).of(case)

    def stop(self) -> None:
        while self._groups:
            self._groups.popitem()[1].stop()

    def _group(self, size: int) -> "_Group":
        if size not in self._groups:
            if len(self._groups) == _KEPT_GROUPS:
                self._groups.pop(next(iter(self._groups))).stop()
            self._groups[size] = group = _Group()
            for seat, local_rank in self._seats(size, group):
                group.start(self._context, replace(self._plan, local_rank=local_rank), seat)
        return self._groups[size]

    def _seats(self, size: int, group: "_Group") -> list[tuple[Seat, int | None]]:
        team = self._team
        if team.name is None:
            return [(Seat(rank, size, f"{group.folder.name}/store", True), rank) for rank in range(size)]
        seat = Seat(team.rank, size, f"{team.name}/group {next(self._numbers)}", False)
        return [(seat, team.local_rank)] if team.rank < size else []

    def _watch(self, group: "_Group", case: Case) -> dict[int, Verdict]:
        """The verdicts of this member's ranks. One that is left waiting for a rank that has given up has none."""
        trouble, deadline = f"trouble {next(self._numbers)}", math.inf
        pending, verdicts = list(group.ranks), dict[int, Verdict]()
        for rank in pending:
            rank.send(case)
        while pending and time.monotonic() < deadline:
            wait([handle for rank in pending for handle in rank.handles], 10 * POLL_SECONDS)
            for rank in list(pending):
                if (verdict := rank.verdict()) is not None:
                    verdicts[rank.number] = verdict
                    pending.remove(rank)
                    if verdict.status not in ("pass", "fail", "ran"):
                        self._team.raise_flag(trouble)
            if self._team.sees(trouble):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return verdicts


def _is_sound(verdicts: list[Verdict], size: int) -> bool:
    """Whether the ranks are all there, in step with each other, and with no stray write in their memory."""
    finished = all(v.status in ("pass", "fail", "ran") and v.cause != "overrun" for v in verdicts)
    return len(verdicts) == size and (finished or all(v.cause == "not implemented" for v in verdicts))


def _whereabouts(stack: str) -> str:
    """Where a rank was when its time ran out. If all were waiting, those that had returned made fewer calls."""
    top = _TOP_FRAME.search(stack)
    if top and adapters.collectives(FRAMEWORK).waits_in(top[1]):
        return f" {'after' if f' in {await_others.__name__}' in stack else 'before'} it returned, {WAITING}"
    return f" ({top[1]}:{top[2]})" if top else ""


class _Group:
    def __init__(self) -> None:
        self.folder = TemporaryDirectory(prefix="optrace-")
        self.ranks: list[_Process] = []

    def start(self, context: ForkServerContext, plan: Plan, seat: Seat) -> None:
        self.ranks.append(_Process(context, plan, seat, Path(self.folder.name, f"trace{seat.rank}")))

    def stop(self) -> None:
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.close()
        self.folder.cleanup()


class _Process(Child):
    """One rank, from the outside."""

    def __init__(self, context: ForkServerContext, plan: Plan, seat: Seat, trace: Path) -> None:
        super().__init__(context, partial(serve, plan, seat, trace))
        self.number, self._timeout, self._trace = seat.rank, plan.timeout, trace

    def verdict(self) -> Verdict | None:
        """None while it is still at work."""
        answer: Verdict | None = self.answer()
        if answer is not None or self.exit_code is None:
            return answer
        verdict = death_verdict(self.exit_code, Stage(self.progress[0]), self._timeout)
        if verdict.cause == "timeout":
            verdict.reason += _whereabouts(self._trace.read_text(errors="replace"))
        return verdict
