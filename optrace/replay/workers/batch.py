"""Batches: small cases are sent to a worker process together, because one message costs more than running one case.

A *job* is the function that a worker runs on each case. A `WorkerDeath` stands in place of the result of a case whose
worker died or hung.
"""

import pickle
from collections.abc import Iterable, Iterator
from typing import Generic

from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.worker import Job, Result
from optrace.store.case import Case

_MOST_CASES_IN_BATCH = 128
_MOST_INPUT_BYTES_IN_BATCH = 4 << 20
_FEWEST_BATCHES_PER_WORKER = 8  # With fewer, one worker could be left with much of the work at the end.


class Batch(Generic[Result]):
    """A job, some cases, and the results so far. If workers die, it takes several of them to finish a batch."""

    def __init__(self, job: Job[Result], cases: list[Case]) -> None:
        self.job = job
        self.cases = cases
        self.results: list[Result | WorkerDeath] = []  # the results so far, in the order of `cases`
        self.failed_starts = 0  # how many workers died before they began this batch
        # The deaths that cannot join `results` yet, because an earlier case has no result. The key is the position.
        self._deaths: dict[int, WorkerDeath] = {}
        self._whole_request = pickle.dumps((job, cases))  # Pickling now uses the time while the workers are busy.

    @property
    def is_finished(self) -> bool:
        return len(self.results) == len(self.cases)

    @property
    def next_cases(self) -> list[Case]:
        """The cases to send next: from the first without a result, up to one that is known to kill its worker."""
        return self.cases[len(self.results) : min(self._deaths, default=None)]

    def pickled_request(self) -> bytes:
        """Return the job and `next_cases`, ready to be sent to a worker."""
        if len(self.next_cases) == len(self.cases):
            return self._whole_request
        return pickle.dumps((self.job, self.next_cases))

    def add_results(self, results: list[Result]) -> None:
        """Add the results of the next cases, and then the known deaths of any cases that directly follow them."""
        self.results += results
        while len(self.results) in self._deaths:
            self.results.append(self._deaths.pop(len(self.results)))

    def add_death(self, position: int, death: WorkerDeath) -> None:
        """Note that `next_cases[position]` killed its worker. The cases before it lost their results, and run again."""
        self._deaths[len(self.results) + position] = death
        self.add_results([])


def split_into_batches(job: Job[Result], cases: Iterable[Case], cases_per_worker: int) -> Iterator[Batch[Result]]:
    """Yield the cases in batches, each limited in its number of cases and in its bytes of input."""
    most_cases = min(_MOST_CASES_IN_BATCH, cases_per_worker // _FEWEST_BATCHES_PER_WORKER)
    collected: list[Case] = []
    input_bytes = 0
    for case in cases:
        collected.append(case)
        input_bytes += sum(tensor.nbytes for tensor in case.record.tensors.values())
        if len(collected) >= most_cases or input_bytes >= _MOST_INPUT_BYTES_IN_BATCH:
            yield Batch(job, collected)
            collected = []
            input_bytes = 0
    if collected:
        yield Batch(job, collected)
