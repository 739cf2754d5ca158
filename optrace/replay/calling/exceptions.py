"""Describing an exception that a kernel or a reference raised: what it says, and which line of the user's led to it."""

import sysconfig
from pathlib import Path
from traceback import FrameSummary, extract_tb, format_exception_only

from optrace.model.errors import OptraceError
from optrace.replay.binding.hidden_packages import explain_hidden_package
from optrace.runtime.names import LIBRARY_FOLDERS

# A compiler's message can be very long, and its cause may be anywhere in it.
_LONGEST_MESSAGE = 20_000
_OPTRACE_FOLDER = Path(__file__).parents[2]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class FunctionRaised(OptraceError):
    """The error for an exception in the user's function.

    `class_and_line` names that exception's class, and the line of the user's code that led to it. `suffix` is appended
    to the message.
    """

    def __init__(self, error: BaseException, suffix: str = "") -> None:
        frame = _users_frame(error)
        line = f" ({frame.filename}:{frame.lineno})" if frame else ""
        message = _message_of(error)
        if error.__cause__ is not None and str(error.__cause__) not in message:
            message += f"; caused by {_message_of(error.__cause__)}"
        # The message also says if the cause is a file of the user's that has the name of an installed package.
        super().__init__(_shorten(message) + line + suffix + explain_hidden_package(error))
        self.class_and_line = type(error).__qualname__ + line


def _message_of(error: BaseException) -> str:
    return "".join(format_exception_only(error)).strip()


def _shorten(message: str) -> str:
    """Keep the start and the end of a message that is too long."""
    if len(message) <= _LONGEST_MESSAGE:
        return message
    half = _LONGEST_MESSAGE // 2
    return f"{message[:half]}\n... {len(message) - 2 * half:,} characters are left out ...\n{message[-half:]}"


def _users_frame(error: BaseException) -> FrameSummary | None:
    """Return the innermost frame outside any library. If all are in libraries, return the last in the kernel's file."""
    frames = [frame for frame in extract_tb(error.__traceback__) if not _is_in_optrace(frame)]
    users_frames = [frame for frame in frames if not _is_in_a_library(frame)]
    if not users_frames:
        users_frames = [frame for frame in frames if frame.filename == frames[0].filename]
    return users_frames[-1] if users_frames else None


def _is_in_optrace(frame: FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(_OPTRACE_FOLDER)


def _is_in_a_library(frame: FrameSummary) -> bool:
    path = Path(frame.filename)
    is_generated = not path.is_absolute()  # such as `<string>`, or the source path that a compiled extension reports
    is_installed = not LIBRARY_FOLDERS.isdisjoint(path.parts)  # It lies in a folder such as `site-packages`.
    return is_generated or is_installed or path.is_relative_to(_STANDARD_LIBRARY)
