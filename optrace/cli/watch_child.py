"""Running the watched program as a child process, so that to the outside the two behave like the program alone."""

import atexit
import ctypes
import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from types import FrameType

_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)

_prctl = getattr(ctypes.CDLL(None), "prctl", None)  # Only Linux has it.
_PR_SET_PDEATHSIG = 1


def run_program(arguments: list[str], environ: dict[str, str]) -> int:
    """Run Python with these arguments, and pass signals on to it. Return its exit status, or minus its fatal signal."""
    child = subprocess.Popen([sys.executable, *arguments], env=environ, close_fds=False, preexec_fn=_die_with_parent)

    def pass_on(number: int, _frame: FrameType | None) -> None:
        if not (number in _FROM_KEYBOARD and _is_in_foreground()):  # The terminal sends those to the child too.
            child.send_signal(number)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    return child.wait()


def _die_with_parent() -> None:
    """Ask the system to kill this process if its parent ends first, as after `kill -9` of the command."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _is_in_foreground() -> bool:
    """Return whether this process is in the group to which its terminal sends the signals of the keyboard."""
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def end_like(number: int) -> None:
    """End this process by the signal that ended the program, so that whoever started it sees the same status."""
    atexit._run_exitfuncs()
    sys.stderr.flush()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump of this process would replace the program's.
    with suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
