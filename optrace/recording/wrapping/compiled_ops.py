"""Reporting the ops that run unrecorded inside `torch.compile`, or inside Numba's compiled code.

This cannot be an adapter's job, because the compiler traces these functions, perhaps before any adapter is loaded.
An op is reported while it is traced. A later `capture` block may run the same compiled code with no new trace, so the
compiler's guards also note each run. Guards are the checks that it makes before it reuses compiled code.
"""

import sys
from types import FrameType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

from optrace.model.op import Op
from optrace.recording.isolation.uninterrupted import uninterrupted
from optrace.recording.wrapping.jax_tracing import wait_for_sent_calls
from optrace.runtime import stack
from optrace.runtime.layers import counts_as_outermost

# The traced code reads an attribute of `_guarded_module` that is named after the op, so a guard reads it on each run.
# The reader is a C function: an exception that a signal handler raised in a guard's Python code would be lost.
_read_attributes: set[str] = set()
_guarded_module = ModuleType("optrace_compiled_ops")
vars(_guarded_module)["__getattr__"] = _read_attributes.add

_is_always_nested: dict[str, bool] = {}  # for each traced op, whether each trace was made inside another op

_compiled_by_numba: WeakValueDictionary[str, Any] = WeakValueDictionary()  # what `numba.njit` made of each op, by name


class NumbaAttribute(str):
    """The value of a wrapper's `__numba__`. Numba tests its truth, which shows that it will bypass the wrapper.

    Numba does not tell when its compiled code runs. So the op is reported in every capture while that code exists.
    """

    def __bool__(self) -> bool:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and str(frame.f_globals.get("__name__")).startswith("numba."):
            if frame.f_code.co_name == "__init__" and hasattr(frame.f_locals.get("py_func"), "__optrace_op__"):
                _compiled_by_numba[frame.f_locals["py_func"].__optrace_op__.name] = frame.f_locals["self"]
            frame = frame.f_back
        return True


def is_being_compiled() -> bool:
    """Return whether `torch.compile` is tracing the caller."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling() is True


def note_compiled(op_name: str) -> None:
    """Report an op that `torch.compile` is tracing. This adds nothing to the graph."""
    if getattr(_guarded_module, _attribute_for(op_name)) is None:  # always true, but only a used value gets a guard
        _note_trace(op_name)


def note_if_compiler_is_looking(op_name: str, caller: FrameType) -> None:
    """Report an op if `caller` is the compiler, as it looks at an object in the code that it traces."""
    # The compiler's other functions also go through ops that are never called, such as all of those that are patched.
    if caller.f_code.co_name == "lookup_callable" and caller.f_globals.get("__name__") == "torch._dynamo.trace_rules":
        _read_attributes.add(_attribute_for(op_name))
        _note_trace(op_name)


def _attribute_for(op_name: str) -> str:
    """Return an attribute's name that stands for the op. The compiler refuses one with a dot."""
    return "op_" + op_name.encode(errors="replace").hex()


def _note_trace(op_name: str) -> None:
    is_nested = not counts_as_outermost(Op(op_name), stack.running_frame())  # whether it is inside another op
    _is_always_nested[op_name] = is_nested and _is_always_nested.get(op_name, True)
    report_compiled_runs()


# This is what `torch.compiler.assume_constant_result` does: the compiler calls a function instead of tracing it.
vars(_attribute_for)["_dynamo_marked_constant"] = True
vars(_note_trace)["_dynamo_marked_constant"] = True


@uninterrupted  # the program's signal handlers and forks wait for it
def report_compiled_runs() -> None:
    """Tell the current capture about the ops that compiled code has run since the last report."""
    wait_for_sent_calls()  # JAX may still be running code that has taps.
    session = stack.current_session()
    if session is not None:
        for op_name, compiled_function in list(_compiled_by_numba.items()):
            if getattr(compiled_function, "overloads", None):  # Numba compiles a function when it is first called.
                session.note_compiled_op(op_name, "Numba's compiled code", is_nested=False)
    for op_name, is_nested in list(_is_always_nested.items()):
        attribute = _attribute_for(op_name)
        if attribute in _read_attributes:
            _read_attributes.discard(attribute)
            if session is not None:
                session.note_compiled_op(op_name, "torch.compile", is_nested)
