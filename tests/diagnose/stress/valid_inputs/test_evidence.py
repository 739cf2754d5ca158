"""Derived calls keep a precondition that every recorded call meets, unless chance can explain that."""

import inspect

import numpy as np
import pytest

import optrace
from stress_support import calls_made, normal, stress, stress_rows, write_kernel
from support import write

FAMILIES = "sizes,values,layout"


def permutation(length, seed=0):
    return np.random.default_rng(seed).permutation(length)


def unit_rows(*shape, dtype=np.float32):
    x = normal(*shape)
    return (x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(dtype)


def test_a_permutation_stays_one_of_all_the_rows():
    def unpermute(x, order):
        return x[np.argsort(order)]

    calls = calls_made(unpermute, normal(12, 20), permutation(12), only=FAMILIES)
    assert all(sorted(order) == list(range(len(x))) for x, order in calls)
    assert max(len(x) for x, _ in calls) > 1000


def test_each_row_of_a_batch_of_permutations_stays_one():
    def reorder(x, orders):
        return np.take_along_axis(x, orders, -1)

    calls = calls_made(reorder, normal(3, 10), np.stack([permutation(10, seed) for seed in range(3)]), only=FAMILIES)
    assert all(sorted(order) == list(range(x.shape[1])) for x, orders in calls for order in orders)
    assert len({x.shape for x, _ in calls}) > 10


def take_rows(table, indices):
    return table[indices]


def take_distinct_rows(table, indices):
    """Store each row of the table where it is wanted, which leaves a gap if it is wanted twice."""
    wanted, places = np.unique(indices, return_index=True)
    rows = np.zeros((len(indices), table.shape[1]), table.dtype)
    rows[places] = table[wanted]
    return rows


def test_indices_do_not_repeat_if_chance_cannot_explain_that_none_did():
    assert stress(take_rows, take_distinct_rows, normal(100, 3), permutation(100)[:80], only=FAMILIES)


@pytest.mark.parametrize("indices", [permutation(100)[:16], np.arange(100)], ids=["few", "in order"])
def test_indices_repeat_if_chance_or_a_plain_order_explains_that_none_did(indices):
    assert stress(take_rows, take_distinct_rows, normal(120, 3), indices, only="values").status == "fail"


def test_one_other_call_without_the_property_shows_that_it_is_no_precondition():
    with optrace.capture(2):
        optrace.op(take_rows)(normal(100, 3), permutation(100)[:80])
        optrace.op(take_rows)(np.zeros((4, 1), np.float32), np.array([2, 2]))
    write_kernel(inspect.getsource(take_distinct_rows) + "take_rows = take_distinct_rows")
    write("reference.py", inspect.getsource(take_rows))
    assert "in indices" in stress_rows("--ref", "reference.py", "--only", "values", status=1)["values"]["reason"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_rows_of_norm_1_stay_so(dtype):
    def cosines(queries, keys):
        return queries.astype(np.float32) @ keys.astype(np.float32).T

    calls = calls_made(cosines, unit_rows(4, 16, dtype=dtype), unit_rows(6, 16, dtype=dtype), only="values,layout")
    norms = [np.linalg.norm(rows.astype(float), axis=-1) for call in calls for rows in call]
    np.testing.assert_allclose(np.concatenate(norms), 1, atol=2e-3)


def test_random_weights_whose_norms_are_only_near_1_are_not_bound_to_it():
    calls = calls_made(lambda weights: 2 * weights, normal(2, 4096) / 64, only="values")
    assert max(np.abs(weights).max() for (weights,) in calls) > 100


def test_rows_of_norm_1_are_never_empty():
    calls = calls_made(lambda rows: rows @ rows.T, unit_rows(4, 16), only="sizes")
    assert min(rows.shape[1] for (rows,) in calls) == 1
