"""Recording calls under `jax.jit` and JAX's other transformations.

JAX calls a transformed function with *tracers*, which stand in for arrays and have no values. So optrace makes the
compiled code send the real values each time that it runs. That is done for decorated ops, and for *taps*: calls of
`optrace.tap`, which records one value under a name.

JAX reuses compiled code whenever a function's arguments are alike. Code that was traced while capture was off sends
nothing, so JAX must trace it again when capture starts. Knowledge of a framework normally lives in its adapter, a
plugin of optrace. But no adapter may be loaded while capture is off, so this module recognises JAX's tracers by itself.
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
from optrace.recording.op_frames import push_unrecorded_frame
from optrace.recording.wrapping.compiled_sites import CompiledSite
from optrace.runtime import adapters, stack
from optrace.runtime.layers import TapOp, is_tap_or_only_inside_layers

if TYPE_CHECKING:
    from optrace.model.protocols import TracedCalls

_MAX_SEARCH_DEPTH = 8  # The search for tracers needs a limit, because a container may contain itself.

_has_skipped_traced_tap = False  # whether compiled code may lack a tap, because it was traced with capture off
_has_added_calls = False  # whether `add_call` has made any compiled code send values


def _adapter() -> TracedCalls:
    return cast("TracedCalls", adapters.load("jax"))


def has_tracers(value: Any, depth_left: int = _MAX_SEARCH_DEPTH) -> bool:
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


def note_skipped_tap(value: Any) -> None:
    """Note that a tap got this value while capture was off. If it has tracers, the compiled code lacks the tap."""
    global _has_skipped_traced_tap
    if has_tracers(value):
        _has_skipped_traced_tap = True


def trace_again_if_needed(for_ops: bool) -> None:
    """Make JAX forget its compiled code, if that code lacks a tap.

    `for_ops` says that decorated ops must be sent from now on. No earlier code does that, so it is then always
    forgotten.
    """
    global _has_skipped_traced_tap
    if (_has_skipped_traced_tap or for_ops) and "jax" in adapters.imported_frameworks():
        _has_skipped_traced_tap = False
        _adapter().forget_compiled_code()


@cache
def keep_calls_out_of_jax_exports() -> None:
    """Arrange that code for `jax.export` sends no values to optrace, since JAX would refuse to export such code."""
    call_after_import("jax", _configure_exports)


def _configure_exports() -> None:
    with suppress(Exception):  # This runs inside the program's `import jax`, which optrace must not break.
        if "jax" in adapters.imported_frameworks():
            _adapter().keep_calls_out_of_exports()


def add_call(
    op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None
) -> Any:
    """Return `function(*args, **kwargs)`, which is being traced, and have each run of this call recorded."""
    global _has_added_calls
    parent = stack.innermost_running_op()
    if "jax" not in adapters.imported_frameworks() or (parent is not None and parent.is_inside_optrace):
        return function(*args, **kwargs)  # JAX is too old for its adapter, or optrace itself has made the call.
    file, line = (caller.f_code.co_filename, caller.f_lineno) if caller else ("", 0)
    # The site stands for this place in the traced code, and records each run. A call inside another op counts as
    # nested, unless it is a tap or the ops around it are all whole layers of the model.
    site = CompiledSite(op, file, line, is_nested=not is_tap_or_only_inside_layers(op, parent))
    result = _call_as_parent(function, args, kwargs)
    _has_added_calls = True
    try:
        # Under `jax.vmap`, a tap is recorded once for the whole batch, and an op once for each item.
        _adapter().send_when_run(partial(_record, site), (args, kwargs, result), as_batch=isinstance(op, TapOp))
    except Exception:  # noqa: BLE001 - a failure inside optrace must not reach the program
        if session := stack.current_session():  # the state of the running capture
            session.report_missed_calls(f"{op.name} where traced code runs")
    return result


def _call_as_parent(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the function so that the ops which it calls count as inside another op."""
    frame = push_unrecorded_frame(None)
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
