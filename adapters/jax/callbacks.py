"""Sending values from compiled code to Python, so that taps and ops can be recorded under `jax.jit`.

A tracer is the object without values that replaces an array while JAX traces a function.
"""

from collections.abc import Callable
from typing import Any

import jax


def send_when_run(receive: Callable[[Any], None], values: Any, as_batch: bool) -> None:
    """Have `receive` called on each run, with `values` in which real arrays have replaced the tracers.

    Under `jax.vmap` it is called once with the whole batch if `as_batch`, and else for each item.
    """
    leaves, structure = jax.tree.flatten(values)
    # A tracer that occurs twice is sent once, so that it arrives as one array. Other leaves stay as they are.
    tracers = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)}
    tracer_ids = list(tracers)
    leaf_ids = [id(leaf) for leaf in leaves]
    constants = {id(leaf): leaf for leaf in leaves if id(leaf) not in tracers}

    def receive_arrays(*arrays: Any) -> None:
        leaf_by_id = constants | dict(zip(tracer_ids, arrays, strict=True))
        receive(jax.tree.unflatten(structure, [leaf_by_id[leaf_id] for leaf_id in leaf_ids]))

    def send(*arrays: Any) -> tuple[()]:
        # JAX can keep the order of callbacks only in code that runs on one device.
        jax.debug.callback(receive_arrays, *arrays, ordered=jax.device_count() == 1)
        return ()

    sender = _sending_whole_batches(send) if as_batch else send
    sender(*map(jax.lax.stop_gradient, tracers.values()))


def _sending_whole_batches(send: Callable[..., tuple[()]]) -> Callable[..., Any]:
    """Return a version of `send` that `jax.vmap` calls once, on arrays with the batch as their first axis."""
    sender = jax.custom_batching.custom_vmap(send)
    sender.def_vmap(lambda _size, _is_batched, *arrays: (sender(*arrays), ()))
    return sender


def wait_for_sent_values() -> None:
    jax.effects_barrier()


def forget_compiled_code() -> None:
    jax.clear_caches()
