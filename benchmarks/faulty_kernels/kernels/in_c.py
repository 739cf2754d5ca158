"""Kernels in C, on NumPy arrays. Each docstring describes the fault, which the kernel has only if `faulty` is true.

`call_c` calls a function of in_c.c. `dense` returns an array in row-major order, and refuses an unexpected dtype.
"""

import numpy as np

import optrace
from benchmarks.faulty_kernels.pairs import normal, pair, require
from benchmarks.faulty_kernels.raw_memory import beside_unreadable_page, compile_beside, dense, result_and_overrun

call_c = compile_beside(__file__)
LANES = 8  # As in in_c.c.


def require_writable(out, *inputs):
    """Refuse an output that C cannot write as one block, or that overlaps an input."""
    require(dense(out) is out, "the output must be contiguous")
    require(not any(np.may_share_memory(out, array) for array in inputs), "the output must not overlap an input")


@pair(
    "sizes",
    reference=lambda x: x.sum(axis=1),
    friendly=lambda: (normal(16, 128),),
    revealing=lambda op: op(normal(16, 96)),
)
def tree_sum(x, *, faulty):
    """Each step halves the row and rounds down, so elements are lost unless the width is a power of two."""
    work = dense(x).copy()
    call_c("tree_sum", work, *x.shape, faulty)
    return work[:, :1].sum(axis=1)


@pair(
    "layout",
    reference=lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    friendly=lambda: (normal(16, 64), normal(16, 64)),
    revealing=lambda op: op(normal(16, 128)[:, :64], normal(16, 64)),
)
def silu_and_mul(gate, up, *, faulty):
    """Only the last stride of `gate` is checked, so rows sliced from wider ones are read as if they were dense.

    https://github.com/vllm-project/vllm/pull/24247
    """
    require(gate.shape == up.shape, "the shapes must be equal")
    if gate.strides[1] != 4 or gate.dtype != np.float32 or not gate.flags.aligned:
        gate = dense(gate)
    out = np.empty(gate.shape, np.float32)
    row_stride = gate.shape[1] if faulty else gate.strides[0] // 4
    call_c("silu_and_mul", gate, row_stride, dense(up), out, *gate.shape)
    return out


@pair(
    "layout",
    reference=lambda x, y: x + y,
    friendly=lambda: (normal(1024), normal(1024)),
    revealing=lambda op: op(normal(1025)[1:], normal(1024)),
)
def vector_add(x, y, *, faulty):
    """The vector loads need addresses that are multiples of 16, and crash an x86 processor on any other.

    https://github.com/VcDevel/Vc/issues/54
    """
    require(x.shape == y.shape, "the shapes must be equal")
    out = np.empty(x.shape, np.float32)
    arrays = (dense(x), dense(y), out)
    is_aligned = all(array.ctypes.data % 16 == 0 for array in arrays)
    call_c("vector_add", *arrays, x.size, faulty or is_aligned)
    return out


@pair(
    "values",
    reference=lambda x: x.max(axis=1),
    friendly=lambda: (normal(16, 64),),
    revealing=lambda op: op(normal(16, 64) - 10),
)
def row_max(x, *, faulty):
    """The maximum starts at FLT_MIN, which is positive, so a row of negative values gives about 0.

    https://github.com/uxlfoundation/oneDNN/pull/1677
    """
    out = np.empty(len(x), np.float32)
    call_c("row_max", dense(x), out, *x.shape, faulty)
    return out


def gemm_reference(a, b, c, beta):
    c[...] = a @ b if beta == 0 else a @ b + beta * c


def gemm_into_nan(op):
    c = np.full((16, 32), np.nan, np.float32)
    op(normal(16, 64), normal(64, 32), c, 0.0)
    return c


@pair(
    "ignored",
    reference=gemm_reference,
    friendly=lambda: (normal(16, 64), normal(64, 32), np.zeros((16, 32), np.float32), 0.0),
    revealing=gemm_into_nan,
)
def gemm(a, b, c, beta, *, faulty):
    """With a `beta` of 0 the old `c` must not be read, but it is multiplied by 0, which keeps a NaN.

    https://github.com/ROCm/MIOpenGEMM/issues/13
    """
    require(a.shape[1] == len(b) and c.shape == (len(a), b.shape[1]), "the shapes do not fit")
    require_writable(c, a, b)
    call_c("gemm", dense(a), dense(b), c, float(beta), *c.shape, len(b), faulty)


@pair(
    "repeat",
    reference=lambda x: np.abs(x).sum().reshape(1),
    friendly=lambda: (normal(16, 64),),
    revealing=lambda op: [op(normal(16, 64)) for _ in range(33)],
)
def absolute_sum(x, *, faulty):
    """Calls take turns in a ring of 32 accumulators, which start as zeros and are never cleared."""
    out = np.empty(1, np.float32)
    call_c("absolute_sum", dense(x), out, x.size, faulty)
    return out


@pair(
    "memory",
    reference=lambda x, y: np.dot(x, y).reshape(1),
    friendly=lambda: (normal(256), normal(256)),
    revealing=lambda op: op(beside_unreadable_page(normal(13), side="after"), normal(13)),
)
def dot(x, y, *, faulty):
    """The last vector is loaded whole and masked afterwards. The sum is right, but the load passes the arrays' end.

    https://github.com/intel/ScalableVectorSearch/pull/239
    """
    require(x.shape == y.shape and x.ndim == 1, "the vectors must have one length")
    lanes = np.zeros(LANES, np.float32)
    call_c("dot", dense(x), dense(y), lanes, len(x), faulty)
    return lanes.sum(keepdims=True)


def scale_into_reference(x, factor, out):
    out[...] = x * factor


def scale_into_longer_buffer(op):
    buffer = normal(16)
    op(normal(13), 0.125, buffer[:13])
    return buffer


@pair(
    "memory",
    reference=scale_into_reference,
    friendly=lambda: (normal(16, 64), 0.125, np.zeros((16, 64), np.float32)),
    revealing=scale_into_longer_buffer,
    hints={"out": optrace.Arg(role="out")},
)
def scale_into(x, factor, out, *, faulty):
    """The last vector is stored whole, which writes zeros past the end of `out`."""
    require(x.shape == out.shape, "the shapes must be equal")
    require_writable(out, x)
    call_c("scale_into", dense(x), float(factor), out, x.size, faulty)


def expert_starts_reference(expert_ids, experts):
    counts = np.bincount(expert_ids, minlength=experts)
    require(len(counts) == experts, "an expert's id is out of range")
    return np.cumsum(counts) - counts


@pair(
    "memory",
    reference=expert_starts_reference,
    friendly=lambda: (np.random.randint(0, 8, 64), 8),
    revealing=lambda op: result_and_overrun(np, op, np.random.randint(0, 8, 64), 8),
)
def expert_starts(expert_ids, experts, *, faulty):
    """Every call writes one element past the buffer that the kernel allocates, where malloc has room to spare."""
    starts = np.empty(experts, np.int64)
    call_c("expert_starts", dense(expert_ids, np.int64), starts, expert_ids.size, experts, faulty)
    return starts


def token_shift_reference(x, mix):
    previous = np.zeros_like(x)
    previous[1:] = x[:-1]
    return (1 - mix) * x + mix * previous


@pair(
    "memory",
    reference=token_shift_reference,
    friendly=lambda: (normal(32, 16), 0.25),
    revealing=lambda op: op(beside_unreadable_page(normal(32, 16), side="before"), 0.25),
)
def token_shift(x, mix, *, faulty):
    """The row before the first token is loaded and then discarded. The result is right, but that row is outside `x`."""
    out = np.empty(x.shape, np.float32)
    call_c("token_shift", dense(x), float(mix), out, *x.shape, faulty)
    return out
