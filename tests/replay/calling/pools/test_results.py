"""Judging results that are pools themselves: the pool that was passed, a view of it, or an updated copy."""

import numpy as np
import pytest

import optrace
from optrace import Arg
from paged_support import first_argument_has_rows, make_pool, sparse_pool
from support import record

TABLE = np.array([3, 9])


def in_place(pool, table):
    pool[table] *= 2
    return pool


def functional(pool, table):
    return in_place(pool.copy(), table)


def loses_other_rows(pool, table):
    result = np.zeros_like(pool)
    result[table] = pool[table] * 2
    return result


def clears_row_20(pool, table):
    result = functional(pool, table)
    result[20, 0, 0] = 0
    return result


@pytest.mark.parametrize("has_reference", [False, True])
@pytest.mark.parametrize("function", [in_place, functional, lambda pool, table: in_place(pool, table).reshape(64, -1)])
def test_a_returned_pool_is_judged_by_its_rows(function, has_reference):
    case = record(first_argument_has_rows(function), make_pool(), TABLE)
    reference = function if has_reference else None
    assert optrace.check(case, function, ref=reference).passed
    assert optrace.check(case, lambda pool, table: function(pool, table[:1]), ref=reference).status == "fail"


@pytest.mark.parametrize("mode", [1, 2])
@pytest.mark.parametrize("kernel", [loses_other_rows, clears_row_20])
def test_a_copy_must_keep_the_other_rows(kernel, mode):
    case = record(first_argument_has_rows(functional), sparse_pool(2**18 + 1, TABLE), TABLE, mode=mode)
    assert optrace.check(case, functional, ref=functional).passed
    verdict = optrace.check(case, kernel, ref=functional)
    assert verdict.status == "fail" and "Arg(rows=...) does not name" in verdict.reason


def test_a_view_that_mixes_the_rows_is_not_compared():
    def flattened(pool, table):
        return pool.reshape(-1)

    verdict = optrace.check(record(first_argument_has_rows(flattened), make_pool(), TABLE), flattened, ref=flattened)
    assert verdict.status == "ran" and "result was not compared" in verdict.reason


def test_a_result_can_name_its_own_rows():
    op = optrace.op(args=lambda pool, table: {"pool": Arg(rows=table), "result": Arg(rows=table)})(loses_other_rows)
    case = record(op, make_pool(), TABLE)
    assert case.record.outputs["result"].touched_rows == (3, 9)
    assert optrace.check(case, loses_other_rows).passed
    assert optrace.check(case, lambda pool, table: loses_other_rows(pool, table[:1])).status == "fail"
