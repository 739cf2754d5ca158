"""Running a function with every step in float64, whatever floats it asks for.

Many references cast to float32, or start a `lax.scan` with a carry of a fixed dtype. Their plain run on float64 inputs
then has the errors of float32, or raises because two dtypes differ. So the function is traced to a *jaxpr*, which is
JAX's list of the primitive steps (*equations*) that it makes. Those steps then run on float64 values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from optrace.model.protocols import Function

_HALVES = frozenset({"float16", "bfloat16"})
_DEPENDS_ON_DTYPE = ("bitcast_convert_type", "random_bits")
# Each of these primitives only calls the jaxpr in this parameter.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def with_every_step_in_double(function: Function, traced_dtype_of: Callable[[Any], str]) -> Function:
    """Return a function that takes arrays in float64, and makes the steps of `function` in that precision.

    `traced_dtype_of` gives, for each array argument, the dtype for which to find those steps. A cast to 16 bits still
    rounds, unless it is to one of those dtypes.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

        def call_with(tracers: dict[int, Any]) -> Any:
            args, kwargs = jax.tree.unflatten(structure, [tracers.get(*leaf) for leaf in enumerate(leaves)])
            return function(*args, **kwargs)

        traced = {place: jax.ShapeDtypeStruct(array.shape, traced_dtype_of(array)) for place, array in arrays.items()}
        dtype_names = {array.dtype.name for array in traced.values()}
        with jax.enable_x64(not dtype_names.isdisjoint({"float64", "complex128", "int64", "uint64"})):
            jaxpr, result_shapes = jax.make_jaxpr(call_with, return_shape=True)(traced)
        results = _Float64Run(_HALVES & dtype_names).evaluate(jaxpr, *arrays.values())
        return jax.tree.unflatten(jax.tree.structure(result_shapes), results)

    return run


class _Float64Run:
    """Evaluates jaxprs with float64 in place of float32, and in place of the 16-bit dtypes in `widened_halves`."""

    def __init__(self, widened_halves: frozenset[str]) -> None:
        self._widened_halves = widened_halves

    def evaluate(self, jaxpr: ClosedJaxpr | Jaxpr, *inputs: Any) -> list[Any]:
        constants: Sequence[Any] = ()
        if isinstance(jaxpr, ClosedJaxpr):
            jaxpr, constants = jaxpr.jaxpr, jaxpr.consts
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atom: Any) -> Any:
            return jnp.asarray(atom.val if isinstance(atom, Literal) else values[atom], _wide_dtype(atom.aval.dtype))

        for equation in jaxpr.eqns:
            results = self._run_equation(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _run_equation(self, equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.evaluate(params[_CALLS[name]], *inputs)
        if name == "scan":
            return self._scan(params, inputs)
        if name == "while":
            return self._while(params, inputs)
        if name == "cond":
            branches = [partial(self.evaluate, branch) for branch in params["branches"]]
            return list(lax.switch(inputs[0], branches, *inputs[1:]))
        if name.startswith("scatter"):
            scatter = getattr(lax, name.replace("-", "_"))
            return [scatter(*inputs, params["dimension_numbers"], mode=params["mode"])]
        if name in _DEPENDS_ON_DTYPE or any(isinstance(param, ClosedJaxpr | Jaxpr) for param in params.values()):
            raise NotImplementedError(f"the step {name} cannot be made in float64")
        if name != "convert_element_type" or params["new_dtype"].name not in _HALVES - self._widened_halves:
            params = {key: _wide_dtype(param) for key, param in params.items()}
        result = equation.primitive.bind(*inputs, **params)
        return list(result) if equation.primitive.multiple_results else [result]

    def _scan(self, params: dict[str, Any], inputs: list[Any]) -> list[Any]:
        constant_count, carry_count = params["num_consts"], params["num_carry"]
        constants, others = inputs[:constant_count], inputs[constant_count:]

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.evaluate(params["jaxpr"], *constants, *carry, *slices)
            return results[:carry_count], results[carry_count:]

        carry, stacked = lax.scan(step, others[:carry_count], others[carry_count:], params["length"], params["reverse"])
        return [*carry, *stacked]

    def _while(self, params: dict[str, Any], inputs: list[Any]) -> list[Any]:
        test_end = params["cond_nconsts"]
        body_end = test_end + params["body_nconsts"]

        def goes_on(carry: list[Any]) -> Any:
            return self.evaluate(params["cond_jaxpr"], *inputs[:test_end], *carry)[0]

        def step(carry: list[Any]) -> list[Any]:
            return self.evaluate(params["body_jaxpr"], *inputs[test_end:body_end], *carry)

        return list(lax.while_loop(goes_on, step, inputs[body_end:]))


def _wide_dtype(dtype: Any) -> Any:
    """Return the dtype of double precision for a float dtype of 16 bits or more. Return anything else unchanged."""
    if not isinstance(dtype, np.dtype):
        return dtype
    if dtype.name == "complex64":
        return np.dtype("complex128")
    return np.dtype("float64") if dtype.name in ("float32", *_HALVES) else dtype
