"""Stressing several ops, each in a worker process, and some of them at the same time.

A `FamilyResult` is what one way of deriving calls, such as changing their sizes, found for one op. A *try* is one
derived call on which the kernel is judged.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, closing
from queue import SimpleQueue

from optrace.diagnose.stress.jobs.runner import WorkerRunner
from optrace.diagnose.stress.one_op import OpStressTest
from optrace.diagnose.stress.results import FamilyResult
from optrace.diagnose.stress.settings import StressSettings
from optrace.replay.options import ReplayOptions
from optrace.store.case import Case


def group_by_op(cases: Iterable[Case]) -> list[list[Case]]:
    """Return the cases of each op, in the order of the ops' names."""
    by_op: dict[str, list[Case]] = {}
    for case in cases:
        by_op.setdefault(case.op, []).append(case)
    return [by_op[op] for op in sorted(by_op)]


def stress_in_workers(
    cases_of_each_op: list[list[Case]],
    options: ReplayOptions,
    settings: StressSettings,
    workers: int,
    on_try: Callable[[str], None],
) -> Iterator[list[FamilyResult]]:
    """Stress each op, and yield its results, in order. `cases_of_each_op` has one list of cases for each op.

    `on_try` is called with the op's name after each try. It may be called from any thread.
    """
    idle_runners: SimpleQueue[WorkerRunner] = SimpleQueue()
    is_cancelled = threading.Event()

    def stress_op(cases: list[Case]) -> list[FamilyResult]:
        def after_try() -> None:
            if is_cancelled.is_set():
                raise CancelledError
            on_try(cases[0].op)

        runner = idle_runners.get()
        try:
            return OpStressTest(cases, runner, settings, after_try).run()
        finally:
            idle_runners.put(runner)

    with ExitStack() as stack:
        for _ in range(workers):
            idle_runners.put(stack.enter_context(closing(WorkerRunner(options))))
        if workers == 1:  # Without threads, Ctrl-C stops even a call that hangs.
            yield from map(stress_op, cases_of_each_op)
            return
        threads = stack.enter_context(ThreadPoolExecutor(workers))
        stack.callback(is_cancelled.set)
        yield from threads.map(stress_op, cases_of_each_op)
