"""More kernels in NumPy. Each docstring describes the fault, which the kernel has only if `faulty` is true."""

import numpy as np

from benchmarks.faulty_kernels.pairs import normal, pair

CHUNK = 64


@pair(
    "sizes",
    reference=lambda x: x.cumsum(axis=1),
    friendly=lambda: (normal(8, 128),),
    revealing=lambda op: op(normal(8, 129)),
)
def chunked_cumsum(x, *, faulty):
    """The carry is the previous chunk's own total and not the running one, which is wrong from the third chunk on."""
    out = np.empty(x.shape, x.dtype)
    carry = 0
    for start in range(0, x.shape[1], CHUNK):
        local = x[:, start : start + CHUNK].cumsum(axis=1)
        out[:, start : start + CHUNK] = local + carry
        carry = local[:, -1:] if faulty else local[:, -1:] + carry
    return out


def matmul_of_depth_zero(op):
    out = normal(4, 8)
    op(normal(4, 0), normal(0, 8), out)
    return out


def matmul_into_reference(a, b, out):
    out[...] = a @ b


@pair(
    "sizes",
    reference=matmul_into_reference,
    friendly=lambda: (normal(16, 64), normal(64, 32), normal(16, 32)),
    revealing=matmul_of_depth_zero,
)
def matmul_into(a, b, out, *, faulty):
    """The kernel returns early if an input is empty, but a depth of 0 must still fill `out` with zeros.

    https://github.com/pytorch/pytorch/issues/31421
    """
    if faulty and (a.size == 0 or b.size == 0):
        return
    out[...] = np.einsum("ik,kj->ij", a, b)


@pair(
    "layout",
    reference=lambda matrix, vector: matrix @ vector,
    friendly=lambda: (normal(32, 64), normal(64)),
    revealing=lambda op: op(normal(32, 96)[:, :64], normal(64)),
)
def gemv(matrix, vector, *, faulty):
    """A matrix that is not row-major is taken to be column-major, though it may be neither."""
    if matrix.flags.c_contiguous:
        return np.einsum("ij,j->i", matrix, vector)
    if not faulty:
        matrix = np.asfortranarray(matrix)
    strides = (len(matrix) * matrix.itemsize, matrix.itemsize)
    return vector @ np.lib.stride_tricks.as_strided(matrix, matrix.shape[::-1], strides)


def padded_tokens(padding):
    return np.vstack([normal(11, 64), np.full((5, 64), padding, np.float32)]), 11


@pair(
    "ignored",
    reference=lambda x, tokens: x[:tokens] / np.abs(x[:tokens]).max(initial=1e-12),
    friendly=lambda: padded_tokens(0),
    revealing=lambda op: op(*padded_tokens(np.nan)),
)
def scale_to_unit(x, tokens, *, faulty):
    """The largest magnitude is taken over the whole buffer, including the padding after the real tokens."""
    row_maxima = np.abs(x if faulty else x[:tokens]).max(axis=1, initial=0)
    return x[:tokens] * (1 / row_maxima.max(initial=1e-12))


def sinusoids(tokens, width, base):
    return np.sin(np.arange(tokens)[:, None] * base ** (-np.arange(width) / width))


POSITION_TABLES = {}


@pair(
    "repeat",
    reference=lambda x, base: x + sinusoids(*x.shape, base).astype(x.dtype),
    friendly=lambda: (normal(32, 64), 10000.0),
    revealing=lambda op: [op(normal(32, 64), 10000.0), op(normal(32, 64), 500000.0)],
)
def add_positions(x, base, *, faulty):
    """The table of sinusoids is cached under a key that leaves out `base`."""
    key = x.shape if faulty else (x.shape, base)
    if key not in POSITION_TABLES:
        POSITION_TABLES[key] = sinusoids(*x.shape, base)
    return (x + POSITION_TABLES[key]).astype(x.dtype)
