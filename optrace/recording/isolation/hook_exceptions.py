"""Making sure that a signal handler's exception reaches the program, even if it is raised inside a hook.

A hook is Python code of optrace's that a framework calls from C++ for each op. Without a hook, no signal handler would
run in the middle of that C++ code. The C++ code may drop an exception or replace it: PyTorch takes any `TypeError` in
`x += y` to mean that it should try `x + y`. So a trace function (see `sys.settrace`) follows the exception. If the
exception does not arrive in the Python code that called the framework, it is raised again there.
"""

import sys
from types import FrameType
from typing import Any

# The modules and packages whose code counts as a hook. Each hook is added when it is loaded. The first two entries are
# not hooks, but C code calls them too. PyTorch calls the first before each call of a hook, and the garbage collector
# may call the finalisers of the second at any time.
hook_module_names = {"torch._library.simple_registry", "optrace.store"}


def make_sure_program_gets(error: BaseException, frame: FrameType | None) -> None:
    """Start to follow an exception that is about to be raised in `frame`.

    This does nothing outside a hook, or if a trace function is already set, as it is by a debugger.
    """
    hook_frame = _find_hook_entry(frame)
    if hook_frame is not None and sys.gettrace() is None:
        hook_frame.f_trace = _ExceptionFollower(error).trace_hook
        sys.settrace(lambda *_: None)  # this turns tracing on, only for the frames that have an `f_trace`


def _find_hook_entry(frame: FrameType | None) -> FrameType | None:
    """Return the innermost frame in which a framework has called a hook."""
    while frame is not None and frame.f_back is not None:
        if _is_in_hook(frame) and not _is_in_hook(frame.f_back):
            return frame
        frame = frame.f_back
    return None


def _is_in_hook(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(tuple(hook_module_names))


class _ExceptionFollower:
    """The trace functions for one exception: first for the hook's frame, and then for the frame of its caller."""

    def __init__(self, error: BaseException) -> None:
        self._error = error
        # This stays false if the program catches the exception inside a function that the hook has called.
        self._has_reached_hook = False

    def trace_hook(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Watch the hook's frame. If the exception leaves that frame, go on to watch the caller's frame."""
        if event == "exception":
            self._has_reached_hook = self._is_followed(argument)
        elif event == "return" and self._has_reached_hook and frame.f_back is not None:
            frame.f_back.f_trace = self._trace_caller
            frame.f_back.f_trace_opcodes = True
        elif event == "return":
            sys.settrace(None)
        return self.trace_hook

    def _trace_caller(self, frame: FrameType, event: str, argument: Any) -> None:
        """Stop tracing at the caller's first event, and raise the exception again unless it has arrived there."""
        sys.settrace(None)
        frame.f_trace = None
        frame.f_trace_opcodes = False
        if event != "exception" or not self._is_followed(argument):
            raise self._error

    def _is_followed(self, exception_info: Any) -> bool:
        _, exception, _ = exception_info
        return exception is self._error
