"""What capture keeps of a tensor that has `Arg(rows=...)`."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest

import optrace
from optrace import Arg
from paged_support import PAGE, first_argument_has_rows, make_pool, paged_attend, paged_write, queries
from support import record


def kept(case, name="pool", tensors=None):
    """Return the indices of the rows that the case keeps of a tensor, and their values."""
    tensor = (tensors or case.record.tensors)[name]
    return list(tensor.touched_rows), case.read_tensor(name, tensor)


def pool_sum(rows):
    return optrace.op(args={"pool": Arg(rows=rows)})(lambda pool: pool[3].sum())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (np.array([[9, 3], [3, 20]], np.int32), [3, 9, 20]),
        (np.array([3, 200], np.uint8), [3, 63]),
        ([3, -1], [0, 3, 63]),
        ([3, -2, -1000], [0, 3, 62]),
        ([[3], [], [5, np.int64(7)], np.array([9])], [3, 5, 7, 9]),
        (3, [3]),
        (range(2, 5), [2, 3, 4]),
        (slice(2, 5), [2, 3, 4]),
        ({5, 3}, [3, 5]),
        (np.arange(64) == 3, [3]),
        ([], []),
    ],
)
def test_only_the_rows_that_the_indices_can_mean_are_kept(given, expected):
    pool = make_pool()
    case = record(pool_sum(given), pool)
    indices, values = kept(case)
    assert indices == expected
    assert np.array_equal(values, pool[expected])
    assert (case.record.tensors["pool"].shape, case.record.format) == (pool.shape, 2)


def test_a_pool_of_which_every_row_is_named_is_an_ordinary_tensor():
    case = record(pool_sum(range(64)), make_pool())
    assert (case.record.tensors["pool"].rows, case.record.format) == (None, 1)


def test_indices_that_are_no_integers_are_reported_and_keep_no_rows(capsys):
    assert not record(pool_sum(np.array([3.0])), make_pool()).record.tensors["pool"].has_values
    assert "Arg(rows=...) takes integers, not float64" in capsys.readouterr().err


def test_the_other_rows_are_never_read():
    """The pool would take a terabyte if its broadcast rows were copied, hashed or compared."""
    pool = np.broadcast_to(make_pool(1), (2**33, PAGE, 8))
    case = record(paged_attend, queries(), pool, np.array([[5], [2**32]]))
    assert kept(case)[0] == [5, 2**32]


@pytest.mark.parametrize(("mode", "cases"), [(1, 1), (2, 3)])
def test_a_new_table_makes_no_new_signature(mode, cases):
    with optrace.capture(mode):
        for first in (1, 2, 3, 1):
            paged_attend(queries(), make_pool(), np.array([[first], [9]]))
    loaded = optrace.load("gen_case")
    assert len(loaded) == cases
    assert len({case.signature for case in loaded}) == 1


def test_a_change_in_other_rows_makes_no_new_case():
    pool = make_pool()
    with optrace.capture(2):
        for _ in range(3):
            paged_attend(queries(), pool, np.array([[1], [9]]))
            pool[5] += 1
    assert len(optrace.load("gen_case")) == 1


@pytest.mark.parametrize("mode", [1, 2, 3])
def test_the_table_is_not_kept_alive(mode):
    table = np.array([[1], [9]])
    with optrace.capture(mode):
        paged_attend(queries(), make_pool(), table)
        reference = weakref.ref(table)
        del table
        gc.collect()
        assert reference() is None


def test_a_write_keeps_its_pages_before_and_after():
    pool, before = make_pool(), make_pool()
    case = record(paged_write, pool, np.array([9, 42]), queries())
    assert np.array_equal(kept(case)[1], before[[2, 10]])
    assert np.array_equal(kept(case, tensors=case.record.outputs)[1], pool[[2, 10]])


def test_the_rows_are_those_that_the_table_named_before_the_call():
    def pop(pool, table):
        pool[table] = 0
        table += 1

    case = record(first_argument_has_rows(pop), make_pool(), np.array([7]))
    indices, after = kept(case, tensors=case.record.outputs)
    assert indices == [7] and not after.any()


def test_views_and_copies_of_a_pool_among_the_results_keep_only_its_rows():
    def update(pool, table):
        pool[table] += 1
        return pool, pool.reshape(64, -1), pool.copy(), pool[7], pool.reshape(-1)

    case = record(first_argument_has_rows(update), make_pool(), [7])
    outputs = case.record.outputs
    assert [outputs[name].touched_rows for name in ("pool", "result[1]", "result[2]")] == [(7,)] * 3
    assert outputs["result[3]"].has_values and not outputs["result[4]"].has_values


def test_a_result_that_has_the_pools_shape_by_chance_is_kept_whole():
    case = record(first_argument_has_rows(lambda pool, table: pool[table]), make_pool(), np.arange(64) % 3)
    assert case.record.outputs["result"].rows is None


@pytest.mark.parametrize(("of_v", "expected"), [(Arg(rows=[5]), (3, 5)), (Arg(), None)])
def test_a_pool_that_is_passed_twice_keeps_what_either_use_needs(of_v, expected):
    pool = make_pool()
    case = record(optrace.op(args={"k": Arg(rows=[3]), "v": of_v})(lambda k, v: k[3] + v[5]), pool, pool)
    assert case.record.tensors["k"].touched_rows == expected


def test_indices_are_withheld_with_the_values_of_the_table(monkeypatch):
    monkeypatch.setenv("GEN_CASE_DUMP_DATA", "0")
    case = record(paged_attend, queries(), make_pool(), np.array([[37], [41]]))
    assert "37,41" not in Path(case.path).read_text()
    assert optrace.check(case, paged_attend, ref=paged_attend).passed


def test_arguments_have_the_full_shape_with_nan_in_the_other_rows():
    pool = make_pool()
    (_, rebuilt, _), _ = record(paged_attend, queries(), pool, np.array([[1], [9]])).arguments()
    assert rebuilt.shape == pool.shape
    assert np.array_equal(rebuilt[[1, 9]], pool[[1, 9]])
    assert np.isnan(np.delete(rebuilt, [1, 9], 0)).all()
