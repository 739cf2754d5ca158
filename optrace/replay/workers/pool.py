"""Replay in worker processes, where a crash or a hang costs one case."""

import multiprocessing
import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from multiprocessing.connection import wait
from typing import Self

import numpy as np

from optrace.model.errors import OptraceError
from optrace.replay.checking.verdict import Verdict
from optrace.replay.distributed.collective import FRAMEWORK
from optrace.replay.distributed.launch import Team
from optrace.replay.distributed.supervisor import Ranks
from optrace.replay.golden import GoldenExecutor
from optrace.replay.plan import Plan
from optrace.replay.trial import Stage
from optrace.replay.workers import worker
from optrace.replay.workers.child import Child
from optrace.runtime import adapters
from optrace.store.case import Case

_BATCH_CASES = 128
_BATCH_BYTES = 4 << 20
_ATTEMPTS = 3  # for a batch whose worker dies before it begins


class _Batch:
    """Cases that travel together. It may take several workers to get through them."""

    def __init__(self, cases: list[Case]) -> None:
        self.cases = cases
        self.verdicts: list[Verdict] = []  # on the first few
        self.attempts = 0
        self._pickled = pickle.dumps(cases)  # now, while the workers are busy
        self._fatal: dict[int, Verdict] = {}  # by position, on cases that come later

    @property
    def next_cases(self) -> list[Case]:
        return self.cases[len(self.verdicts) : min(self._fatal, default=None)]

    @property
    def request(self) -> bytes:
        return self._pickled if len(self.next_cases) == len(self.cases) else pickle.dumps(self.next_cases)

    def add(self, verdicts: list[Verdict]) -> None:
        self.verdicts += verdicts
        while len(self.verdicts) in self._fatal:
            self.verdicts.append(self._fatal.pop(len(self.verdicts)))

    def blame(self, index: int, verdict: Verdict) -> None:
        """One of `next_cases` killed its worker, and the verdicts on those before it died too."""
        self._fatal[len(self.verdicts) + index] = verdict.of(self.next_cases[index])
        self.add([])


class Pool:
    """Workers, and the ranks of collective cases, start with their first case and last until the `with` block ends."""

    def __init__(
        self, plan: Plan, jobs: int = 1, executor: worker.ExecutorType = GoldenExecutor, team: Team | None = None
    ) -> None:
        self._plan = plan
        self._jobs = jobs
        self._executor = executor
        self._context = multiprocessing.get_context("forkserver")
        self._ranks = Ranks(plan, team or Team(), self._context)
        self._idle: list[Child] = []
        self._busy: dict[Child, _Batch] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ranks.stop()
        for child in (*self._idle, *self._busy):
            child.close(patience=1.0 if child in self._idle else 0)

    def verdict(self, case: Case) -> Verdict:
        (verdict,) = self.verdicts([case], 1)
        return verdict

    def verdicts(self, cases: Iterable[Case], total: int) -> Iterator[Verdict]:
        """In the cases' order. `total` is about how many there are, to share a few out evenly."""
        for needs_ranks, run in groupby(cases, self._needs_ranks):
            if needs_ranks:
                yield from map(self._on_ranks, run)
            else:
                yield from self._on_workers(run, total)

    def _needs_ranks(self, case: Case) -> bool:
        """Ranks only judge. An executor that does something else gets the case, and declines it."""
        return bool(case.record.world_size) and self._executor is GoldenExecutor

    def _on_ranks(self, case: Case) -> Verdict:
        self._preload([case])
        return self._ranks.verdict(case)

    def _on_workers(self, cases: Iterable[Case], total: int) -> Iterator[Verdict]:
        """The next batch is read from disk while the workers run theirs."""
        started: deque[_Batch] = deque()
        for batch in _batches(cases, max(1, min(_BATCH_CASES, total // (8 * self._jobs)))):
            while len(self._busy) >= self._jobs:
                self._attend()
            self._start(batch)
            started.append(batch)
            while started and not started[0].next_cases:
                yield from started.popleft().verdicts
        for batch in started:
            while batch.next_cases:
                self._attend()
            yield from batch.verdicts

    def _preload(self, cases: list[Case]) -> None:
        """Importing the framework once, in the server, makes a process's restart a matter of milliseconds."""
        named = {tensor.framework for case in cases for tensor in case.record.tensors.values()}
        named |= {FRAMEWORK for case in cases if case.record.world_size}
        frameworks = [framework for framework in adapters.frameworks() if framework in named]
        dtypes = {tensor.dtype for case in cases for _, tensor in case.record.all_tensors}
        holders = ["ml_dtypes"] if dtypes - np.sctypeDict.keys() else []  # it takes a second to import
        self._context.set_forkserver_preload([__name__, self._executor.__module__, *frameworks, *holders])

    def _start(self, batch: _Batch) -> None:
        if not self._idle:
            self._preload(batch.cases)
            self._idle.append(Child(self._context, partial(worker.serve, self._plan, self._executor)))
        child = self._idle.pop()
        child.send_pickled(batch.request)
        self._busy[child] = batch

    def _attend(self) -> None:
        """Wait until a worker answers or dies, and hand on what is left of its batch."""
        ready = wait([handle for child in self._busy for handle in child.handles])
        for child in [child for child in self._busy if set(child.handles).intersection(ready)]:
            batch = self._busy.pop(child)
            self._idle.append(child)
            verdicts, is_fit = child.answer() or ([], False)
            batch.add(verdicts)
            if not verdicts:
                self._blame(child, batch)
            if not is_fit:
                self._idle.pop().close()
            if batch.next_cases:
                self._start(batch)

    def _blame(self, child: Child, batch: _Batch) -> None:
        exit_code = child.join()
        index, stage = divmod(child.progress[0], len(Stage))
        batch.attempts += stage == Stage.IDLE
        if batch.attempts == _ATTEMPTS:
            raise OptraceError(f"worker processes keep dying between cases (exit code {exit_code})")
        if stage != Stage.IDLE:
            batch.blame(index, worker.death_verdict(exit_code, Stage(stage), self._plan.timeout))


def _batches(cases: Iterable[Case], length: int) -> Iterator[_Batch]:
    """Small cases travel together, since the trip costs more than they do."""
    batch, size = [], 0
    for case in cases:
        batch.append(case)
        size += sum(tensor.nbytes for tensor in case.record.tensors.values())
        if len(batch) >= length or size >= _BATCH_BYTES:
            yield _Batch(batch)
            batch, size = [], 0
    if batch:
        yield _Batch(batch)
