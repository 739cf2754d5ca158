"""What runs inside a worker process."""

import faulthandler
import os
import signal
from collections.abc import MutableSequence
from functools import cache

from optrace.replay.executor import Executor
from optrace.replay.plan import Plan
from optrace.replay.trial import Stage
from optrace.replay.verdict import Verdict
from optrace.runtime import stack
from optrace.store.case import Case

COMPILE_SECONDS = 900


class Worker:
    """It notes its stage in `progress`, which its parent can still read after a crash."""

    def __init__(self, plan: Plan, progress: MutableSequence[int]) -> None:
        self._plan = plan
        self._progress = progress
        self._slot = self._position = 0
        self._is_tainted = False
        self._executor = cache(lambda: Executor(plan, self.enter))
        faulthandler.enable()
        stack.set_process(None)

    def enter(self, stage: Stage) -> None:
        self._progress[self._slot] = self._position * len(Stage) + stage
        # An alarm that nobody handles ends the process, even one that hangs in C with the GIL held.
        seconds = self._plan.timeout + COMPILE_SECONDS * (stage is Stage.COMPILING)
        signal.setitimer(signal.ITIMER_REAL, seconds if stage > Stage.PREPARING else 0)

    def run(self, slot: int, cases: list[Case]) -> list[Verdict]:
        """Verdicts on the cases, or on the first few if one of them leaves the process unfit to go on."""
        if self._is_tainted:
            os._exit(0)
        verdicts: list[Verdict] = []
        self._slot = slot
        for self._position, case in enumerate(cases):
            self.enter(Stage.PREPARING)
            verdicts.append(self._executor().verdict(case))
            self._is_tainted = self._taints(case, verdicts[-1])
            if self._is_tainted:
                break
        self.enter(Stage.IDLE)
        return verdicts

    def _taints(self, case: Case, verdict: Verdict) -> bool:
        """A stray write may have hit the heap, and a device error sticks to its context."""
        if verdict.status in ("pass", "ran") or verdict.cause == "not implemented":
            return False
        devices = {self._plan.device or tensor.device for tensor in case.record.tensors.values()}
        return verdict.cause == "overrun" or (verdict.status != "fail" and bool(devices - {"cpu", "meta"}))


_worker: Worker


def start(plan: Plan, progress: MutableSequence[int]) -> None:
    global _worker
    _worker = Worker(plan, progress)


def run(slot: int, cases: list[Case]) -> list[Verdict]:
    return _worker.run(slot, cases)
