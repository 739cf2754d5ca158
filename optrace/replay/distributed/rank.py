"""What runs inside the process of one rank. A *collective* case is run by several processes together, its *ranks*.

A *monitor* tells the parent process which stage of the work has begun, so that the parent can enforce timeouts and
explain a crash. In the stage `OPTRACE_WORK`, optrace builds a call's arguments or judges its results. An `Executor`
imports the user's modules, and finds a case's kernel and reference in them.
"""

import dataclasses
import faulthandler
import os
import signal
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from optrace.model.errors import CaseError, Unsupported
from optrace.model.protocols import Collectives, Seat
from optrace.replay.checking.verdict import Verdict
from optrace.replay.distributed.collective import RankReference, cases_by_rank, gather_ranks
from optrace.replay.executor import Executor
from optrace.replay.monitor import ProcessStage, StageMonitor
from optrace.replay.options import ReplayOptions
from optrace.replay.reference import FunctionReference
from optrace.replay.trial import Trial
from optrace.replay.workers.output_relay import forget_earlier_output
from optrace.replay.workers.progress import ChildMonitor, SharedProgress
from optrace.replay.workers.worker import answer_requests, prepare_child_process
from optrace.runtime import adapters
from optrace.store.case import Case

WRITE_STACK_SIGNAL = signal.SIGUSR2
_KERNEL_STAGES = (ProcessStage.RUNNING_KERNEL, ProcessStage.COMPILING, ProcessStage.KERNEL_BACKWARD)


def serve_rank(
    options: ReplayOptions, seat: Seat, stack_file: Path, progress: SharedProgress, parent: Connection
) -> NoReturn:
    """The main function of a rank's process. It answers each case with this rank's verdict.

    `seat` has the rank's number, and says how it finds the other ranks. On `WRITE_STACK_SIGNAL`, the process writes its
    Python stack to `stack_file`.
    `progress` is shared memory, from which the parent reads the current stage and its deadline.
    """
    prepare_child_process()
    os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.world_size), LOCAL_RANK=str(options.local_rank))
    stack_descriptor = os.open(stack_file, os.O_WRONLY | os.O_CREAT)
    faulthandler.register(WRITE_STACK_SIGNAL, stack_descriptor, all_threads=False)
    stage_monitor = _LockstepMonitor(ChildMonitor(progress, options))
    answer_requests(parent, _RankJudge(options, seat, stage_monitor).judge, stage_monitor)


class _LockstepMonitor:
    """A monitor that makes all ranks begin the kernel's call together, and end it together.

    So their timeouts start at the same moment. And if only some ranks begin a collective operation, they hang in the
    case that caused it, and not in the next one.
    """

    def __init__(self, inner: StageMonitor) -> None:
        self._inner = inner
        self._stage = ProcessStage.IDLE

    def begin_stage(self, stage: ProcessStage, time_limit: float | None = None) -> None:
        has_kernel_returned = self._stage in _KERNEL_STAGES and stage is ProcessStage.OPTRACE_WORK
        if stage in _KERNEL_STAGES or has_kernel_returned:
            wait_for_other_ranks()
        self._stage = stage
        self._inner.begin_stage(stage, time_limit)

    def report_possible_damage(self) -> None:
        self._inner.report_possible_damage()

    def report_device_fault(self, message: str) -> None:
        self._inner.report_device_fault(message)


class _RankJudge:
    """Judges this rank's part of each case. It joins the process group on the first case."""

    def __init__(self, options: ReplayOptions, seat: Seat, stage_monitor: StageMonitor) -> None:
        self._options = options
        self._seat = seat
        self._stage_monitor = stage_monitor
        self._has_joined_group = False

    @cached_property
    def _executor(self) -> Executor:
        return Executor(self._options, self._stage_monitor)

    def judge(self, case: Case) -> Verdict:
        self._stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK)
        executor = self._executor  # The user's modules load first, as one may register the collectives' backend.
        forget_earlier_output()  # If the process dies, a report shows only what it printed after this.
        options = self._options.with_own_device_for(case.record)  # This chooses the rank's own device.
        try:
            self._join_group(options.device or "cpu")
            return self._trial(case, options).run_and_judge()
        except (Unsupported, CaseError) as error:  # The case was declined, or cannot be read.
            return executor.verdict_on_unjudged(case, error)
        except ConnectionError as error:
            return Verdict("error", str(error))

    def _join_group(self, device: str) -> None:
        _collectives().select(device)
        if not self._has_joined_group:
            _collectives().join(self._seat, device, self._options.backend)
            self._has_joined_group = True

    def _trial(self, case: Case, options: ReplayOptions) -> Trial:
        """Return this rank's case together with its kernel and its reference, ready to be run and judged."""
        rank_cases = cases_by_rank(case, options.golden_folder)
        own_case = _with_sendable_tensors(rank_cases[self._seat.rank])
        kernel = self._executor.find_kernel(own_case)
        reference = None
        if implementation := self._executor.find_reference(own_case):
            # The reference takes the inputs of all ranks at once. Only this rank's part of its answer is kept.
            of_all_ranks = FunctionReference(
                implementation, gather_ranks(rank_cases), options.device, self._stage_monitor
            )
            reference = RankReference(of_all_ranks, self._seat.rank)
        return Trial(own_case, kernel, reference, options, self._stage_monitor)


def _with_sendable_tensors(case: Case) -> Case:
    """Return a rank's case with tensors of a framework that can send them to other ranks.

    The case also gets the flag `flat`, which lets a kernel either return its outputs or leave them in its inputs.
    """
    framework = adapters.collective_framework()
    tensors = {
        name: replace(tensor, framework=tensor.framework or framework) for name, tensor in case.record.tensors.items()
    }
    return dataclasses.replace(case, record=replace(case.record, tensors=tensors, flat=True))


def wait_for_other_ranks() -> None:
    _collectives().barrier()


def _collectives() -> Collectives:
    """Return the adapter that sets up process groups, such as those of `torch.distributed`."""
    return adapters.collectives(adapters.collective_framework())
