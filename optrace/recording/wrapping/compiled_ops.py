"""Noticing the decorated ops that run unrecorded in the compiled code of PyTorch or Numba.

They are reported to the session of the current capture, which names them in its summary at exit.
"""

import sys
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

from optrace.recording.isolation.deferring import deferring_signals_and_forks
from optrace.recording.wrapping.jax_tracing import wait_for_sent_calls
from optrace.runtime import stack
from optrace.runtime.layers.compiled import report_compiled_op, report_runs_of_compiled_ops

_compiled_by_numba: WeakValueDictionary[str, Any] = WeakValueDictionary()  # what `numba.njit` made of each op, by name


class NumbaAttribute(str):
    """The value of a wrapper's `__numba__`. Numba tests its truth as it compiles the function without the wrapper.

    Numba does not tell when its compiled code runs. So the op is reported in every capture while that code exists.
    """

    def __bool__(self) -> bool:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and str(frame.f_globals.get("__name__")).startswith("numba."):
            # What `numba.njit` returns has the function as `py_func`, and its compiled versions as `overloads`.
            caller = frame.f_locals.get("self")
            op = getattr(getattr(caller, "py_func", None), "__optrace_op__", None)
            if op is not None and hasattr(caller, "overloads"):
                _compiled_by_numba[op.name] = caller
            frame = frame.f_back
        return True


def is_being_compiled() -> bool:
    """Return whether `torch.compile` is tracing the caller."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling() is True


def note_if_compiler_is_looking(op_name: str, caller: FrameType) -> None:
    """Report an op if `caller` is the compiler, as it looks at an object in the code that it traces."""
    # The compiler's other functions also go through ops that are never called, such as all of those that are patched.
    if caller.f_code.co_name == "lookup_callable" and caller.f_globals.get("__name__") == "torch._dynamo.trace_rules":
        report_compiled_op(op_name)


@deferring_signals_and_forks
def report_unrecorded_compiled_runs() -> None:
    """Tell the current capture about the ops that compiled code has run since the last report."""
    wait_for_sent_calls()  # JAX may still be running code that has taps.
    report_runs_of_compiled_ops()
    session = stack.current_session()
    if session is not None:
        for op_name in list(_compiled_by_numba):
            session.note_compiled_op(op_name, "Numba's compiled code", is_nested=False)
