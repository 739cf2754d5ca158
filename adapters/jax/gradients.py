"""Running a function under `jax.vjp`, and sending gradients back through it.

optrace calls `differentiate` to check an op's gradients. Arrays are passed in mappings, by name. An *incoming* gradient
is the gradient of an output, with which the backward pass starts. JAX calls it a cotangent.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

Arrays: TypeAlias = Mapping[str, Any]


def differentiate(function: Callable[[Arrays], Arrays], inputs: Arrays) -> tuple[Arrays, Callable[[Arrays], Arrays]]:
    """Call `function` on the inputs under `jax.vjp`. Return its float outputs, and a function for the backward pass.

    That function takes incoming gradients, and returns the gradients of the inputs.
    """

    def float_outputs(tracers: Arrays) -> dict[str, Any]:
        return {name: output for name, output in function(tracers).items() if _is_float_array(output)}

    outputs, pull_back = jax.vjp(float_outputs, dict(inputs))

    def run_backward(incoming: Arrays) -> Arrays:
        cotangents = {name: _cotangent_for(output, incoming.get(name)) for name, output in outputs.items()}
        (gradients,) = pull_back(cotangents)
        return {name: _convert_gradient(gradient, inputs[name]) for name, gradient in gradients.items()}

    return outputs, run_backward


def _is_float_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.inexact)


def _cotangent_for(output: Any, incoming: Any) -> Any:
    return jnp.zeros_like(output) if incoming is None else _convert_gradient(incoming, output)


def _convert_gradient(gradient: Any, array: Any) -> Any:
    """Return a gradient in the dtype of its array, and conjugated if it is complex.

    optrace follows PyTorch's convention for complex gradients, which are the conjugates of JAX's.
    """
    if gradient.dtype != array.dtype:
        gradient = gradient.astype(array.dtype)
    return gradient.conj() if jnp.iscomplexobj(gradient) else gradient
