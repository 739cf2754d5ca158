"""Noticing the decorated ops that run inside code which `torch.compile` or Numba has compiled.

optrace cannot record those calls. So it reports each such op to the session, which is the state of the running capture.
The summary at exit then names the op as missing.
"""

import sys
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

from optrace.recording.isolation.deferring import deferring_signals_and_forks
from optrace.recording.wrapping.jax_tracing import wait_for_sent_calls
from optrace.runtime import stack
from optrace.runtime.layers.compiled import report_compiled_op, report_runs_of_compiled_ops

# The object that `numba.njit` returned for each op that Numba has compiled, by the op's name.
_compiled_by_numba: WeakValueDictionary[str, Any] = WeakValueDictionary()


class NumbaAttribute(str):
    """A string that notices when Numba compiles an op. It is the value of `__numba__` on the op's wrapper.

    `__numba__` names the attribute that has the unwrapped function. Numba tests whether the string is true just before
    it compiles that function, and `__bool__` then notes the op. Numba gives no sign when its compiled code runs, so the
    op is reported in every capture for as long as that code exists.
    """

    def __bool__(self) -> bool:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and str(frame.f_globals.get("__name__")).startswith("numba."):
            # What `numba.njit` returns has the function as `py_func`, and its compiled versions as `overloads`.
            numba_object = frame.f_locals.get("self")
            op = getattr(getattr(numba_object, "py_func", None), "__optrace_op__", None)
            if op is not None and hasattr(numba_object, "overloads"):
                _compiled_by_numba[op.name] = numba_object
            frame = frame.f_back
        return True


def is_being_compiled() -> bool:
    """Return whether `torch.compile` is tracing the caller."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling() is True


def report_if_compiler_looks_up_op(op_name: str, caller: FrameType) -> None:
    """Report an op as missing if `caller` is the function with which `torch.compile` looks up a traced callable."""
    # The compiler's other functions do not count, because they also inspect ops that the traced code never calls.
    if caller.f_code.co_name == "lookup_callable" and caller.f_globals.get("__name__") == "torch._dynamo.trace_rules":
        report_compiled_op(op_name)


@deferring_signals_and_forks
def report_unrecorded_compiled_runs() -> None:
    """Tell the current capture about the ops that compiled code has run since the last report."""
    wait_for_sent_calls()  # JAX runs code in the background, and that code may still be sending calls to record.
    report_runs_of_compiled_ops()
    session = stack.current_session()
    if session is not None:
        for op_name in list(_compiled_by_numba):
            session.note_compiled_op(op_name, "Numba's compiled code", is_nested=False)
