"""Ops on a paged KV cache in NumPy, and the inputs for them. A pool's first dimension counts its pages."""

import numpy as np

import optrace
from optrace import Arg

PAGE = 4  # tokens
WIDTH = 8


def make_pool(pages=64, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal((pages, PAGE, WIDTH)).astype(dtype)


def sparse_pool(pages, used, dtype=np.float32):
    """Return a pool whose memory is touched only in the `used` pages."""
    pool = np.zeros((pages, PAGE, WIDTH), dtype)
    pool[used] = make_pool(len(used), dtype)
    return pool


def queries(count=2, dtype=np.float32):
    return np.random.default_rng(1).standard_normal((count, WIDTH)).astype(dtype)


def attend(q, pool, table):
    """Return attention over the pages in each row of `table`. An entry of -1 is padding, and is masked."""
    keys = pool[table].reshape(len(table), -1, pool.shape[-1])
    scores = np.where(np.repeat(table >= 0, pool.shape[1], 1), np.einsum("bd,btd->bt", q, keys), -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return np.einsum("bt,btd->bd", weights / weights.sum(1, keepdims=True), keys)


def attend_to_next_page(q, pool, table):
    return attend(q, pool, np.where(table < 0, table, (table + 1) % len(pool)))


def write_cache(pool, slots, new):
    pool[slots // pool.shape[1], slots % pool.shape[1]] = new


def write_cache_and_page_5(pool, slots, new):
    write_cache(pool, slots, new)
    pool[5, 1, 2] = 0


paged_attend = optrace.op(args=lambda q, pool, table: {"pool": Arg(rows=table)})(attend)
paged_write = optrace.op(args=lambda pool, slots, new: {"pool": Arg(rows=slots // PAGE, role="inout")})(write_cache)


def first_argument_has_rows(function):
    """Return `function(pool, table, ...)` as an op that touches only the rows in `table`."""
    return optrace.op(args=lambda pool, table, *_: {"pool": Arg(rows=table)})(function)
