"""Derived calls keep a precondition that every recorded call meets, unless chance can explain that."""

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


def add_rows(table, indices, rows):
    np.add.at(table, indices, rows)


def add_rows_once(table, indices, rows):
    table[indices] += rows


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


def test_indices_do_not_repeat_if_chance_cannot_explain_that_none_did():
    assert stress(add_rows, add_rows_once, normal(100, 3), permutation(100)[:80], normal(80, 3), only=FAMILIES)


@pytest.mark.parametrize("indices", [permutation(100)[:16], np.arange(100)], ids=["few", "in order"])
def test_indices_repeat_if_chance_or_a_plain_order_explains_that_none_did(indices):
    verdict = stress(add_rows, add_rows_once, normal(120, 3), indices, normal(len(indices), 3), only="values")
    assert verdict.status == "fail"


def test_one_other_call_without_the_property_shows_that_it_is_no_precondition():
    with optrace.capture(2):
        optrace.op(add_rows)(normal(100, 3), permutation(100)[:80], normal(80, 3))
        optrace.op(add_rows)(normal(4, 1), np.array([2, 2]), np.zeros((2, 1), np.float32))
    write_kernel("def add_rows(table, indices, rows): table[indices] += rows")
    write("reference.py", "import numpy as np\ndef add_rows(table, indices, rows): np.add.at(table, indices, rows)")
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
