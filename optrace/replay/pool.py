"""Replay in worker processes, where a crash or a hang costs one case."""

import multiprocessing
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import chain
from typing import Any, NamedTuple, Self

import pebble

from optrace.model.errors import OptraceError
from optrace.replay import worker
from optrace.replay.plan import Plan
from optrace.replay.trial import GUESSED, Stage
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
    """Workers start with the first case, and last until the `with` block ends."""

    def __init__(self, plan: Plan, jobs: int = 1) -> None:
        self._plan = plan
        self._jobs = jobs
        self._context = multiprocessing.get_context("forkserver")
        self._free = list(range(3 * jobs))  # slots: enough tasks that no worker waits for its next
        self._progress: Any = self._context.RawArray("i", len(self._free))
        self._pool: pebble.ProcessPool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.stop()
            self._pool.join()

    def verdict(self, case: Case) -> Verdict:
        return self._collect(self._submit([case]))[0]

    def verdicts(self, cases: Iterable[Case], total: int) -> Iterator[Verdict]:
        """In the cases' order. `total` is about how many there are, to share a few out evenly."""
        tasks: deque[_Task] = deque()
        for batch in _batches(cases, max(1, min(_BATCH_CASES, total // (8 * self._jobs)))):
            if not self._free:
                yield from self._collect(tasks.popleft())
            tasks.append(self._submit(batch))
        yield from chain.from_iterable(map(self._collect, tasks))

    def _submit(self, cases: list[Case]) -> _Task:
        if self._pool is None:
            # Importing the framework once, in the server, makes a worker's restart a matter of milliseconds.
            frameworks = {t.framework for case in cases for t in case.record.tensors.values()} & {
                *adapters.frameworks()
            }
            self._context.set_forkserver_preload([worker.__name__, *filter(None, frameworks)])
            self._pool = pebble.ProcessPool(
                self._jobs, initializer=worker.start, initargs=[self._plan, self._progress], context=self._context
            )
        slot = self._free.pop()
        self._progress[slot] = Stage.IDLE
        return _Task(slot, cases, self._pool.schedule(worker.run, [slot, cases]))

    def _collect(self, task: _Task, attempt: int = 0) -> list[Verdict]:
        try:
            verdicts = task.future.result()
        except pebble.ProcessExpired as death:
            return self._after_death(task, death.exitcode, attempt)
        self._free.append(task.slot)
        return verdicts + self._again(task.cases[len(verdicts) :])

    def _after_death(self, task: _Task, exit_code: int, attempt: int) -> list[Verdict]:
        position, stage = divmod(self._progress[task.slot], len(Stage))
        self._free.append(task.slot)
        if stage == Stage.IDLE and attempt < _ATTEMPTS:
            return self._collect(self._submit(task.cases), attempt + 1)
        if stage == Stage.IDLE:
            raise OptraceError(f"worker processes keep dying between cases (exit code {exit_code})")
        blamed = death_verdict(exit_code, Stage(stage), self._plan.timeout).of(task.cases[position])
        # The verdicts on the batch's earlier cases died with the worker.
        return [*self._again(task.cases[:position]), blamed, *self._again(task.cases[position + 1 :])]

    def _again(self, cases: list[Case]) -> list[Verdict]:
        return self._collect(self._submit(cases)) if cases else []


def death_verdict(exit_code: int, stage: Stage, timeout: float) -> Verdict:
    if timed_out := exit_code == -signal.SIGALRM:
        fate = f"ran past the timeout of {timeout:g} s"
    elif -exit_code in [*signal.Signals]:
        fate = f"killed its process with {signal.Signals(-exit_code).name}"
    else:
        fate = f"ended its process with exit code {exit_code}"
    if stage is Stage.REFERENCE:
        return Verdict("skipped", f"the reference {fate}")
    if stage is Stage.RUNNING_ON_GUESSES:
        return Verdict("skipped", f"{fate} {GUESSED}")
    return Verdict("crash", fate, cause="timeout" if timed_out else "signal")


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
