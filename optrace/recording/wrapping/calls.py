"""What a decorated op does with a call while capture is on, if the call may be part of code that is being compiled.

A compiler runs the program's Python only once, to trace it. So the compiled code must itself pass values to the
recorder each time that it runs. It does that for `optrace.tap`, and with `--inside-jit` for decorated ops too.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any

from optrace.model.op import Op
from optrace.recording.dispatcher import Dispatcher
from optrace.recording.wrapping import compiled_sites, jax_tracing, torch_graphs
from optrace.runtime import stack
from optrace.runtime.layers.compiled import forget_traced_ops, report_compiled_op, report_runs_of_compiled_ops


def call_under_torch_compile(op: Op, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Return `function(*args, **kwargs)`. With `--inside-jit` its runs are recorded, and else the op is reported."""
    if compiled_sites.records_ops_inside_jit:
        return torch_graphs.add_call(op, function, args, kwargs)
    report_compiled_op(op.name)
    return function(*args, **kwargs)


def call_with_inside_jit(
    dispatcher: Dispatcher, op: Op, function: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType | None
) -> Any:
    """Return `function(*args, **kwargs)`, and record the call now, or when it runs if JAX is only tracing it."""
    session = stack.current_session()
    if session is not None and session.settings.inside_jit and jax_tracing.has_tracers((args, kwargs)):
        return jax_tracing.add_call(op, function, args, kwargs, caller)
    return dispatcher.call(op, function, args, kwargs, caller)


def let_compiled_code_report_calls(inside_jit: bool) -> None:
    """Make compiled code send its taps from here on, and with `inside_jit` its ops. A session calls this first."""
    starts_sending_ops = inside_jit and not compiled_sites.records_ops_inside_jit
    jax_tracing.protect_exports()
    jax_tracing.trace_again_if_needed(for_ops=starts_sending_ops)
    if starts_sending_ops:
        compiled_sites.records_ops_inside_jit = True  # `torch.compile` notices this, and traces the ops again.
        report_runs_of_compiled_ops()
        forget_traced_ops()
