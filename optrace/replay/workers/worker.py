"""What runs inside a worker process."""

import faulthandler
import fcntl
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, MutableSequence
from dataclasses import replace
from functools import cache
from io import TextIOWrapper
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeAlias

from optrace.model.errors import OptraceError
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.plan import Plan
from optrace.replay.trial import GUESSED, Stage
from optrace.runtime import stack
from optrace.store.case import Case

COMPILE_SECONDS = 900

ExecutorType: TypeAlias = Callable[[Plan, Callable[[Stage], None]], Executor]


class Worker:
    """It notes its stage in `progress`, which its parent can still read after a crash."""

    def __init__(self, plan: Plan, progress: MutableSequence[int], executor: ExecutorType) -> None:
        self._plan = plan
        self._progress = progress
        self._position = 0
        self._is_timed = False
        self.is_fit = True
        self.executor = cache(lambda device: executor(replace(plan, device=device), self.enter))
        _end_with_parent()
        faulthandler.enable()
        gc.freeze()  # a framework's objects stay for good, and need not be walked again and again
        stack.turn_off()
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # a worker is killed, and never flushes

    def enter(self, stage: Stage) -> None:
        self._progress[0] = self._position * len(Stage) + stage
        # An alarm that nobody handles ends the process, even one that hangs in C with the GIL held.
        seconds = self._plan.timeout + COMPILE_SECONDS * (stage is Stage.COMPILING)
        if (is_timed := stage > Stage.PREPARING) or self._is_timed:
            signal.setitimer(signal.ITIMER_REAL, seconds if is_timed else 0)
        self._is_timed = is_timed

    def run(self, cases: list[Case]) -> list[Verdict]:
        """Verdicts on the cases, or on the first few if one of them leaves the process unfit to go on."""
        verdicts: list[Verdict] = []
        for self._position, case in enumerate(cases):
            self.enter(Stage.PREPARING)
            verdicts.append(self.executor(self._plan.device_for(case.record)).verdict(case))
            self.is_fit = not self._taints(case, verdicts[-1])
            if not self.is_fit:
                break
        self.enter(Stage.IDLE)
        return verdicts

    def _taints(self, case: Case, verdict: Verdict) -> bool:
        """A stray write may have hit the heap, and a device error sticks to its context."""
        if verdict.status in ("pass", "ran") or verdict.cause == "not implemented":
            return False
        devices = {self._plan.device or tensor.device for tensor in case.record.tensors.values()}
        return verdict.cause == "overrun" or (verdict.status != "fail" and bool(devices - {"cpu", "meta"}))


def _end_with_parent() -> None:
    """When the parent's end of their pipe closes, the kernel kills this process and its children with SIGIO.

    That takes no thread and no GIL, and works however the parent ended.
    """
    parent = multiprocessing.parent_process()
    assert parent
    os.setsid()
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)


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


def serve(plan: Plan, executor: ExecutorType, progress: MutableSequence[int], parent: Connection) -> None:
    worker = Worker(plan, progress, executor)
    answer_requests(parent, lambda cases: (worker.run(cases), worker.is_fit))


def answer_requests(parent: Connection, answer: Callable[[Any], object]) -> NoReturn:
    """Until the parent hangs up. An error that is meant for the user is an answer too."""
    while True:
        try:
            parent.send(answer(parent.recv()))
        except OptraceError as error:
            parent.send(error)
        except EOFError:
            sys.exit()
