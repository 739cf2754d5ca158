"""The ops of the stored cases beside this file. Running it recorded them, with format 2."""

import numpy as np

import optrace
from optrace import Arg


@optrace.op(args=lambda pool, table: {"pool": Arg(rows=table)})
def page_sums(pool, table):
    return np.where(table[..., None] < 0, 0, pool[table]).sum(1)


@optrace.op(args=lambda keys, values, pages: {"keys": Arg(rows=pages), "values": Arg(rows=pages, role="inout")})
def copy_pages(keys, values, pages):
    values[pages] = keys[pages]
    return values


@optrace.op(args=lambda pool, pages: {"pool": Arg(rows=pages)})
def doubled(pool, pages):
    result = pool.copy()
    result[pages] *= 2
    return result


if __name__ == "__main__":
    both = np.arange(8000, dtype=np.float32).reshape(1000, 2, 4)
    keys, values = both[:, 0], both[:, 1]
    with optrace.capture(2):
        page_sums(keys, np.array([[7, 900], [3, -1]], np.int32))
        copy_pages(keys, values, [500, 20])
        doubled(keys.copy(), np.array([1, 2]))
    with optrace.capture(1):
        page_sums(keys, np.array([[7, 900]], np.int32))
