"""Sharing the time for one op among tasks, each of which goes on in small steps.

The task that has had the least work so far goes next. Work is counted in *jobs*, which are runs of a kernel or a
reference, and in their tensors' elements. It is not counted in seconds, so that a seed always gives the same order.
"""

import heapq
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

_ELEMENTS_PER_UNIT_OF_WORK = 30_000  # Handling this many takes about as long as the rest of a job does.


@dataclass
class TimeBudget:
    """The seconds that one op's test may take, and the work that it has done so far."""

    seconds: float
    deadline: float = math.inf  # on the monotonic clock
    work: float = 0.0  # Each job adds 1, and more if its tensors are large.

    def start(self) -> None:
        """Start the clock, unless it is already running."""
        self.deadline = min(self.deadline, time.monotonic() + self.seconds)

    def count_job(self, element_count: int) -> None:
        self.work += 1 + element_count / _ELEMENTS_PER_UNIT_OF_WORK

    @contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        """Use another deadline within the `with` block.

        The jobs in the block add nothing to `work`, since their number depends on the speed of the machine.
        """
        usual_deadline, work = self.deadline, self.work
        self.deadline = deadline
        try:
            yield
        finally:
            self.deadline, self.work = usual_deadline, work

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()


class _Task(NamedTuple):
    work: float  # the work done so far, divided by `share`
    number: int  # Among tasks with equal work, the one that was added first goes first.
    share: float
    steps: Iterator[None]


class TaskQueue:
    """The tasks of one op. A task is an iterator, which does one step of its work each time that it is advanced."""

    def __init__(self, budget: TimeBudget) -> None:
        self._budget = budget
        self._tasks: list[_Task] = []
        self._task_numbers = count()

    def add(self, steps: Iterator[None], start: float, share: float = 1) -> None:
        """Add a task that begins once each other task has had `start` work.

        A task with a `share` of 2 gets twice as much work as one with a share of 1.
        """
        heapq.heappush(self._tasks, _Task(start, next(self._task_numbers), share, steps))

    def run_one_step(self) -> bool:
        """Advance the task whose turn it is. Return False if no task is left."""
        if not self._tasks:
            return False
        task = heapq.heappop(self._tasks)
        work_before = self._budget.work
        with suppress(StopIteration):
            next(task.steps)
            work = task.work + (self._budget.work - work_before) / task.share
            heapq.heappush(self._tasks, task._replace(work=work))
        return True
