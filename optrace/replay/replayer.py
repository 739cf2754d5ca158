"""Getting verdicts on cases of any kind: ordinary cases go to workers, and collective cases to a group of ranks.

A *worker* is a child process that runs kernels. A *collective* case is one that several processes (*ranks*) run
together.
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
    `launch` has this process's place among those that a launcher such as torchrun started.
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
        # If a worker dies between two cases, the pool reports that as the result of the later case.
        self._pool = WorkerPool(options, workers, reports_idle_deaths=True)
        # The reviewer reruns a case that crashed or raised in a new process, to see if an earlier case was at fault.
        self._crash_reviewer = CrashReviewer(options, self._pool)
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
        (verdict,) = self._judge_all([case], case_count=1, revises_earlier=False)
        return verdict

    def judge_all(self, cases: Iterable[Case], case_count: int) -> Iterator[Verdict]:
        """Yield the verdict on each case, in order. `case_count` may be an estimate.

        The verdicts are final only after the last one, because a later case may show that a kernel damaged its process.
        """
        return self._judge_all(cases, case_count, revises_earlier=True)

    def _judge_all(self, cases: Iterable[Case], case_count: int, revises_earlier: bool) -> Iterator[Verdict]:
        """Yield the verdicts. With `revises_earlier`, one that was already yielded may later be changed in place."""
        for are_collective, consecutive_cases in groupby(cases, lambda case: case.record.world_size > 0):
            if are_collective:
                yield from map(self._supervisor.judge, consecutive_cases)
            elif self.uses_workers:
                cases_to_run, cases_to_review = tee(consecutive_cases)
                for result in self._pool.run_all(Executor.judge, cases_to_run, case_count):
                    yield self._crash_reviewer.review(next(cases_to_review), result, revises_earlier)
            else:
                yield from map(self._executor_in_this_process.judge, consecutive_cases)

    @cached_property
    def _executor_in_this_process(self) -> Executor:
        """The object that imports the user's modules and judges cases. Each worker has one of its own."""
        return Executor(self._options)
