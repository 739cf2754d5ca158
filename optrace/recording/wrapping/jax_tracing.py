"""Recording calls under `jax.jit` and JAX's other transformations.

There, a function is called with *tracers*, which stand in for arrays and have no values. So the compiled code is made
to send the real values to the recorder each time that it runs. A *tap* is a use of `optrace.tap`.

JAX keeps compiled code by the function's arguments alone. So code that was traced before capture began would never
send anything, and JAX is then made to trace again. That has to be noticed while capture is off, when no adapter may be
loaded, so this module knows JAX by name.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

from optrace.model.op import Op
from optrace.recording.isolation.imports import call_after_import
from optrace.recording.op_frames import push_unrecorded_op
from optrace.recording.wrapping.compiled_sites import CompiledSite
from optrace.runtime import adapters, stack
from optrace.runtime.layers import TapOp, is_tap_or_only_inside_layers

if TYPE_CHECKING:
    from optrace.model.protocols import TracedCalls

_DEEPEST_TRACER = 8  # A container that nests more deeply may contain itself.

_has_traced_idle_tap = False  # whether compiled code may lack a tap, because it was traced with capture off
_has_added_calls = False


def _adapter() -> TracedCalls:
    return cast("TracedCalls", adapters.load("jax"))


def has_tracers(value: Any, depth_left: int = _DEEPEST_TRACER) -> bool:
    """Return whether the value is a tracer, or a tuple, list, dict or dataclass that contains one."""
    tracer_class = getattr(sys.modules.get("jax.core"), "Tracer", None)
    if tracer_class is None or not depth_left:
        return False
    return isinstance(value, tracer_class) or any(has_tracers(item, depth_left - 1) for item in _items_of(value))


def _items_of(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return value.values()
    return getattr(value, "__dict__", {}).values() if hasattr(type(value), "__dataclass_fields__") else ()


def note_if_traced(value: Any) -> None:
    """Note that compiled code will lack a tap, if the tap has got a tracer while capture is off."""
    global _has_traced_idle_tap
    if has_tracers(value):
        _has_traced_idle_tap = True


def trace_again_if_needed(for_ops: bool) -> None:
    """Make JAX forget its compiled code if that lacks a tap, or with `for_ops`, in any case."""
    global _has_traced_idle_tap
    if (_has_traced_idle_tap or for_ops) and "jax" in adapters.imported_frameworks():
        _has_traced_idle_tap = False
        _adapter().forget_compiled_code()


@cache
def protect_exports() -> None:
    """Make `jax.export` leave out taps and ops, which it would refuse, as soon as the program has imported JAX."""
    call_after_import("jax", _keep_calls_out_of_exports)


def _keep_calls_out_of_exports() -> None:
    with suppress(Exception):  # A failure of optrace's must not reach the program's `import`.
        if "jax" in adapters.imported_frameworks():
            _adapter().keep_calls_out_of_exports()


def add_call(
    op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None
) -> Any:
    """Return `function(*args, **kwargs)`, which is being traced, and have each run of this call recorded."""
    global _has_added_calls
    parent = stack.innermost_running_op()
    if "jax" not in adapters.imported_frameworks() or (parent is not None and parent.is_inside_optrace):
        return function(*args, **kwargs)  # JAX is too old, or the call is optrace's and not the program's.
    file, line = (caller.f_code.co_filename, caller.f_lineno) if caller else ("", 0)
    site = CompiledSite(op, file, line, is_nested=not is_tap_or_only_inside_layers(op, parent))
    result = _call_as_parent(function, args, kwargs)
    _has_added_calls = True
    try:
        _adapter().send_when_run(partial(_record, site), (args, kwargs, result), as_batch=isinstance(op, TapOp))
    except Exception:  # noqa: BLE001 - a failure of optrace's must not reach the program
        if session := stack.current_session():
            session.report_missed_calls(f"{op.name} where traced code runs")
    return result


def _call_as_parent(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the function so that the ops which it calls count as inside another op."""
    frame = push_unrecorded_op(None)
    try:
        frame.is_done = False
        return function(*args, **kwargs)
    finally:
        frame.is_done = True


def _record(site: CompiledSite, values: Any) -> None:
    args, kwargs, result = values
    site.record(lambda *_, **__: result, args, kwargs)


def wait_for_sent_calls() -> None:
    """Wait until compiled code that is still running has sent its calls."""
    if _has_added_calls:
        with suppress(Exception):  # The program gets the error of a failed computation when it uses the result.
            _adapter().wait_for_sent_values()
