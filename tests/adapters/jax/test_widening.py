"""A JAX reference gives a result in float64, even if it asks for narrower floats."""

import numpy as np
import pytest

from optrace import check
from support import record

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax


def step(state, decay_and_value):
    state = decay_and_value[0] * state + decay_and_value[1]
    return state, state


def by_scan(decays, values):
    return lax.scan(step, jnp.zeros(64, jnp.bfloat16), (decays, values))[1]


def by_loop(decays, values):
    def goes_on(carry):
        return carry[0] < len(values)

    def write_next(carry):
        row, state, states = carry
        state = lax.cond(row > 0, lambda: decays[row] * state + values[row], lambda: values[0])
        return row + 1, state, states.at[row].set(state)

    empty = jnp.zeros(values.shape, jnp.bfloat16)
    return lax.while_loop(goes_on, jax.checkpoint(write_next), (0, empty[0], empty))[2]


def in_float32(decays, values):
    states = lax.scan(step, jnp.zeros(64), (decays.astype("float32"), values.astype("float32")))[1]
    return states.astype(values.dtype)


@pytest.mark.parametrize("reference", [by_scan, jax.jit(by_loop)], ids=["scan", "while"])
def test_a_loop_whose_carry_has_a_fixed_dtype_gives_the_truth(reference):
    generator = np.random.default_rng(0)
    decays = jnp.asarray(1 - 0.01 * generator.random((400, 64)), jnp.bfloat16)
    case = record(by_scan, decays, jnp.asarray(1 + generator.standard_normal((400, 64)), jnp.bfloat16))
    verdict = check(case, in_float32, ref=reference)
    assert verdict, verdict.reason
    assert "noise_ratio" in verdict.metrics
    assert not check(case, lambda decays, values: in_float32(decays.at[200].set(0), values), ref=reference)


def test_the_errors_of_angles_in_float32_are_no_part_of_the_truth():
    def embed(times):
        frequencies = jnp.exp(-jnp.log(10000.0) * jnp.arange(128, dtype=jnp.float32) / 128)
        return jnp.sin(times[:, None].astype(jnp.float32) * frequencies).astype(times.dtype)

    def by_table(times, base=10000.0):
        return jnp.sin(times[:, None] * jnp.asarray(base ** -(np.arange(128) / 128), jnp.float32))

    case = record(embed, jnp.linspace(999, 1, 16))
    assert check(case, by_table, ref=embed)
    assert not check(case, lambda times: by_table(times, base=10001.0), ref=embed)
