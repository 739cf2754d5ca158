"""Replay in worker processes, where a crash or a hang costs one case."""

import multiprocessing
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import chain, groupby
from typing import Any, NamedTuple, Self

import pebble

from optrace.model.errors import OptraceError
from optrace.replay import worker
from optrace.replay.collective import FRAMEWORK
from optrace.replay.golden import GoldenExecutor
from optrace.replay.plan import Plan
from optrace.replay.ranks import Ranks
from optrace.replay.team import Team
from optrace.replay.trial import Stage
from optrace.replay.verdict import Verdict
from optrace.runtime import adapters
from optrace.store.case import Case

_BATCH_CASES = 64
_BATCH_BYTES = 4 << 20
_ATTEMPTS = 100  # to start a worker; each tainted one takes an attempt as it leaves

pebble.CONSTS.sleep_unit = 0.01  # how long a worker's death goes unnoticed


class _Task(NamedTuple):
    slot: int
    cases: list[Case]
    future: Future[list[Verdict]]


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
        self._free = list(range(3 * jobs))  # slots: enough tasks that no worker waits for its next
        self._progress: Any = self._context.RawArray("i", len(self._free))
        self._pool: pebble.ProcessPool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ranks.stop()
        if self._pool:
            self._pool.stop()
            self._pool.join()

    def verdict(self, case: Case) -> Verdict:
        if self._needs_ranks(case):
            self._preload([case])
            return self._ranks.verdict(case)
        return self._collect(self._submit([case]))[0]

    def verdicts(self, cases: Iterable[Case], total: int) -> Iterator[Verdict]:
        """In the cases' order. `total` is about how many there are, to share a few out evenly."""
        for needs_ranks, run in groupby(cases, self._needs_ranks):
            yield from map(self.verdict, run) if needs_ranks else self._pipelined(run, total)

    def _needs_ranks(self, case: Case) -> bool:
        """Ranks only judge. An executor that does something else gets the case, and declines it."""
        return bool(case.record.world_size) and self._executor is GoldenExecutor

    def _pipelined(self, cases: Iterable[Case], total: int) -> Iterator[Verdict]:
        tasks: deque[_Task] = deque()
        for batch in _batches(cases, max(1, min(_BATCH_CASES, total // (8 * self._jobs)))):
            if not self._free:
                yield from self._collect(tasks.popleft())
            tasks.append(self._submit(batch))
        yield from chain.from_iterable(map(self._collect, tasks))

    def _preload(self, cases: list[Case]) -> None:
        """Importing the framework once, in the server, makes a process's restart a matter of milliseconds."""
        named = {tensor.framework for case in cases for tensor in case.record.tensors.values()}
        named |= {FRAMEWORK for case in cases if case.record.world_size}
        frameworks = [framework for framework in adapters.frameworks() if framework in named]
        self._context.set_forkserver_preload([__name__, self._executor.__module__, *frameworks])

    def _submit(self, cases: list[Case]) -> _Task:
        if self._pool is None:
            self._preload(cases)
            setup = [self._plan, self._progress, self._executor]
            self._pool = pebble.ProcessPool(self._jobs, initializer=worker.start, initargs=setup, context=self._context)
        slot = self._free.pop()
        self._progress[slot] = Stage.IDLE
        return _Task(slot, cases, self._pool.schedule(worker.run, [slot, cases]))

    def _collect(self, task: _Task, attempt: int = 0) -> list[Verdict]:
        try:
            verdicts = task.future.result()
        except pebble.ProcessExpired as death:
            return self._after_death(task, death.exitcode, attempt)
        except OptraceError:
            self._free.append(task.slot)
            raise
        self._free.append(task.slot)
        return verdicts + self._again(task.cases[len(verdicts) :])

    def _after_death(self, task: _Task, exit_code: int, attempt: int) -> list[Verdict]:
        position, stage = divmod(self._progress[task.slot], len(Stage))
        self._free.append(task.slot)
        if stage == Stage.IDLE and attempt < _ATTEMPTS:
            return self._collect(self._submit(task.cases), attempt + 1)
        if stage == Stage.IDLE:
            raise OptraceError(f"worker processes keep dying between cases (exit code {exit_code})")
        blamed = worker.death_verdict(exit_code, Stage(stage), self._plan.timeout).of(task.cases[position])
        # The verdicts on the batch's earlier cases died with the worker.
        return [*self._again(task.cases[:position]), blamed, *self._again(task.cases[position + 1 :])]

    def _again(self, cases: list[Case]) -> list[Verdict]:
        return self._collect(self._submit(cases)) if cases else []


def _batches(cases: Iterable[Case], length: int) -> Iterator[list[Case]]:
    """Small cases travel together, since a task costs more than they do."""
    batch, size = [], 0
    for case in cases:
        batch.append(case)
        size += sum(tensor.nbytes for tensor in case.record.tensors.values())
        if len(batch) >= length or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
