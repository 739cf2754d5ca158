"""Gradients in JAX, which are judged if they are insisted on."""

import numpy as np
import pytest

import optrace
from support import record

jax = pytest.importorskip("jax")
jnp = jax.numpy


def gate(x, params):
    return jnp.tanh(x) * params["weight"]


def kernel_with(change=lambda of_x, of_weight, terms: (of_x, of_weight)):
    """Return a kernel for `gate` whose right gradients go through `change`. The weight's is the sum of `terms`."""

    def backward(inputs, incoming):
        x, params = inputs
        tanh, incoming = jnp.tanh(x.astype("float32")), incoming.astype("float32")
        terms = incoming * tanh
        of_x, of_weight = change((incoming * params["weight"] * (1 - tanh**2)).astype(x.dtype), terms.sum(0), terms)
        return of_x, {"weight": of_weight.astype(x.dtype)}

    kernel = jax.custom_vjp(gate)
    kernel.defvjp(lambda *inputs: (gate(*inputs), inputs), backward)
    return kernel


def normal(*shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(len(shape)).standard_normal(shape), dtype)


def gate_case(dtype="float32"):
    return record(gate, normal(24, 40, dtype=dtype), {"weight": normal(40, dtype=dtype)})


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_right_custom_vjp_passes(dtype, compile):
    verdict = optrace.check(gate_case(dtype), kernel_with(), ref=gate, grad=True, compile=compile)
    assert (verdict.status, verdict.notes) == ("pass", [])


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", lambda of_x, of_weight, terms: (of_x * 1.05, of_weight)),
        ("params.weight", lambda of_x, of_weight, terms: (of_x, -of_weight)),
        ("params.weight", lambda of_x, of_weight, terms: (of_x, terms.mean(0))),
    ],
    ids=["input", "parameter", "broadcast"],
)
def test_a_wrong_custom_vjp_fails_and_names_the_input(name, change, compile):
    case = gate_case("bfloat16")
    assert optrace.check(case, kernel_with(change), ref=gate)
    verdict = optrace.check(case, kernel_with(change), ref=gate, grad=True, compile=compile)
    assert verdict.status == "fail" and verdict.reason.startswith(f"the gradient of {name}:")


def test_a_gradient_that_is_wrong_in_one_dtype_fails_only_there():
    kernel = kernel_with(lambda of_x, of_weight, terms: (of_x / 2 if of_x.dtype == "float16" else of_x, of_weight))
    dtypes = ["float32", "float16", "bfloat16"]
    statuses = [optrace.check(gate_case(dtype), kernel, ref=gate, grad=True).status for dtype in dtypes]
    assert statuses == ["pass", "fail", "pass"]


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, params: jax.lax.stop_gradient(gate(x, params)),
        lambda x, params: jnp.asarray(np.tanh(np.asarray(x))) * params["weight"],
        lambda x, params: jax.pure_callback(np.tanh, x, x) * params["weight"],
    ],
)
def test_a_kernel_that_gives_no_gradient_fails(kernel):
    assert optrace.check(gate_case(), kernel, ref=gate, grad=True).status == "fail"


class Table:
    def __init__(self):
        self.rows = normal(9, 4)

    @optrace.op
    def look_up(self, ids):
        return self.rows[ids], ids + 1


def test_integers_and_the_attributes_of_an_object_pass_through():
    def frozen_row(self, ids):
        return self.rows.at[3].set(jax.lax.stop_gradient(self.rows[3]))[ids], ids + 1

    case = record(Table.look_up, Table(), jnp.array([3, 1, 3]))
    assert optrace.check(case, lambda self, ids: (jnp.take(self.rows, ids, 0), ids + 1), ref=Table.look_up, grad=True)
    assert "the gradient of self.rows:" in optrace.check(case, frozen_row, ref=Table.look_up, grad=True).reason


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_jax_kernel_is_judged_against_a_pytorch_reference(dtype):
    torch = pytest.importorskip("torch")

    def square(x):
        return x * x

    x = torch.randn(4, 6, dtype=getattr(torch, dtype), generator=torch.Generator().manual_seed(0), requires_grad=True)
    case, in_jax = record(square, x), optrace.implements("square", framework="jax")
    verdict = optrace.check(case, in_jax(lambda x: jnp.square(x)), ref=square)
    assert (verdict.status, verdict.notes) == ("pass", [])
    assert optrace.check(case, in_jax(lambda x: x * jax.lax.stop_gradient(x)), ref=square).status == "fail"
