"""Making sure that a signal handler's exception reaches the program when it is raised under a hook.

A hook is Python code that a framework calls from C++, where no handler would run without capture. The C++ code may
drop an exception or replace it: PyTorch takes any `TypeError` in `x += y` to mean that it should try `x + y`. So the
exception is followed with a trace function, and is raised again in the framework's caller if it does not arrive there.
"""

import sys
from types import FrameType
from typing import Any

# The modules or packages of the hooks that are loaded. Two more count as hooks: the module that PyTorch calls
# before each call of a hook, and the package whose finalisers the garbage collector may call at any time.
hook_module_names = {"torch._library.simple_registry", "optrace.store"}


def follow_out_of_hook(error: BaseException, frame: FrameType | None) -> None:
    """Follow an exception that is about to be raised in `frame`, if a hook is running and no debugger is tracing."""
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
        self._has_reached_hook = False  # it does not if the program catches it inside a custom op

    def trace_hook(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Watch the hook's frame. If the exception leaves it, go on to watch the caller's frame."""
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
