"""Naming the ops that run inside `torch.compile`, where no call can be recorded without a break in the graph.

This cannot be an adapter's job, because the compiler traces these functions, perhaps before any adapter is loaded.
An op is reported while it is traced. A later `capture` block may run the same compiled code with no new trace, so the
compiler's guards also leave word of each run. Guards are the checks that it makes before it reuses compiled code.
"""

import sys
from types import ModuleType

from optrace.recording.isolation.uninterrupted import uninterrupted
from optrace.runtime import stack

_ATTRIBUTE_PREFIX = "op "  # tells the names of ops from the attributes that the compiler itself asks a module for

# The traced code reads an attribute of `_guarded_module` that is named after the op, so a guard reads it on each run.
# The reader is a C function: an exception that a signal handler raised in a guard's Python code would be lost.
_read_attributes: set[str] = set()
_guarded_module = ModuleType("optrace_compiled_ops")
vars(_guarded_module)["__getattr__"] = _read_attributes.add

_is_always_nested: dict[str, bool] = {}  # for each traced op, whether each trace was made inside another op


def is_being_compiled() -> bool:
    """Return whether `torch.compile` is tracing the caller."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and bool(compiler.is_dynamo_compiling())


def note_compiled(op_name: str) -> None:
    """Report an op that `torch.compile` is tracing. This adds nothing to the graph."""
    if getattr(_guarded_module, _ATTRIBUTE_PREFIX + op_name) is None:  # always true, but only a used value gets a guard
        _note_trace(op_name)


def _note_trace(op_name: str) -> None:
    is_nested = stack.running_frame() is not None
    _is_always_nested[op_name] = is_nested and _is_always_nested.get(op_name, True)
    report_compiled_runs()


# This is what `torch.compiler.assume_constant_result` does: the compiler calls the function instead of tracing it.
vars(_note_trace)["_dynamo_marked_constant"] = True


@uninterrupted
def report_compiled_runs() -> None:
    """Tell the current session of the ops that compiled code has run since the last report."""
    session = stack.current_session()
    for attribute in list(_read_attributes):
        _read_attributes.discard(attribute)
        op_name = attribute.removeprefix(_ATTRIBUTE_PREFIX)
        if session is not None and op_name in _is_always_nested:
            session.note_compiled_op(op_name, _is_always_nested[op_name])
