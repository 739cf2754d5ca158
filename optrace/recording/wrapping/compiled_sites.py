"""Recording the calls that compiled code makes: those of `optrace.tap`, and with `--inside-jit` those of decorated ops.

A compiler runs the program's Python only once, to trace it. A *site* is a place in the traced code that calls an op.
There, the compiled code is made to send the call's values to the site, each time that it runs. So such a call is
recorded after it has run, and not before.

A session has the settings of the current capture, and says which ops the user has selected.
"""

from collections.abc import Callable
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

from optrace.model.op import Op
from optrace.recording.dispatcher import Dispatcher
from optrace.runtime import stack
from optrace.runtime.layers import TapOp

# Whether any session so far has had `--inside-jit`. Compiled code outlives sessions, so this never turns false again.
records_ops_inside_jit = False


class _SavedCaller(NamedTuple):
    """The two attributes of a Python frame from which the dispatcher reads a call's file and line."""

    f_code: CodeType
    f_lineno: int


class CompiledSite:
    """One call of an op in traced code. `is_nested` says that it lies inside another op."""

    def __init__(self, op: Op, file: str, line: int, is_nested: bool) -> None:
        self._op = op
        self._caller = cast(FrameType, _SavedCaller(compile("", file, "exec"), line))
        self._is_nested = is_nested
        self._tracing_thread = get_ident()

    def record(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Record one run. `function` computes nothing: it returns the result that the compiled code has made."""
        # A framework may send the values on a thread of its own. They count for the thread that traced the code.
        thread = None if get_ident() == self._tracing_thread else self._tracing_thread
        session = stack.block_session.get(stack.surroundings_outside_blocks(thread).session)
        if session is not None and (isinstance(self._op, TapOp) or self._is_op_wanted_by(session)):
            _hide_sending_op()
            Dispatcher(hook_thread=thread).call(self._op, function, args, kwargs, self._caller)

    def _is_op_wanted_by(self, session: Any) -> bool:
        """Return whether the session records this call. One that it wants and cannot take is reported as unseen."""
        selection = session.selection_by_op.get(self._op.name) or session.select_op(self._op)
        if not selection.selected or (
            self._is_nested and not (selection.by_exact_name or session.settings.records_nested_ops)
        ):
            return False
        # An interceptor, which is `optrace watch`, needs the call before it runs.
        if session.interceptor is not None or not session.settings.inside_jit:
            session.report_missed_calls(f"{self._op.name} inside compiled code")
            return False
        return True


def _hide_sending_op() -> None:
    """Keep a call from counting as nested in the op of optrace's that sends its values, which a hook may have seen."""
    frame = stack.innermost_running_op()
    if frame is not None and frame.op is not None and frame.op.name.startswith("optrace.send"):
        frame.is_done = True
