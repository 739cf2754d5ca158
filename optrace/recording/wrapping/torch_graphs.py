"""Recording calls under `torch.compile`, without making the compiler split its graph.

A *site* is a place in the traced code that calls a decorated op or `optrace.tap`, which records one value under a name.
Each time that the compiled code runs, it sends the real values to that site's `CompiledSite`. A graph can hold only
tensors and constants, so it refers to a site by a string, the site's key.

The compiler traces `add_tap` and `add_call`. It does not trace `_make_tap_site` and `_make_site`: it calls them once,
and takes their results as constants.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from optrace.model.op import Op
from optrace.recording.wrapping.compiled_sites import CompiledSite
from optrace.runtime import adapters, stack
from optrace.runtime.layers import is_tap_or_only_inside_layers, return_unchanged, tap_named

if TYPE_CHECKING:
    from optrace.model.protocols import GraphCalls, GraphCompiling

_RECORDING_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

_sites: dict[str, CompiledSite] = {}  # by key
# The object from optrace's PyTorch adapter that adds the sending of values to a graph. It is set with the first site.
_graph_calls: Any = None


def add_tap(name: str, value: Any) -> None:
    """Make the graph that is being traced record `value` under this name, each time that the graph runs."""
    key = _make_tap_site(name)
    if key:
        _graph_calls.call(key, return_unchanged, (value,), {}, may_write=False)


def add_call(op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return `function(*args, **kwargs)`, which is being traced, and have each run of this call recorded."""
    key = _make_site(op)
    if key:
        return _graph_calls.call(key, function, args, kwargs, may_write=True)
    return function(*args, **kwargs)


def _make_tap_site(name: str) -> str:
    return _make_site(tap_named(name))


def _make_site(op: Op) -> str:
    """Make a site for the call that is being traced, and return its key. Return "" if PyTorch is too old."""
    global _graph_calls
    if "torch" not in adapters.imported_frameworks():
        return ""
    _graph_calls = _graph_calls or cast("GraphCompiling", adapters.load("torch")).graph_calls(_record)
    frames = cast("GraphCalls", _graph_calls).traced_frames()  # outermost first
    callers = [frame for frame in frames if not frame.filename.startswith(_RECORDING_FOLDER)]
    file, line = (callers[-1].filename, callers[-1].lineno or 0) if callers else ("", 0)
    ops_being_traced = sum(frame.filename == __file__ and frame.name == "add_call" for frame in frames)
    # The call is nested if it lies in another traced op. It is also nested if a running op is around it, unless it is a
    # tap or all the running ops are whole layers of the model.
    is_nested = ops_being_traced > 1 or not is_tap_or_only_inside_layers(op, stack.innermost_running_op())
    key = str(len(_sites))
    _sites[key] = CompiledSite(op, file, line, is_nested)
    return key


def _record(key: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Record one run of the site with this key. The compiled code calls this with the real values."""
    _sites[key].record(function, args, kwargs)


# This is what `torch.compiler.assume_constant_result` does, without importing PyTorch.
vars(_make_tap_site)["_dynamo_marked_constant"] = True
vars(_make_site)["_dynamo_marked_constant"] = True
