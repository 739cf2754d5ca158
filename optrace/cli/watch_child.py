"""Running the user's program as a child process of `optrace watch`.

Signals and the exit status pass through, so that a shell or a job scheduler sees the same behaviour as without optrace.
"""

import atexit
import ctypes
import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from types import FrameType

_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)

_prctl = getattr(ctypes.CDLL(None), "prctl", None)  # Only Linux has it.
_PR_SET_PDEATHSIG = 1


def run_program(arguments: list[str], environ: dict[str, str]) -> int:
    """Run Python with these arguments, and forward signals to it.

    Return its exit status. If a signal killed it, return the negated number of that signal.
    """
    child = subprocess.Popen([sys.executable, *arguments], env=environ, close_fds=False, preexec_fn=_die_with_parent)

    def forward_signal(signal_number: int, _frame: FrameType | None) -> None:
        # A terminal sends the keyboard's signals to all its foreground processes, so the child has those already.
        if not (signal_number in _KEYBOARD_SIGNALS and _is_in_foreground()):
            child.send_signal(signal_number)

    for signal_number in _FORWARDED_SIGNALS:
        signal.signal(signal_number, forward_signal)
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


def exit_by_signal(signal_number: int) -> None:
    """End this process by the signal that ended the program, so that whoever started it sees the same status."""
    atexit._run_exitfuncs()
    sys.stderr.flush()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump of this process would replace the program's.
    with suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(signal_number, signal.SIG_DFL)
    os.kill(os.getpid(), signal_number)
