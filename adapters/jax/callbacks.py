"""Sending values from code that JAX has compiled to Python, so that calls can be recorded under `jax.jit`.

A *tracer* is the object without values that replaces an array while JAX traces a function. A *primitive* is one of
JAX's basic operations, with a rule for each transformation. The values are sent by the primitive `_send`, which is
defined here. It has no results, and becomes a `jax.debug.callback` when it is compiled.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import jax
from jax._src import debugging
from jax._src.export import _export
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from optrace import Unsupported

# JAX notes the purpose for which it traces each function, such as "jit" or "while_cond". It cannot compile a callback
# in a function whose purpose starts with one of these words.
_PURPOSES_WITHOUT_CALLBACKS = ("reduce", "reduction", "pallas")

_is_exporting = ContextVar("optrace.is_exporting", default=False)
# whether `send_when_run` has been called. JAX's caches may then hold code that depends on `_is_exporting`.
_has_traced_calls = False


def send_when_run(receive: Callable[[Any], None], values: Any, as_batch: bool) -> None:
    """Make the code that is being traced call `receive` each time that it runs.

    `receive` gets `values`, with real arrays in place of the tracers. Under `jax.vmap` it is called once with the whole
    batch if `as_batch` is set, and otherwise once for each item. Raises `Unsupported` if this code cannot call back.
    """
    global _has_traced_calls
    _has_traced_calls = True
    leaves, structure = jax.tree.flatten(values)
    # A tracer that occurs twice is sent once, so that it arrives as one array. Other leaves stay as they are.
    tracers = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)}
    tracer_ids = list(tracers)
    leaf_ids = [id(leaf) for leaf in leaves]
    constants = {id(leaf): leaf for leaf in leaves if id(leaf) not in tracers}

    def receive_arrays(*arrays: Any) -> None:
        leaf_by_id = constants | dict(zip(tracer_ids, arrays, strict=True))
        receive(jax.tree.unflatten(structure, [leaf_by_id[leaf_id] for leaf_id in leaf_ids]))

    purposes = {purpose for tracer in tracers.values() for purpose in _purposes_of_tracing(tracer)}
    if _is_exporting.get() or any(purpose.startswith(_PURPOSES_WITHOUT_CALLBACKS) for purpose in purposes):
        raise Unsupported("this code cannot call back to Python")
    # JAX can keep the order of callbacks only in code that runs on one device. Keeping it in the condition of a `while`
    # loop makes JAX compute a wrong result under `vmap`.
    is_ordered = jax.device_count() == 1 and "while_cond" not in purposes
    _send.bind(*tracers.values(), receive=receive_arrays, as_batch=as_batch, is_ordered=is_ordered)


def _purposes_of_tracing(tracer: Any) -> Iterator[str]:
    """Yield the purpose, such as "jit" or "while_cond", of each function that is being traced around the tracer."""
    trace = tracer._trace
    while trace is not None:
        if hasattr(trace, "frame"):
            yield trace.frame.debug_info.traced_for
        trace = getattr(trace, "parent_trace", None)


def _call_back(*arrays: Any, receive: Callable[..., None], as_batch: bool, is_ordered: bool) -> list[Any]:
    """Run the primitive. It passes the arrays to `receive`, and has no results."""
    jax.debug.callback(receive, *arrays, ordered=is_ordered)
    return []


def _describe_effects(*_: Any, is_ordered: bool, **__: Any) -> tuple[list[Any], set[Any]]:
    """Return the primitive's results, which are none, and its side effect, which keeps compilers from dropping it."""
    return [], {debugging.ordered_debug_effect if is_ordered else debugging.debug_effect}


def _send_batch(arrays: Sequence[Any], batch_axes: Sequence[int | None], **options: Any) -> tuple[list[Any], list[Any]]:
    """Send the values under `jax.vmap`: once with the batch as their first axis, or else once for each item."""
    pairs = list(zip(arrays, batch_axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    items = [slice(None)] if options["as_batch"] else range(size)
    for item in items:
        parts = [array if axis is None else jax.numpy.moveaxis(array, axis, 0)[item] for array, axis in pairs]
        _send.bind(*parts, **options)
    return [], []


_send = Primitive("optrace_send")
_send.multiple_results = True
_send.def_impl(_call_back)
_send.def_effectful_abstract_eval(_describe_effects)
mlir.register_lowering(_send, mlir.lower_fun(_call_back, multiple_results=True))
batching.primitive_batchers[_send] = _send_batch
# Differentiation sends the values and not their derivatives. A transposed function never computes the values.
ad.primitive_jvps[_send] = lambda values, _derivatives, **options: (_send.bind(*values, **options), [])
ad.primitive_transposes[_send] = lambda _gradients, *values, **_options: [None] * len(values)


def keep_calls_out_of_exports() -> None:
    """Patch `jax.export`, so that the code which it exports sends nothing. That code must run without Python."""
    make_exporter = _export._export_internal

    @wraps(make_exporter)
    def make_patched_exporter(*args: Any, **kwargs: Any) -> Any:
        return partial(_export_without_sending, make_exporter(*args, **kwargs))

    _export._export_internal = make_patched_exporter


def _export_without_sending(export: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `export(*args, **kwargs)`, during which no callback is added to traced code.

    JAX's caches are cleared before and after, so that the export shares no traced code with ordinary calls.
    """
    if _has_traced_calls:
        forget_compiled_code()
    token = _is_exporting.set(True)
    try:
        return export(*args, **kwargs)
    finally:
        _is_exporting.reset(token)
        if _has_traced_calls:
            forget_compiled_code()


def wait_for_sent_values() -> None:
    """Wait until compiled code that is still running has passed all its values to their `receive` functions."""
    jax.effects_barrier()


def forget_compiled_code() -> None:
    """Make JAX trace and compile each function again when it is next called."""
    jax.clear_caches()
