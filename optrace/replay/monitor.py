"""How a worker reports what it is doing, so that a crash can be traced to its cause.

A *worker* is a child process that runs kernels. Its reports go to the process that started it.
"""

import enum
from typing import Protocol


class ProcessStage(enum.IntEnum):
    """What a process is doing. If it dies, its stage tells whether the kernel or something else is at fault."""

    IDLE = 0
    IMPORTING_USER_MODULES = enum.auto()
    OPTRACE_WORK = enum.auto()  # building a call's arguments, or judging its results
    RUNNING_KERNEL = enum.auto()
    # The kernel runs on integer inputs, such as indices, that optrace generated and that may be invalid.
    RUNNING_KERNEL_ON_GUESSED_INTEGERS = enum.auto()
    COMPILING = enum.auto()  # running the kernel under `--compile`, where the first call also compiles it
    KERNEL_BACKWARD = enum.auto()  # running the kernel's forward and backward pass
    RUNNING_REFERENCE = enum.auto()
    REFERENCE_BACKWARD = enum.auto()  # running the reference's forward and backward pass
    REFERENCE_IN_DOUBLE = enum.auto()  # running the reference in double precision, which it may not support


class StageMonitor(Protocol):
    """The object to which running code reports each stage that it begins."""

    def begin_stage(self, stage: ProcessStage, time_limit: float | None = None) -> None:
        """Report that a stage begins. `time_limit` is the seconds that it may take, in place of the usual timeout."""

    def report_possible_damage(self) -> None:
        """Report that this process's memory may be damaged, so that later cases should run in a new process."""

    def report_device_fault(self, message: str) -> None:
        """Report an error after which a device is unusable. In a worker, this ends the process."""


class NoMonitor:
    """The monitor for kernels that run in the caller's own process, where reports are ignored."""

    def begin_stage(self, stage: ProcessStage, time_limit: float | None = None) -> None:
        pass

    def report_possible_damage(self) -> None:
        pass

    def report_device_fault(self, message: str) -> None:
        pass
