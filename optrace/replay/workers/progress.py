"""What a child process is doing, kept where its parent can still read it after the child has crashed."""

import signal
from multiprocessing.sharedctypes import RawArray

from optrace.replay.monitor import Stage

_EXTRA_SECONDS_TO_COMPILE = 900


class SharedProgress:
    """A stage, and the position of the current case in the child's batch, in shared memory."""

    def __init__(self) -> None:
        # Both share one integer, so that no crash can come between the two writes.
        self._cell = RawArray("i", 1)

    def write(self, position: int, stage: Stage) -> None:
        self._cell[0] = position * len(Stage) + stage

    def read(self) -> tuple[int, Stage]:
        position, stage = divmod(self._cell[0], len(Stage))
        return position, Stage(stage)


class ChildMonitor:
    """The monitor inside a child process. It publishes each stage, and ends the process if a call takes too long."""

    def __init__(self, progress: SharedProgress, timeout: float) -> None:
        self.position = 0
        self.is_process_trusted = True
        self._progress = progress
        self._timeout = timeout
        self._is_alarm_set = False

    def enter(self, stage: Stage, time_limit: float | None = None) -> None:
        self._progress.write(self.position, stage)
        if stage.runs_user_function:
            extra_seconds = _EXTRA_SECONDS_TO_COMPILE if stage is Stage.COMPILING else 0
            self._set_alarm((time_limit or self._timeout) + extra_seconds)
        elif self._is_alarm_set:
            self._set_alarm(0)

    def distrust_process(self) -> None:
        self.is_process_trusted = False

    def _set_alarm(self, seconds: float) -> None:
        """An alarm that nothing handles ends the process, even one that hangs in C code. Zero cancels the alarm."""
        signal.setitimer(signal.ITIMER_REAL, seconds)
        self._is_alarm_set = seconds > 0
