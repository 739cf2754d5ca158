"""Getting verdicts on cases of any kind: ordinary cases go to workers, and collective cases to a group of ranks.

A collective case is one that several processes (ranks) run together. A `LaunchedProcesses`
tells this process its place among those that a launcher such as torchrun started.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby, tee
from typing import Self

from optrace.replay.checking.verdict import Verdict
from optrace.replay.distributed.launch import LaunchedProcesses, SingleProcess
from optrace.replay.distributed.supervisor import RankSupervisor
from optrace.replay.executor import Executor
from optrace.replay.options import ReplayOptions
from optrace.replay.second_opinion import CrashReviewer
from optrace.replay.workers.pool import WorkerPool
from optrace.store.case import Case


class Replayer:
    """Judges cases in child processes, which start when they are first needed and last until it is closed.

    Without `uses_workers`, ordinary cases run in this process instead, so that a debugger can stop in a kernel.
    """

    def __init__(
        self,
        options: ReplayOptions,
        workers: int = 1,
        launch: LaunchedProcesses | None = None,
        uses_workers: bool = True,
    ) -> None:
        self._options = options
        self.uses_workers = uses_workers
        # A death between cases is reported on the next one.
        self._pool = WorkerPool(options, workers, reports_idle_deaths=True)
        # If a case crashed or raised, this runs it again in a new process, to see whether an earlier case was at fault.
        self._second_opinions = CrashReviewer(options, self._pool)
        self._supervisor = RankSupervisor(options, launch or SingleProcess())  # This runs the collective cases.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._supervisor.close()
        self._pool.close()

    def judge(self, case: Case) -> Verdict:
        """Return the final verdict on one case."""
        (verdict,) = self._judge_all([case], 1, revises_earlier=False)
        return verdict

    def judge_all(self, cases: Iterable[Case], case_count: int) -> Iterator[Verdict]:
        """Yield the verdict on each case, in order. `case_count` may be an estimate.

        The verdicts are final only after the last one, because a later case may show that a kernel damaged its process.
        """
        return self._judge_all(cases, case_count, revises_earlier=True)

    def _judge_all(self, cases: Iterable[Case], case_count: int, revises_earlier: bool) -> Iterator[Verdict]:
        """Yield the verdicts. With `revises_earlier`, one that was already yielded may later be changed in place."""
        for are_collective, consecutive in groupby(cases, lambda case: case.record.world_size > 0):
            if are_collective:
                yield from map(self._supervisor.judge, consecutive)
            elif self.uses_workers:
                to_run, to_review = tee(consecutive)
                for result in self._pool.run_all(Executor.judge, to_run, case_count):
                    yield self._second_opinions.review(next(to_review), result, revises_earlier)
            else:
                yield from map(self._executor_in_this_process.judge, consecutive)

    @cached_property
    def _executor_in_this_process(self) -> Executor:
        """The object that imports the user's modules and judges cases. Each worker has one of its own."""
        return Executor(self._options)
