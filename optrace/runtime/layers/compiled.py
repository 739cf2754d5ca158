"""Telling the user which ops and model layers run inside `torch.compile`, where optrace cannot record them.

The report goes to the *session*, which is the state of the running capture. Its summary at exit then names the op.

An op is first reported while the compiler traces it. But a later capture may reuse the compiled code with no new trace.
So each run is noticed too, through the compiler's *guards*, which are the checks that it makes before it reuses
compiled code.

Other code for PyTorch lives in a plugin that is loaded on demand. This code cannot, because the compiler may trace it
before that plugin is loaded.
"""

from types import ModuleType

from optrace.model.op import Op
from optrace.runtime import stack
from optrace.runtime.layers import is_tap_or_only_inside_layers

# The traced code reads an attribute of `_guarded_module` that is named after the op, so a guard reads that attribute on
# each run. The module's `__getattr__` adds the name to `_read_attributes`. It must be a C function such as `set.add`.
# In Python code a signal handler could run, and the guard would swallow any exception that the handler raised.
_read_attributes: set[str] = set()
_guarded_module = ModuleType("optrace_compiled_ops")
vars(_guarded_module)["__getattr__"] = _read_attributes.add

_is_always_nested: dict[str, bool] = {}  # for each traced op, whether all its traces were made inside another op


def report_compiled_op(op_name: str) -> None:
    """Report an op that `torch.compile` is tracing. This adds nothing to the graph."""
    # The test is always true. It is there because the compiler guards only the values that the code uses.
    if getattr(_guarded_module, _attribute_for(op_name)) is None:
        _note_trace(op_name)


def _attribute_for(op_name: str) -> str:
    """Return the name of the attribute that stands for the op. It is in hex, because the compiler refuses a dot."""
    return "op_" + op_name.encode(errors="replace").hex()


def _note_trace(op_name: str) -> None:
    # A call counts as nested only if one of the running ops around it is not a whole layer of the model.
    is_nested = not is_tap_or_only_inside_layers(Op(op_name), stack.innermost_running_op())
    _is_always_nested[op_name] = is_nested and _is_always_nested.get(op_name, True)
    report_runs_of_compiled_ops()


# This is what `torch.compiler.assume_constant_result` does: the compiler calls a function instead of tracing it.
vars(_attribute_for)["_dynamo_marked_constant"] = True
vars(_note_trace)["_dynamo_marked_constant"] = True


def forget_traced_ops() -> None:
    """Stop reporting the ops that were traced so far.

    Call this when their compiled code is being replaced. Its guards will still run and fail, which must not count as a
    run.
    """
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
