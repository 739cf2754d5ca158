"""What a decorated op does with a call while capture is on, if `torch.compile` or `jax.jit` may be tracing the call.

A compiler runs the program's Python code only once, to trace it. So the compiled code must itself send values to
optrace each time that it runs. It always does that for a *tap*: a call of `optrace.tap`, which records one value under
a name. It does that for decorated ops only if the user has given the option `--inside-jit`.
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
    """Return `function(*args, **kwargs)`, which `torch.compile` is tracing.

    With `--inside-jit`, each run of the compiled call will be recorded. Without it, the user is told that the op's
    calls are missing.
    """
    if compiled_sites.records_ops_inside_jit:
        return torch_graphs.add_call(op, function, args, kwargs)
    report_compiled_op(op.name)
    return function(*args, **kwargs)


def call_with_inside_jit(
    dispatcher: Dispatcher, op: Op, function: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType | None
) -> Any:
    """Return `function(*args, **kwargs)`, and record the call. This is used once `--inside-jit` has been given.

    If JAX is only tracing the call, it is recorded each time that the compiled code runs. Otherwise `dispatcher` runs
    and records it now.
    """
    session = stack.current_session()  # the state of the capture that is running in this thread, if there is one
    if session is not None and session.settings.inside_jit and jax_tracing.has_tracers((args, kwargs)):
        return jax_tracing.add_call(op, function, args, kwargs, caller)
    return dispatcher.call(op, function, args, kwargs, caller)


def let_compiled_code_report_calls(inside_jit: bool) -> None:
    """Make compiled code send its taps to optrace from now on, and with `inside_jit` also its decorated ops.

    Call this whenever a capture starts.
    """
    starts_sending_ops = inside_jit and not compiled_sites.records_ops_inside_jit
    jax_tracing.keep_calls_out_of_jax_exports()
    jax_tracing.trace_again_if_needed(for_ops=starts_sending_ops)
    if starts_sending_ops:
        compiled_sites.records_ops_inside_jit = True  # `torch.compile` notices this, and traces the ops again.
        # Tell the user about the ops that older compiled code has run unrecorded. No more such runs will follow.
        report_runs_of_compiled_ops()
        forget_traced_ops()
