"""Kernels in NumPy. Each docstring describes the fault, which the kernel has only if `faulty` is true."""

import itertools
import math

import numpy as np

import optrace
from benchmarks.faulty_kernels.pairs import normal, pair, require

TILE = 32


@pair(
    "sizes",
    reference=lambda x: x.sum(axis=1),
    friendly=lambda: (normal(16, 128),),
    revealing=lambda op: op(normal(16, 129)),
)
def row_sum(x, *, faulty):
    """The loop visits only whole tiles, so it drops the columns after the last one."""
    width = x.shape[1]
    end = width - width % TILE if faulty else width
    total = np.zeros(len(x), x.dtype)
    for start in range(0, end, TILE):
        total += x[:, start : start + TILE].sum(axis=1)
    return total


@pair(
    "sizes",
    reference=lambda a, b: a @ b,
    friendly=lambda: (normal(16, 256), normal(256, 32)),
    revealing=lambda op: op(normal(16, 515), normal(515, 32)),
)
def split_k_matmul(a, b, *, faulty):
    """A depth over 512 is split into four parts, whose length is rounded down."""
    depth = a.shape[1]
    if depth <= 512:
        return a @ b
    length = depth // 4 if faulty else math.ceil(depth / 4)
    parts = [slice(number * length, (number + 1) * length) for number in range(4)]
    return sum(a[:, part] @ b[part] for part in parts)


@pair(
    "layout",
    reference=lambda scores, mask: scores + mask,
    friendly=lambda: (normal(16, 64), normal(16, 64)),
    revealing=lambda op: op(normal(16, 64), np.broadcast_to(normal(16, 64)[0], (16, 64))),
)
def add_mask(scores, mask, *, faulty):
    """A row stride of 0 is taken to mean "not given", so a broadcast mask is read as if it had all its rows."""
    row_stride, column_stride = mask.strides
    if faulty and row_stride == 0:
        row_stride = mask.shape[1] * column_stride
    return scores + np.lib.stride_tricks.as_strided(mask, mask.shape, (row_stride, column_stride))


def lerp_reference(start, end, weight, out):
    out[...] = (1 - weight) * start + weight * end


def lerp_into_end(op):
    end = normal(16, 64)
    op(normal(16, 64), end, 0.25, end)
    return end


@pair(
    "layout",
    reference=lerp_reference,
    friendly=lambda: (normal(16, 64), normal(16, 64), 0.25, np.zeros((16, 64), np.float32)),
    revealing=lerp_into_end,
    hints={"out": optrace.Arg(role="out")},
)
def lerp(start, end, weight, out, *, faulty):
    """`out` is written before `end` is read, which is wrong if they are the same array."""
    if not faulty and np.may_share_memory(end, out):
        end = end.copy()
    np.multiply(start, 1 - weight, out=out)
    out += weight * end


def standardise_reference(x, eps):
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + eps)


@pair(
    "values",
    reference=standardise_reference,
    friendly=lambda: (normal(16, 128), 1e-5),
    revealing=lambda op: op(normal(16, 128) + 1000, 1e-5),
)
def standardise(x, eps, *, faulty):
    """The variance is E[x²] - E[x]², which cancels if the mean is large.

    https://github.com/pytorch/pytorch/issues/40302
    """
    width = x.shape[1]
    mean = np.einsum("ij->i", x) / width
    centred = x - mean[:, None]
    if faulty:
        variance = np.einsum("ij,ij->i", x, x) / width - mean * mean
    else:
        variance = np.einsum("ij,ij->i", centred, centred) / width
    return centred * (1 / np.sqrt(variance + eps))[:, None]


def scatter_to_repeated_row(op):
    table = normal(8, 4)
    op(table, np.array([5, 2, 5]), normal(3, 4))
    return table


@pair(
    "values",
    reference=lambda table, indices, updates: np.add.at(table, indices, updates),
    friendly=lambda: (normal(64, 32), np.random.permutation(64)[:16], normal(16, 32)),
    revealing=scatter_to_repeated_row,
)
def scatter_add(table, indices, updates, *, faulty):
    """All rows are read before any is written, as without atomic adds, so a repeated index keeps only one update."""
    if faulty:
        table[indices] += updates
        return
    totals = {index: updates[indices == index].sum(axis=0) for index in np.unique(indices)}
    for index, total in totals.items():
        table[index] += total


def segment_mean_reference(values, offsets):
    segments = [values[start:end] for start, end in itertools.pairwise(offsets)]
    return np.stack([segment.sum(axis=0) / max(len(segment), 1) for segment in segments])


@pair(
    "values",
    reference=segment_mean_reference,
    friendly=lambda: (normal(64, 32), np.array([0, 7, 20, 24, 41, 50, 64])),
    revealing=lambda op: op(normal(64, 32), np.array([0, 7, 7, 64])),
)
def segment_mean(values, offsets, *, faulty):
    """An empty segment gives 0 / 0 instead of zeros. The twin relies on the offsets being sorted.

    https://github.com/pytorch/pytorch/issues/4169
    """
    require(offsets.min() >= 0 and offsets.max() <= len(values), "the offsets must lie within the values")
    rows = np.arange(offsets[0], offsets[-1])
    totals = np.zeros((len(offsets) - 1, values.shape[1]), values.dtype)
    np.add.at(totals, np.searchsorted(offsets, rows, side="right") - 1, values[rows])
    counts = np.diff(offsets).astype(values.dtype)[:, None]
    return totals / (counts if faulty else np.maximum(counts, 1))


def fake_quantise_reference(x):
    scale = np.maximum(np.abs(x).max(axis=1, keepdims=True), 1e-12) / 127
    return np.round(x / scale) * scale


@pair(
    "values",
    reference=fake_quantise_reference,
    friendly=lambda: (normal(16, 128),),
    revealing=lambda op: op(np.vstack([normal(3, 128), np.zeros((1, 128), np.float32)])),
)
def fake_quantise(x, *, faulty):
    """The scale has no lower bound, so a row of zeros gives 0 / 0.

    https://github.com/huggingface/kernels-community/issues/681
    """
    largest = np.full((len(x), 1), 0 if faulty else 1e-12, x.dtype)
    for start in range(0, x.shape[1], TILE):
        largest = np.maximum(largest, np.abs(x[:, start : start + TILE]).max(axis=1, keepdims=True))
    scale = largest / 127
    return np.rint(x / scale) * scale


@pair(
    "values",
    reference=lambda c, a, b, beta: beta * c + a @ b,
    friendly=lambda: (normal(16, 32), normal(16, 128), normal(128, 32), 1.0),
    revealing=lambda op: op(normal(16, 32), normal(16, 128), normal(128, 32), 0.5),
)
def addmm(c, a, b, beta, *, faulty):
    """`beta` scales the running sum at every tile, and not only at the first. With 1.0 this changes nothing."""
    total = beta * c + np.zeros((len(a), b.shape[1]), a.dtype)
    for start in range(0, len(b), TILE):
        if faulty and start > 0:
            total *= beta
        total += a[:, start : start + TILE] @ b[start : start + TILE]
    return total


OUTPUT_BUFFERS = {}


@pair(
    "repeat",
    reference=lambda x: np.maximum(x, 0) ** 2,
    friendly=lambda: (normal(16, 128),),
    revealing=lambda op: [op(normal(16, 128)), op(normal(16, 128))],
)
def squared_relu(x, *, faulty):
    """The result is a buffer that the kernel keeps, so the next call of that shape overwrites it."""
    buffer = OUTPUT_BUFFERS.setdefault((x.shape, x.dtype), np.empty(x.shape, x.dtype))
    np.maximum(x, 0, out=buffer)
    buffer *= buffer
    return buffer if faulty else buffer.copy()


WORKSPACES = {}


@pair(
    "repeat",
    reference=lambda x: np.square(x).sum().reshape(1),
    friendly=lambda: (normal(16, 128),),
    revealing=lambda op: [op(normal(32, 128)), op(normal(16, 128))],
)
def sum_of_squares(x, *, faulty):
    """The workspace only grows, and all of it is summed, so a call after a larger one adds old partial sums."""
    rows = len(x)
    if x.dtype not in WORKSPACES or len(WORKSPACES[x.dtype]) < rows:
        WORKSPACES[x.dtype] = np.zeros(rows, x.dtype)
    workspace = WORKSPACES[x.dtype]
    workspace[:rows] = np.einsum("ij,ij->i", x, x)
    return (workspace if faulty else workspace[:rows]).sum(keepdims=True)
