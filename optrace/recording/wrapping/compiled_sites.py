"""Recording the calls that code from `jax.jit` or `torch.compile` makes.

Those are the calls of `optrace.tap`, which records one value under a name. If the user has given `--inside-jit`, they
are also the calls of decorated ops.

A compiler runs the program's Python code only once, to trace it. A *site* is a place in the traced code that calls an
op. optrace adds an operation there, which sends the call's values to a `CompiledSite` each time that the compiled code
runs. So such a call is recorded after it has run, and not before.

A session is the state of one running capture. It has the settings, and says which ops the user has selected.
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
    """A stand-in for a Python frame, with the two attributes from which a call's file and line are read."""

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
        """Record one run of the call. `function` stands in for the op, and returns the result that it already gave."""
        # A framework may send the values on a thread of its own. Then use the session of the thread that traced.
        thread = None if get_ident() == self._tracing_thread else self._tracing_thread
        session = stack.block_session.get(stack.surroundings_outside_blocks(thread).session)
        if session is not None and (isinstance(self._op, TapOp) or self._is_op_wanted_by(session)):
            _end_sending_op()
            # The dispatcher calls the function, and writes the call down in the same session.
            Dispatcher(hook_thread=thread).call(self._op, function, args, kwargs, self._caller)

    def _is_op_wanted_by(self, session: Any) -> bool:
        """Return whether the session records this call. If it selects the op but cannot record it, tell the user."""
        selection = session.selection_by_op.get(self._op.name) or session.select_op(self._op)
        if not selection.selected or (
            self._is_nested and not (selection.by_exact_name or session.settings.records_nested_ops)
        ):
            return False
        # Only `optrace watch` sets an interceptor. It must get a call before the call runs, which is impossible here.
        if session.interceptor is not None or not session.settings.inside_jit:
            session.report_missed_calls(f"{self._op.name} inside compiled code")
            return False
        return True


def _end_sending_op() -> None:
    """Mark the operation that is sending the values as done, so that the site's call does not count as nested in it.

    That operation is a PyTorch op named `optrace.send*`. Under `--hook torch`, it is on optrace's stack of running ops.
    """
    running = stack.innermost_running_op()
    if running is not None and running.op is not None and running.op.name.startswith("optrace.send"):
        running.is_done = True
