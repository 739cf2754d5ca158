"""What runs inside the process of one rank."""

import faulthandler
import os
import signal
from collections.abc import Callable, MutableSequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from optrace.model.errors import Unsupported
from optrace.model.protocols import Collectives, Seat
from optrace.replay.checking.verdict import Verdict
from optrace.replay.distributed.collective import FRAMEWORK, RankTrial, gathered, shares
from optrace.replay.golden import GoldenExecutor
from optrace.replay.plan import Plan
from optrace.replay.trial import Stage, Trial
from optrace.replay.workers.worker import Worker, answer_requests
from optrace.runtime import adapters
from optrace.store.case import Case

_CALLING = (Stage.RUNNING, Stage.COMPILING)


class _RankExecutor(GoldenExecutor):
    def __init__(self, rank: int, plan: Plan, enter: Callable[[Stage], None]) -> None:
        super().__init__(plan, enter)
        self._rank, self._enter = rank, enter

    def trial(self, case: Case) -> Trial:
        ranks = shares(case, self.plan.golden)
        own = ranks[self._rank]
        tensors = {name: replace(t, framework=t.framework or FRAMEWORK) for name, t in own.record.tensors.items()}
        own = Case(replace(own.record, tensors=tensors, flat=True), own.path, own.id, own.in_suite, own.source)
        functions = self.implementation(own), self.reference(own)
        return RankTrial(own, *functions, self.plan, self._enter, gathered(ranks), self._rank)


class _Rank(Worker):
    def __init__(self, plan: Plan, seat: Seat, progress: MutableSequence[int]) -> None:
        super().__init__(plan, progress, partial(_RankExecutor, seat.rank))
        self._seat, self._stage, self._has_joined = seat, Stage.IDLE, False

    def enter(self, stage: Stage) -> None:
        """Ranks start the call, and so their alarms, together. They end it together too, so that an operation
        which only some of them began is blamed on this case and not on the next.
        """
        if stage in _CALLING or (self._stage in _CALLING and stage is Stage.PREPARING):
            await_others()
        self._stage = stage
        super().enter(stage)

    def verdict(self, case: Case) -> Verdict:
        self.enter(Stage.PREPARING)
        try:
            # The user's modules load first, since one of them may register the backend.
            executor = self.executor(device := self._plan.device_for(case.record))
            self._join(device or "cpu")
            return executor.verdict(case)
        except Unsupported as error:
            return Verdict("skipped", str(error))
        except ConnectionError as error:
            return Verdict("error", str(error))
        finally:
            self.enter(Stage.IDLE)

    def _join(self, device: str) -> None:
        _collectives().select(device)
        if not self._has_joined:
            _collectives().join(self._seat, device, self._plan.backend)
            self._has_joined = True


def _collectives() -> Collectives:
    collectives: Collectives = adapters.collectives(FRAMEWORK)
    return collectives


def await_others() -> None:
    _collectives().barrier()


def serve(plan: Plan, seat: Seat, trace: Path, progress: MutableSequence[int], parent: Connection) -> NoReturn:
    """Answer each case with its verdict, until killed. A timeout leaves the stack in the file `trace`."""
    rank = _Rank(plan, seat, progress)
    os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.world_size), LOCAL_RANK=str(plan.local_rank))
    faulthandler.register(signal.SIGALRM, os.open(trace, os.O_WRONLY | os.O_CREAT), all_threads=False, chain=True)
    answer_requests(parent, rank.verdict)
