"""What a child process is doing, and its deadline for that work, kept in memory that its parent can read.

The parent enforces the deadline. A timer in the child would not do, because a kernel can change any signal handler.

A *stage* is one kind of work, such as importing or running the kernel. A *batch* is the list of cases that the child
was sent. A *device fault* is an error, such as an illegal memory access on a GPU, after which the device is unusable.
"""

import math
import os
from ctypes import c_char
from multiprocessing.sharedctypes import RawArray
from time import monotonic

from optrace.replay.monitor import ProcessStage
from optrace.replay.options import ReplayOptions

POLL_SECONDS = 0.05  # how often a waiting parent looks at the deadline
_EXTRA_SECONDS = 900  # added to the timeout for compiling, and for building and judging a large case
_LONGEST_FAULT_MESSAGE = 300  # bytes
_STAGE_COUNT = len(ProcessStage)


class SharedProgress:
    """A stage, its deadline, and the position of the current case in the child's batch."""

    def __init__(self) -> None:
        # The position and the stage share one number, so that no crash can come between the two writes.
        self._stage_and_deadline = RawArray("d", [0, math.inf])
        self._fault_message = RawArray(c_char, _LONGEST_FAULT_MESSAGE)

    def write(self, position: int, stage: ProcessStage, deadline: float) -> None:
        self._stage_and_deadline[1] = deadline
        self._stage_and_deadline[0] = position * _STAGE_COUNT + stage

    def read(self) -> tuple[int, ProcessStage]:
        position, stage = divmod(int(self._stage_and_deadline[0]), _STAGE_COUNT)
        return position, ProcessStage(stage)

    def write_device_fault(self, message: str) -> None:
        self._fault_message.value = message.encode(errors="replace")[:_LONGEST_FAULT_MESSAGE]

    def read_device_fault(self) -> str:
        """Return the error with which a device faulted, if that is why the child ended. Else the text is empty."""
        message: bytes = self._fault_message.value
        return message.decode(errors="replace")

    def is_overdue(self) -> bool:
        now = monotonic()  # The clock is read first, in case the child moves on to its next stage in between.
        deadline: float = self._stage_and_deadline[1]
        return now > deadline


class ChildMonitor:
    """Writes each stage that a child process begins to `progress`, with a deadline from the user's timeouts."""

    def __init__(self, progress: SharedProgress, options: ReplayOptions) -> None:
        self.position_in_batch = 0  # the index of the current case
        self.is_process_undamaged = True  # It is false once a kernel may have damaged this process.
        self._progress = progress
        self._seconds_by_stage = dict.fromkeys(ProcessStage, options.timeout) | {
            ProcessStage.IDLE: math.inf,
            ProcessStage.IMPORTING_USER_MODULES: options.seconds_to_import,
            ProcessStage.OPTRACE_WORK: options.timeout + _EXTRA_SECONDS,  # building arguments and judging results
            ProcessStage.COMPILING: options.timeout + _EXTRA_SECONDS,
        }

    def begin_stage(self, stage: ProcessStage, time_limit: float | None = None) -> None:
        self._progress.write(self.position_in_batch, stage, monotonic() + (time_limit or self._seconds_by_stage[stage]))

    def report_possible_damage(self) -> None:
        self.is_process_undamaged = False

    def report_device_fault(self, message: str) -> None:
        """End this process at once, as a segfault would on the CPU. An orderly exit could hang in the driver."""
        self._progress.write_device_fault(message or "no message")
        os._exit(1)
