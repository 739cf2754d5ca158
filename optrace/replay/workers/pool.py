"""A pool of worker processes that runs any job on cases. A crash or a hang costs only the case that caused it.

A `ChildProcess` is one worker process. It writes what it is doing (its *stage*), and its deadline, to
`shared_progress`, which is shared memory. A `WorkerDeath` says how a worker ended, and stands in place of the result
for its case.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from multiprocessing.connection import wait
from typing import Any, Self

from optrace.model.errors import OptraceError, UsageError
from optrace.replay.monitor import ProcessStage
from optrace.replay.options import ReplayOptions
from optrace.replay.workers.batch import Batch, split_into_batches
from optrace.replay.workers.child import ChildProcess, StartMethod, preload_in_fork_server
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.progress import POLL_SECONDS
from optrace.replay.workers.worker import BatchAnswer, Job, Result, serve_jobs
from optrace.store.case import Case

_MOST_FAILED_STARTS = 3
_SECONDS_TO_EXIT = 1.0


class WorkerPool:
    """Up to `size` workers. Each starts when it is first needed, and lasts until the pool is closed.

    A job is a function `job(executor, case)`, whose executor has imported the user's modules and can run cases. A
    *batch* is several cases that are sent to a worker together. A worker that dies between two batches is simply
    replaced, unless `reports_idle_deaths` is set: then its `WorkerDeath` is the result of the next case.
    """

    def __init__(
        self,
        options: ReplayOptions,
        size: int = 1,
        start_method: StartMethod = "forkserver",
        reports_idle_deaths: bool = False,
    ) -> None:
        self._options = options
        self._size = size
        self._start_method = start_method
        self._reports_idle_deaths = reports_idle_deaths
        self._import_error: UsageError | None = None
        self._retiring: set[ChildProcess] = set()  # busy workers that are to be closed when they answer
        self._idle: list[ChildProcess] = []
        self._busy: dict[ChildProcess, Batch[Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close(_SECONDS_TO_EXIT)
        while self._busy:
            worker, _ = self._busy.popitem()
            worker.close()

    def replace_workers(self) -> None:
        """Give no more work to the present workers, because a kernel may have damaged their processes."""
        while self._idle:
            self._idle.pop().close()
        self._retiring.update(self._busy)

    def run(self, job: Job[Result], case: Case) -> Result | WorkerDeath:
        """Return the job's result for one case, or how the worker died."""
        (result,) = self.run_all(job, [case], case_count=1)
        return result

    def run_all(self, job: Job[Result], cases: Iterable[Case], case_count: int) -> Iterator[Result | WorkerDeath]:
        """Yield what `run` would for each case, in order. `case_count` may be an estimate.

        The next cases are read from `cases` while the workers run the earlier ones.
        """
        started: deque[Batch[Result]] = deque()
        for batch in split_into_batches(job, cases, case_count // self._size):
            while len(self._busy) >= self._size:
                self._wait_for_a_worker()
            self._dispatch(batch)
            started.append(batch)
            while started and started[0].is_finished:
                yield from started.popleft().results
        for batch in started:
            while not batch.is_finished:
                self._wait_for_a_worker()
            yield from batch.results

    def _dispatch(self, batch: Batch[Any]) -> None:
        worker = self._idle.pop() if self._idle else self._start_worker(batch)
        self._busy[worker] = batch
        worker.send_pickled(batch.pickled_request())

    def _start_worker(self, batch: Batch[Any]) -> ChildProcess:
        if self._import_error:  # Another worker would only hang or crash in the same way.
            raise self._import_error
        job_function = batch.job.func if isinstance(batch.job, partial) else batch.job
        # Workers are forked from a server. Have it import these modules once, for all of them.
        preload_in_fork_server(batch.cases, [__name__, job_function.__module__])
        return ChildProcess(partial(serve_jobs, self._options), self._start_method, self._options.wants_crash_traces)

    def _wait_for_a_worker(self) -> None:
        """Wait a moment for workers that answer, die or run out of time. Then send out their unfinished cases."""
        ready = set(wait([handle for worker in self._busy for handle in worker.wait_handles], POLL_SECONDS))
        for worker, batch in list(self._busy.items()):
            has_answered_or_died = bool(ready.intersection(worker.wait_handles))
            if not (has_answered_or_died or worker.shared_progress.is_overdue()):
                continue
            del self._busy[worker]
            is_reusable = False
            try:
                is_reusable = (
                    self._collect_results(worker, batch, has_answered_or_died) and worker not in self._retiring
                )
            finally:
                self._release(worker, is_reusable)
            if not batch.is_finished:
                self._dispatch(batch)

    def _release(self, worker: ChildProcess, is_reusable: bool) -> None:
        """Keep the worker for later batches, or close it."""
        if is_reusable:
            self._idle.append(worker)
        else:
            self._retiring.discard(worker)
            worker.close()

    def _collect_results(self, worker: ChildProcess, batch: Batch[Any], has_answered_or_died: bool) -> bool:
        """Add the worker's results, or its death, to the batch. Return whether the worker can take more work."""
        answer: BatchAnswer | None = worker.receive()
        if answer is not None:
            batch.add_results(answer.results)
            return answer.is_process_undamaged  # This is false if a kernel may have damaged the process.
        exit_code = worker.wait_for_exit() if has_answered_or_died else None
        position, stage = worker.shared_progress.read()  # `position` is the index of its current case in `next_cases`.
        if stage is ProcessStage.IDLE:
            position = 0  # It died before it began on this batch.
        device_fault = worker.shared_progress.read_device_fault()
        trace = worker.end_with_trace()
        death = WorkerDeath(batch.next_cases[position], exit_code, stage, self._options.timeout, device_fault, trace)
        if stage is ProcessStage.IMPORTING_USER_MODULES:
            # It died while importing the user's modules, so no case can run.
            self._import_error = death.as_import_error(self._options)
            raise self._import_error
        if stage is not ProcessStage.IDLE or (self._reports_idle_deaths and worker.has_answered):
            batch.add_death(position, death)
            return False
        batch.failed_starts += 1
        if batch.failed_starts == _MOST_FAILED_STARTS:
            raise OptraceError(f"worker processes keep dying between cases (exit code {exit_code})")
        return False
