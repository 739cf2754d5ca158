"""How a worker tells the process that started it what it is doing, so that a crash can be traced to its cause."""

import enum
from typing import Protocol


class ProcessStage(enum.IntEnum):
    """What a process is doing. If it dies, its stage tells whether the kernel or something else is at fault."""

    IDLE = 0
    IMPORTING_USER_MODULES = enum.auto()  # the user's modules
    OPTRACE_WORK = enum.auto()  # optrace's own work, before and after a call
    RUNNING_KERNEL = enum.auto()  # the kernel
    # the kernel, on integer inputs that optrace made up and that may be invalid
    RUNNING_KERNEL_ON_GUESSED_INTEGERS = enum.auto()
    COMPILING = enum.auto()  # the first call of a compiled kernel
    KERNEL_BACKWARD = enum.auto()  # the kernel, while it is differentiated
    RUNNING_REFERENCE = enum.auto()  # running the reference
    REFERENCE_BACKWARD = enum.auto()  # the reference, while it is differentiated
    REFERENCE_IN_DOUBLE = enum.auto()  # running the reference in double precision, which it may not support


class StageMonitor(Protocol):
    """The object to which running code reports each stage that it begins."""

    def begin_stage(self, stage: ProcessStage, time_limit: float | None = None) -> None:
        """Report that a stage begins. `time_limit` is the seconds that it may take, in place of the usual timeout."""

    def report_possible_damage(self) -> None:
        """Report that this process may be damaged, so that later cases should run in a new one."""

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
