"""Running a piece of optrace's work without a signal handler or a fork in the middle of it.

While a function that is marked with `counts_as_work_of(WorkOwner.OPTRACE)` runs, the program's signal handlers and the
forks of other threads are deferred. Such a function has two duties. At its start, it waits for any fork that has
already begun. At its end, it runs the handlers that were deferred.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from typing import ParamSpec, TypeVar

from optrace.recording.isolation import forks, signals
from optrace.recording.isolation.work_owner import WorkOwner, counts_as_work_of

P = ParamSpec("P")
R = TypeVar("R")


def start_deferring_signals_and_forks(for_all_threads: bool = False) -> None:
    """Wrap the program's signal handlers and `os.fork`, so that they can be deferred. Call this before capture starts.

    Only the main thread can wrap the handlers. If another thread calls this with `for_all_threads`, the main thread
    wraps them at its next call of an op.
    """
    forks.guard_forks()
    signals.guard_handlers(for_all_threads)


def deferring_signals_and_forks(function: Callable[P, R]) -> Callable[P, R]:
    """Return a version of `function` during which signal handlers and forks are deferred."""

    @wraps(function)
    @counts_as_work_of(WorkOwner.OPTRACE)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            if forks.forking_threads:
                forks.wait_for_forks()
            return function(*args, **kwargs)
        finally:
            if signals.deferred_handlers:
                signals.run_deferred_handlers()

    return run


class SignalDeferringBlock:
    """A wrapper around the context manager that `make_block` returns. It can also be used as a decorator.

    Signal handlers and forks are deferred while the context is entered and exited, but not in the body of the block.
    """

    def __init__(self, make_block: Callable[[], AbstractContextManager[None]]) -> None:
        self._make_block = make_block
        self._entered = ExitStack()

    @counts_as_work_of(WorkOwner.OPTRACE)
    def __enter__(self) -> None:
        try:
            if forks.forking_threads:
                forks.wait_for_forks()
            self._entered.enter_context(self._make_block())
            if signals.deferred_handlers:
                signals.run_deferred_handlers()
        except BaseException:  # the `with` statement will not call `__exit__`
            self._entered.close()
            signals.run_deferred_handlers()
            raise

    @deferring_signals_and_forks
    def __exit__(self, *_: object) -> None:
        self._entered.close()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def run_in_block(*args: P.args, **kwargs: P.kwargs) -> R:
            with SignalDeferringBlock(self._make_block):
                return function(*args, **kwargs)

        return run_in_block
