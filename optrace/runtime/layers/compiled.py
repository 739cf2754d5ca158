"""Reporting the ops and layers that run unrecorded inside `torch.compile`.

This cannot be an adapter's job, because the compiler traces these functions, perhaps before any adapter is loaded.

An op is reported while it is traced. A later `capture` block may run the same compiled code with no new trace, so the
compiler's guards also note each run. Guards are the checks that it makes before it reuses compiled code. The report
goes to the current capture's session, which names the op in its summary at exit.
"""

from types import ModuleType

from optrace.model.op import Op
from optrace.runtime import stack
from optrace.runtime.layers import is_tap_or_only_inside_layers

# The traced code reads an attribute of `_guarded_module` that is named after the op, so a guard reads it on each run.
# The reader is a C function: an exception that a signal handler raised in a guard's Python code would be lost.
_read_attributes: set[str] = set()
_guarded_module = ModuleType("optrace_compiled_ops")
vars(_guarded_module)["__getattr__"] = _read_attributes.add

_is_always_nested: dict[str, bool] = {}  # for each traced op, whether each trace was made inside another op


def report_compiled_op(op_name: str) -> None:
    """Report an op that `torch.compile` is tracing. This adds nothing to the graph."""
    if getattr(_guarded_module, _attribute_for(op_name)) is None:  # always true, but only a used value gets a guard
        _note_trace(op_name)


def _attribute_for(op_name: str) -> str:
    """Return an attribute's name that stands for the op. The compiler refuses one with a dot."""
    return "op_" + op_name.encode(errors="replace").hex()


def _note_trace(op_name: str) -> None:
    is_nested = not is_tap_or_only_inside_layers(Op(op_name), stack.innermost_running_op())
    _is_always_nested[op_name] = is_nested and _is_always_nested.get(op_name, True)
    report_runs_of_compiled_ops()


# This is what `torch.compiler.assume_constant_result` does: the compiler calls a function instead of tracing it.
vars(_attribute_for)["_dynamo_marked_constant"] = True
vars(_note_trace)["_dynamo_marked_constant"] = True


def forget_traced_ops() -> None:
    """Stop reporting the ops that were traced so far. Their guards still run, even if the code is not used again."""
    _is_always_nested.clear()


def report_runs_of_compiled_ops() -> None:
    """Tell the current session about the ops that compiled code has run since the last report."""
    session = stack.current_session()
    for op_name, is_nested in list(_is_always_nested.items()):
        attribute = _attribute_for(op_name)
        if attribute in _read_attributes:
            _read_attributes.discard(attribute)
            if session is not None:
                session.note_compiled_op(op_name, "torch.compile", is_nested)
