"""Ten kernels, each with one bug. Setting FIXED mends them all."""

import ctypes

import numpy as np
from numpy.lib.stride_tricks import as_strided

FIXED = False


def row_sum(x):
    """Tail: after the first tile, only whole tiles are added."""
    width = x.shape[1]
    end = width if FIXED else max(32, width - width % 32)
    return sum(x[:, start : start + 32].sum(1) for start in range(0, end, 32))


def scale(x, factor):
    """Stride: memory is read as if it were row-major."""
    return (x.ravel("C" if FIXED else "K") * factor).reshape(x.shape)


def negate(x):
    """Overflow: the flat index is 16 bits wide."""
    index = np.arange(x.size).astype(np.int64 if FIXED else np.uint16)
    return -x.ravel()[index].reshape(x.shape)


def add_bias(x, bias):
    """Broadcast: the axis is guessed from its length, which goes wrong for a square."""
    return x + (bias[:, None] if len(bias) == len(x) and not FIXED else bias)


def row_max(x):
    """Crash: a wide row takes a path whose workspace was never allocated."""
    row = np.empty(x.shape[1], x.dtype)
    workspace = row.ctypes.data if FIXED or row.size <= 256 else None
    ctypes.memset(workspace, 0, row.nbytes)
    return x.max(1)


def double(x, out):
    """Overrun: the last vector of 8 is stored whole."""
    length = x.size if FIXED else -(-x.size // 8) * 8
    as_strided(out, (length,))[:] = np.resize(2 * x, length)


def softmax(x):
    """Value: the maximum is not subtracted, so one large score overflows."""
    with np.errstate(all="ignore"):
        weights = np.exp(x - x.max(-1, keepdims=True) if FIXED else x)
        return weights / weights.sum(-1, keepdims=True)


def move(target, source):
    """Aliasing: tiles are copied forwards, over what is yet to be read."""
    source = source.copy() if FIXED else source
    for start in range(0, len(source), 64):
        target[start : start + 64] = source[start : start + 64]


def matmul(a, b):
    """Split: a long inner axis is summed in two halves, and an odd one loses its last step."""
    depth = len(b)
    if depth <= 64:
        return a @ b
    half = depth // 2
    end = depth if FIXED else 2 * half
    return a[:, :half] @ b[:half] + a[:, half:end] @ b[half:end]


def scatter_add(table, ids, updates):
    """Race: updates to the same row overwrite each other."""
    if FIXED:
        np.add.at(table, ids, updates)
    else:
        table[ids] += updates
