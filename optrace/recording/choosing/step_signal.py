"""`--steps signal`, which records the step after each SIGUSR2. A step is one turn of the program's main loop."""

import signal
import threading
from types import FrameType
from typing import Any


class StepSignal:
    """Listens for SIGUSR2, and tells whether a signal has asked for the current step to be recorded."""

    def __init__(self) -> None:
        self.is_step_requested = False  # whether a signal came during the step before the current one
        self._is_next_step_requested = False
        self._handler: _RequestHandler | None = None

    def listen(self) -> None:
        """Install the handler of SIGUSR2, unless it is installed. The program may have replaced it since the last call.

        This does nothing outside the main thread, where Python allows no handler to be installed. The handler stays
        after capture ends, since a late signal would otherwise kill the program.
        """
        current_handler = signal.getsignal(signal.SIGUSR2)
        is_set = self._handler is not None and current_handler is self._handler
        if not is_set and threading.get_ident() == threading.main_thread().ident:
            self._handler = _RequestHandler(self, current_handler)
            signal.signal(signal.SIGUSR2, self._handler)

    @property
    def is_listening(self) -> bool:
        return self._handler is not None

    def request_next_step(self) -> None:
        self._is_next_step_requested = True

    def begin_step(self) -> None:
        """Start a new step, which is requested if a signal came during the step that has just ended."""
        self.is_step_requested = self._is_next_step_requested
        if self.is_step_requested:
            self._is_next_step_requested = False

    def forget_requests(self) -> None:
        self.is_step_requested = False
        self._is_next_step_requested = False


class _RequestHandler:
    """A signal handler that asks for the next step, and then calls the handler that it has replaced."""

    def __init__(self, step_signal: StepSignal, replaced_handler: Any) -> None:
        self._step_signal = step_signal
        self._replaced_handler = replaced_handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._step_signal.request_next_step()
        if callable(self._replaced_handler):
            self._replaced_handler(number, frame)


step_signal = StepSignal()
