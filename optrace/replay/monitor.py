"""How code that runs a kernel keeps its supervisor informed, so that a crash can be traced to its cause."""

import enum
from typing import Protocol


class Stage(enum.IntEnum):
    """What a process is doing. If it dies, its stage tells whether the kernel or something else is at fault."""

    IDLE = 0
    IMPORTING = enum.auto()  # the user's modules
    PREPARING = enum.auto()  # optrace's own work, before and after a call
    RUNNING = enum.auto()
    RUNNING_ON_GUESSES = enum.auto()  # The kernel has generated integers, which may not be valid for it.
    COMPILING = enum.auto()  # the first call of a compiled kernel
    REFERENCE = enum.auto()
    REFERENCE_IN_DOUBLE = enum.auto()  # The reference has wider floats than it may have been written for.


class Monitor(Protocol):
    """The receiver of a process's reports."""

    def enter(self, stage: Stage, time_limit: float | None = None) -> None:
        """Report that a stage begins. `time_limit` is the seconds that it may take, in place of the usual timeout."""

    def distrust_process(self) -> None:
        """Report that this process may be damaged, so that later cases should run in a new one."""


class NoMonitor:
    """The monitor for kernels that run in the caller's own process, which nobody supervises."""

    def enter(self, stage: Stage, time_limit: float | None = None) -> None:
        pass

    def distrust_process(self) -> None:
        pass
