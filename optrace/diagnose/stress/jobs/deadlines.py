"""Time limits inside the worker process of a stress test, both for the user's functions and for optrace's code.

A kernel that corrupts the heap may return as usual, and leave a later `malloc` hanging. So once the user's code has run
in a process, optrace's *own work* there has a time limit too. That work includes judging results, and receiving the
next job.

A *job* is a function `job(executor, case)`, whose executor has imported the user's kernel and reference. A *monitor*
tells the parent process which stage of a job has begun, and the parent ends a worker that exceeds a stage's time limit.
"""

import copy
import faulthandler
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from optrace.diagnose.reduce.probe import silence_this_process
from optrace.replay.executor import Executor
from optrace.replay.monitor import ProcessStage, StageMonitor
from optrace.replay.workers.worker import Job, Result
from optrace.store.case import Case

# The limit for each step of optrace's own work on a small case. A step usually takes milliseconds.
SECONDS_FOR_OWN_WORK = 5.0
EXIT_CODE_OF_IDLE_WORKER = 1  # `faulthandler` ends a process with this.
_FEWEST_SECONDS_FOR_OWN_WORK = 2.0  # This applies even if a call of the kernel has a shorter limit.
_SECONDS_TO_START_DEVICE = 60.0  # This is added to the limit until the op's kernel has run once.
_SECONDS_PER_ELEMENT = 2e-6
# The limit also grows by this many times the seconds of the last call. A slow call may have large results, whose size
# the case does not tell.
_TIMES_THE_LAST_CALL = 5

_KERNEL_STAGES = (
    ProcessStage.RUNNING_KERNEL,
    ProcessStage.RUNNING_KERNEL_ON_GUESSED_INTEGERS,
    ProcessStage.COMPILING,
    ProcessStage.KERNEL_BACKWARD,
)
_REFERENCE_STAGES = (ProcessStage.RUNNING_REFERENCE, ProcessStage.REFERENCE_BACKWARD, ProcessStage.REFERENCE_IN_DOUBLE)


@dataclass
class _ProcessState:
    ops_whose_kernel_has_run: set[str] = field(default_factory=set)
    has_reference_run: bool = False


_this_process = _ProcessState()


def run_with_deadlines(job: Job[Result], call_seconds: float | None, executor: Executor, case: Case) -> Result:
    """Run a job in a worker, and discard what it prints.

    Each call of the kernel or the reference may take `call_seconds`. If that is None, the user's timeout applies.
    """
    # This cancels the timer that the previous job has set, at the end of this function.
    faulthandler.cancel_dump_traceback_later()
    silence_this_process()
    # Of a large tensor, a case may store only the rows that the call touches.
    tensors = [tensor.cut_to_touched_rows for _, tensor in case.record.all_tensors]
    seconds_for_size = _SECONDS_PER_ELEMENT * sum(tensor.count for tensor in tensors)
    limited = copy.copy(executor)
    stage_monitor = _LimitingMonitor(
        executor.stage_monitor, case.op, call_seconds or executor.options.timeout, seconds_for_size
    )
    limited.stage_monitor = stage_monitor
    stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK)
    # Python now calls the monitor's `find_spec` for each new import.
    sys.meta_path.insert(0, stage_monitor)
    try:
        result = job(limited, case)
    finally:
        sys.meta_path.remove(stage_monitor)
    # The parent sets no deadline between jobs. This timer runs in C, and needs neither the heap nor a signal handler.
    faulthandler.dump_traceback_later(SECONDS_FOR_OWN_WORK + seconds_for_size, exit=True, file=2)
    return result


class _LimitingMonitor:
    """Tells the parent process each stage of one job, with a time limit for it.

    The stage that it reports decides who is blamed for a crash or a hang. Once this job has called the kernel, a run of
    the reference is reported as optrace's own work, since the kernel may have damaged the process. If only the
    reference has run in this process, optrace's own work is reported as a run of the reference.
    """

    def __init__(self, stage_monitor: StageMonitor, op: str, call_seconds: float, seconds_for_size: float) -> None:
        self._stage_monitor = stage_monitor
        self._op = op
        self._call_seconds = call_seconds
        usual_seconds = min(SECONDS_FOR_OWN_WORK, max(call_seconds, _FEWEST_SECONDS_FOR_OWN_WORK))
        self._seconds_for_own_work = usual_seconds + seconds_for_size
        self._has_job_called_kernel = False
        self._stage = ProcessStage.IDLE
        self._stage_start = time.monotonic()
        self._last_call_seconds = 0.0

    def begin_stage(self, stage: ProcessStage, time_limit: float | None = None) -> None:
        now = time.monotonic()
        if self._stage in _KERNEL_STAGES + _REFERENCE_STAGES and self._stage is not ProcessStage.COMPILING:
            self._last_call_seconds = now - self._stage_start
        self._stage = stage
        self._stage_start = now
        if stage in _KERNEL_STAGES:
            self._has_job_called_kernel = True
            _this_process.ops_whose_kernel_has_run.add(self._op)
        _this_process.has_reference_run |= stage in _REFERENCE_STAGES
        if stage is ProcessStage.OPTRACE_WORK:
            self._begin_own_work()
        elif stage is ProcessStage.RUNNING_REFERENCE and self._has_job_called_kernel:
            self._stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK, self._call_seconds)
        elif stage in (ProcessStage.IMPORTING_USER_MODULES, ProcessStage.COMPILING):
            # These stages keep their usual, long limits.
            self._stage_monitor.begin_stage(stage)
        else:
            self._stage_monitor.begin_stage(stage, self._call_seconds)

    def _begin_own_work(self) -> None:
        seconds = self._seconds_for_own_work + _TIMES_THE_LAST_CALL * self._last_call_seconds
        if self._op not in _this_process.ops_whose_kernel_has_run:
            seconds += _SECONDS_TO_START_DEVICE
        if _this_process.ops_whose_kernel_has_run:
            self._stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK, seconds)
        elif _this_process.has_reference_run:
            self._stage_monitor.begin_stage(ProcessStage.RUNNING_REFERENCE, seconds)
        else:
            self._stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK)

    def find_spec(self, *_: Any) -> None:
        """Restart the time limit for optrace's own work. Python calls this for each new import, which may be slow."""
        if self._stage is ProcessStage.OPTRACE_WORK:
            self._begin_own_work()

    def report_possible_damage(self) -> None:
        self._stage_monitor.report_possible_damage()

    def report_device_fault(self, message: str) -> None:
        self._stage_monitor.report_device_fault(message)
