"""More kernels in C, on NumPy arrays. Each has the fault in its docstring only if `faulty` is true.

`call_c` calls a function of more_c.c. `dense` returns an array in row-major order, and refuses an unexpected dtype.
"""

import numpy as np

from benchmarks.faulty_kernels.pairs import normal, pair, require
from benchmarks.faulty_kernels.raw_memory import compile_beside, dense, result_and_overrun

call_c = compile_beside(__file__)


@pair(
    "layout",
    reference=lambda table, ids: table[ids],
    friendly=lambda: (normal(100, 32), np.random.randint(0, 100, 16)),
    revealing=lambda op: op(normal(100, 32), np.random.randint(0, 100, (16, 4))[:, 0]),
)
def look_up(table, ids, *, faulty):
    """The table is made contiguous, but the ids are only assumed to be. A column of a batch of tokens is not."""
    require(ids.dtype == np.int64 and ids.flags.aligned and ids.ndim == 1, "the ids must be a vector of int64")
    require(((ids >= 0) & (ids < len(table))).all(), "an id is out of range")
    out = np.empty((len(ids), table.shape[1]), np.float32)
    call_c("look_up", dense(table), ids, 1 if faulty else ids.strides[0] // 8, out, *out.shape)
    return out


def quantised(*shape, zero_point, dtype):
    """Return values as from a calibration that leaves room for outliers."""
    return (zero_point + 16 * normal(*shape)).round().astype(dtype)


@pair(
    "values",
    reference=lambda weights, x: weights.astype(np.int32) @ x.astype(np.int32),
    friendly=lambda: (quantised(32, 64, zero_point=0, dtype=np.int8), quantised(64, zero_point=128, dtype=np.uint8)),
    revealing=lambda op: op(np.full((4, 8), 127, np.int8), np.full(8, 255, np.uint8)),
)
def int8_matvec(weights, x, *, faulty):
    """Products are added in pairs that saturate at 16 bits, as by x86's `vpmaddubsw`.

    https://github.com/pytorch/FBGEMM/issues/199
    """
    require(weights.shape[1:] == x.shape, "the shapes do not fit")
    out = np.empty(len(weights), np.int32)
    call_c("int8_matvec", dense(weights, np.int8), dense(x, np.uint8), out, *weights.shape, faulty)
    return out


@pair(
    "memory",
    reference=lambda x: x.sum(axis=0),
    friendly=lambda: (normal(64, 32),),
    revealing=lambda op: result_and_overrun(np, op, normal(30, 32)),
)
def column_sum(x, *, faulty):
    """The scratch buffer is sized by the rows instead of the columns, so a wide input writes past it."""
    rows, width = x.shape
    scratch = np.empty(rows if faulty else width, np.float64)
    out = np.empty(width, np.float32)
    call_c("column_sum", dense(x), scratch, out, rows, width)
    return out
