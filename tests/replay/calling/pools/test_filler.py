"""Replaying a call of which only some rows of a pool were recorded."""

import ml_dtypes
import numpy as np
import pytest

import optrace
from optrace import Arg
from paged_support import (
    PAGE,
    attend,
    attend_to_next_page,
    first_argument_has_rows,
    make_pool,
    paged_attend,
    paged_write,
    queries,
    sparse_pool,
    write_cache,
    write_cache_and_page_5,
)
from support import record

TABLE = np.array([[30, 7, 12], [9, -1, -1]], np.int32)
SLOTS = np.array([9, 42])


@pytest.mark.parametrize("mode", [1, 2])
@pytest.mark.parametrize("pages", [64, 2**22])
def test_a_read_of_a_wrong_page_fails(pages, mode):
    case = record(paged_attend, queries(), sparse_pool(pages, [30, 7, 12, 9]), TABLE, mode=mode)
    assert optrace.check(case, attend, ref=attend).passed
    assert optrace.check(case, attend_to_next_page, ref=attend).status == "fail"


def test_the_recording_alone_catches_a_wrong_page_and_the_reason_says_so():
    case = record(paged_attend, queries(), make_pool(), TABLE)
    assert optrace.check(case, attend).passed
    assert "may have read a row of pool that Arg(rows=...) does not name" in (
        optrace.check(case, attend_to_next_page).reason
    )


@pytest.mark.parametrize("reference", [None, write_cache])
@pytest.mark.parametrize("pages", [64, 2**22])
def test_a_write_to_another_page_fails(pages, reference):
    case = record(paged_write, sparse_pool(pages, [2, 10]), SLOTS, queries())
    assert optrace.check(case, write_cache, ref=reference).passed
    verdict = optrace.check(case, write_cache_and_page_5, ref=reference)
    assert (verdict.status, verdict.reason) == ("fail", "wrote to row 5 of pool, which Arg(rows=...) does not name")


def test_a_wrong_write_within_the_pages_says_how_rows_are_counted():
    case = record(paged_write, make_pool(), SLOTS, queries())
    verdict = optrace.check(case, lambda pool, slots, new: write_cache(pool, slots + 1, new))
    assert verdict.status == "fail" and "the first index counts only the rows 2, 10" in verdict.reason
    assert optrace.check(case, lambda pool, slots, new: None).status == "fail"


def test_adding_to_another_row_is_seen_although_nan_stays_nan():
    def add_to_row_5(pool, slots, new):
        write_cache(pool, slots, new)
        with np.errstate(invalid="ignore"):
            pool[5] += 1

    assert "row 5" in optrace.check(record(paged_write, make_pool(), SLOTS, queries()), add_to_row_5).reason


def test_copying_one_other_row_onto_another_is_seen():
    def copy_row_6(pool, slots, new):
        write_cache(pool, slots, new)
        pool[5] = pool[6]

    assert "row 5" in optrace.check(record(paged_write, make_pool(), SLOTS, queries()), copy_row_6).reason


def test_a_buffer_that_is_only_written_keeps_the_rest_of_its_pages():
    op = optrace.op(args=lambda pool, slots, new: {"pool": Arg(rows=slots // PAGE, role="out")})(write_cache)
    assert optrace.check(record(op, make_pool(), SLOTS, queries()), write_cache).passed


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, bool, ">f4", np.complex64, ml_dtypes.float8_e4m3fn])
def test_pools_of_other_dtypes(dtype):
    def copy_page(pool, table):
        pool[table[0]] = pool[table[1]]

    case = record(first_argument_has_rows(copy_page), (make_pool().clip(0) * 9).astype(dtype), np.array([3, 9]))
    assert optrace.check(case, copy_page).passed
    assert optrace.check(case, lambda pool, table: copy_page(pool, np.array([3, 10]))).status == "fail"
    assert "row 4" in optrace.check(case, lambda pool, table: copy_page(pool, np.array([4, 9]))).reason


def keys_and_values(layout):
    """Return two views of one pool."""
    both = np.stack([make_pool(seed=0), make_pool(seed=1)])
    if layout == "interleaved":
        both = np.ascontiguousarray(both.swapaxes(0, 1)).swapaxes(0, 1)
    if layout == "pages innermost":
        both = np.asfortranarray(both)
    return (both[0, ::-1], both[1, ::-1]) if layout == "reversed" else (both[0], both[1])


@pytest.mark.parametrize("layout", ["halves", "interleaved", "pages innermost", "reversed"])
def test_views_of_one_pool(layout):
    def move(k, v, table):
        v[table] = k[table] * 2

    def move_and_clear(k, v, table):
        move(k, v, table)
        v[20, 1, 1] = 0

    op = optrace.op(args=lambda k, v, table: {"k": Arg(rows=table, role="inout"), "v": Arg(rows=table)})(move)
    case = record(op, *keys_and_values(layout), np.array([3, 9]))
    assert optrace.check(case, move).passed
    assert optrace.check(case, move, ref=move).passed
    assert optrace.check(case, lambda k, v, table: move(v, k, table)).status == "fail"
    assert optrace.check(case, move_and_clear).reason.startswith("wrote to row 20 of v")


def test_a_reference_may_read_all_rows_and_mask_them():
    def masked_sum(pool, table):
        return (pool * np.isin(np.arange(len(pool)), table)[:, None, None]).sum(0)

    case = record(first_argument_has_rows(lambda pool, table: pool[table].sum(0)), make_pool(), np.array([3, 9]))
    assert optrace.check(case, lambda pool, table: pool[table].sum(0), ref=masked_sum).passed


def test_a_kernel_and_a_reference_that_read_the_same_unnamed_row_do_not_agree():
    case = record(paged_attend, queries(), make_pool(), TABLE)
    assert optrace.check(case, attend_to_next_page, ref=attend_to_next_page).status == "fail"


def test_a_reference_that_writes_another_row_gives_no_verdict():
    verdict = optrace.check(record(paged_write, make_pool(), SLOTS, queries()), write_cache, ref=write_cache_and_page_5)
    assert verdict.status == "skipped" and "wrote to row 5" in verdict.reason


def test_a_wrong_guess_of_the_rows_is_no_failure():
    def far_away(pool, table):
        return pool[table + 1000]

    op = optrace.op(args=lambda pool, table: {"pool": Arg(rows=table + 1000)})(far_away)
    verdict = optrace.check(record(op, sparse_pool(2**22, []), np.array([3]), mode=1), far_away, ref=far_away)
    assert verdict.status == "skipped" and "capture it with GEN_CASE=2" in verdict.reason


def test_rounding_is_judged_in_float64_without_a_wide_copy_of_the_pool():
    """In float64 this pool has 32 GiB, more than a test machine has."""
    shapes_in_double = []

    def reference(q, pool, table):
        if pool.dtype == np.float64:
            shapes_in_double.append(pool.shape)
        return attend(q, pool, table)

    rows = make_pool(1, np.float16)
    pool = np.broadcast_to(rows, (2**27, *rows.shape[1:]))
    case = record(paged_attend, queries(dtype=np.float16), pool, TABLE)
    verdict = optrace.check(case, lambda q, pool, table: attend(q, pool, table) * np.float16(1.1), ref=reference)
    assert verdict.status == "fail"
    assert set(shapes_in_double) == {pool.shape}
