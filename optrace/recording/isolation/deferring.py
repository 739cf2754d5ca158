"""Running a piece of optrace's work without a signal handler or a fork in the middle of it.

Handlers and forks wait for any function that counts as optrace's work. Such a function first lets a fork that has begun
finish, and at its end runs the handlers that have waited.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from typing import ParamSpec, TypeVar

from optrace.recording.isolation import forks, signals
from optrace.recording.isolation.places import CodePlace, counts_as_work_of

P = ParamSpec("P")
R = TypeVar("R")


def start_deferring_signals_and_forks(for_all_threads: bool = False) -> None:
    """Make signal handlers and forks wait for optrace from here on. Capture calls this before it starts."""
    forks.guard_forks()
    signals.guard_handlers(for_all_threads)


def deferring_signals_and_forks(function: Callable[P, R]) -> Callable[P, R]:
    """Return a version of `function` for which signal handlers and forks wait."""

    @wraps(function)
    @counts_as_work_of(CodePlace.OPTRACE)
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
    """A context manager, or a decorator, for whose start and end signal handlers and forks wait."""

    def __init__(self, make_block: Callable[[], AbstractContextManager[None]]) -> None:
        self._make_block = make_block
        self._entered = ExitStack()

    @counts_as_work_of(CodePlace.OPTRACE)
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
