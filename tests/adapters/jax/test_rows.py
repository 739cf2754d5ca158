"""JAX pools of which a call touches only some rows. An update returns a new array."""

import numpy as np
import pytest

import optrace
from paged_support import first_argument_has_rows, make_pool
from support import record

jax = pytest.importorskip("jax")
jnp = jax.numpy


def update(pool, table, new):
    return pool.at[table].set(new)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("donates", [False, True])
def test_an_updated_pool_keeps_only_its_rows(dtype, donates):
    function = jax.jit(update, donate_argnums=0) if donates else update
    pool = jnp.asarray(make_pool(), dtype)
    case = record(first_argument_has_rows(function), pool, jnp.array([3, 9]), pool[:2])
    assert case.record.outputs["result"].touched_rows == (3, 9)
    assert optrace.check(case, function).passed
    assert optrace.check(case, function, ref=update).passed
    assert "changed row 4" in optrace.check(case, lambda pool, table, new: update(pool, table + 1, new)).reason


def test_an_entry_past_the_end_reads_the_last_row():
    def page_sums(pool, table):
        return pool[table].sum(1)

    case = record(first_argument_has_rows(page_sums), jnp.asarray(make_pool()), jnp.array([3, 1000]))
    assert optrace.check(case, page_sums, ref=page_sums, grad=True).passed
    assert optrace.check(case, lambda pool, table: page_sums(pool, table - np.int32(1))).status == "fail"
