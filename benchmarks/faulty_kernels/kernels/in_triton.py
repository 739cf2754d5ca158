"""Kernels in Triton, each behind a function that launches it on PyTorch tensors.

That function's docstring describes the fault, which the kernel has only if `faulty` is true.
"""

import math

import torch
import triton
import triton.language as tl
from torch.nn import functional

from benchmarks.faulty_kernels.pairs import pair, require
from benchmarks.faulty_kernels.tensors import tensor


@triton.jit
def matmul_kernel(a_ptr, b_ptr, out_ptr, height, width, depth, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    rows = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    end = tl.cdiv(depth, BLOCK) * BLOCK if FAULTY else depth
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, depth, BLOCK):
        steps = start + tl.arange(0, BLOCK).to(tl.int64)
        a = tl.load(a_ptr + rows * depth + steps[None, :], (rows < height) & (steps[None, :] < end), other=0.0)
        b = tl.load(b_ptr + steps[:, None] * width + columns, (columns < width) & (steps[:, None] < end), other=0.0)
        total += tl.dot(a, b)
    tl.store(out_ptr + rows * width + columns, total, (rows < height) & (columns < width))


@pair(
    "sizes",
    reference=lambda a, b: a @ b,
    friendly=lambda: (tensor(32, 128, dtype=torch.half), tensor(128, 64, dtype=torch.half)),
    revealing=lambda op: op(tensor(33, 100, dtype=torch.half)[:32], tensor(128, 64, dtype=torch.half)[:100]),
)
def tiled_matmul(a, b, *, faulty):
    """The loads have no mask along the depth, so the last tile takes in whatever follows.

    https://github.com/triton-lang/triton/issues/630
    """
    require(a.shape[1] == len(b), "the shapes do not fit")
    out = a.new_empty(len(a), b.shape[1])
    grid = [triton.cdiv(size, 64) for size in out.shape]
    matmul_kernel[tuple(grid)](a.contiguous(), b.contiguous(), out, *out.shape, len(b), 64, faulty)
    return out


@triton.jit
def layer_norm_kernel(x_ptr, out_ptr, width, eps, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    is_inside = tl.arange(0, BLOCK) < width
    offsets = tl.program_id(0).to(tl.int64) * width + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, is_inside, other=0.0)
    centred = x - tl.sum(x) / width
    if not FAULTY:
        centred = tl.where(is_inside, centred, 0.0)
    tl.store(out_ptr + offsets, centred / tl.sqrt(tl.sum(centred * centred) / width + eps), is_inside)


@pair(
    "sizes",
    reference=lambda x, eps: functional.layer_norm(x, x.shape[1:], eps=eps),
    friendly=lambda: (tensor(4, 128), 1e-5),
    revealing=lambda op: op(tensor(4, 65) + 1, 1e-5),
)
def layer_norm(x, eps, *, faulty):
    """The mean is also subtracted from the block's padding, which then counts in the variance."""
    rows, width = x.shape
    out = x.new_empty(x.shape)
    layer_norm_kernel[(rows,)](x.contiguous(), out, width, eps, triton.next_power_of_2(width), faulty)
    return out


@triton.jit
def softmax_kernel(x_ptr, out_ptr, width, BLOCK: tl.constexpr):
    is_inside = tl.arange(0, BLOCK) < width
    offsets = tl.program_id(0).to(tl.int64) * width + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, is_inside, other=-math.inf)
    powers = tl.exp(x - tl.max(x))
    tl.store(out_ptr + offsets, powers / tl.sum(powers), is_inside)


@pair(
    "sizes",
    reference=lambda x: x.softmax(1),
    friendly=lambda: (tensor(4, 512),),
    revealing=lambda op: op(tensor(4, 1500)),
)
def softmax(x, *, faulty):
    """The block has at most 1,024 columns and there is no loop, so the rest of a wider row is left out.

    https://github.com/facebookresearch/xformers/issues/785
    """
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    out = x.new_zeros(x.shape)
    softmax_kernel[(rows,)](x.contiguous(), out, width, min(block, 1024) if faulty else block)
    return out


@triton.jit
def rms_norm_kernel(x_ptr, out_ptr, row_stride, column_stride, width, eps, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK).to(tl.int64)
    x_ptr += row * row_stride
    x = tl.load(x_ptr + columns * column_stride, columns < width, other=0.0).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(x * x) / width + eps)
    x = tl.load(x_ptr + (columns if FAULTY else columns * column_stride), columns < width).to(tl.float32)
    tl.store(out_ptr + row * width + columns, x * scale, columns < width)


@pair(
    "layout",
    reference=lambda x, eps: functional.rms_norm(x, x.shape[1:], eps=eps),
    friendly=lambda: (tensor(4, 128, dtype=torch.half), 1e-6),
    revealing=lambda op: op(tensor(128, 4, dtype=torch.half).T, 1e-6),
)
def rms_norm(x, eps, *, faulty):
    """The first pass uses the column stride, but the second forgets it.

    https://github.com/ModelTC/LightLLM/issues/1467
    """
    rows, width = x.shape
    out = x.new_empty(x.shape)
    rms_norm_kernel[(rows,)](x, out, *x.stride(), width, eps, triton.next_power_of_2(width), faulty)
    return out


@triton.jit
def logsumexp_kernel(x_ptr, out_ptr, row_stride, width, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    row = tl.program_id(0) if FAULTY else tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * row_stride + columns, columns < width, other=-math.inf).to(tl.float32)
    shift = tl.where(tl.abs(tl.max(x)) == math.inf, 0.0, tl.max(x))
    tl.store(out_ptr + row, shift + tl.log(tl.sum(tl.exp(x - shift))))


def logsumexp_of_distant_rows(op):
    logits = torch.empty(3, 2**30, dtype=torch.half)[:, :64]  # Only three pages of this are ever touched.
    return op(logits.copy_(tensor(3, 64)))


@pair(
    "layout",
    reference=lambda logits: logits.float().logsumexp(1).to(logits.dtype),
    friendly=lambda: (tensor(4, 256, dtype=torch.half),),
    revealing=logsumexp_of_distant_rows,
)
def row_logsumexp(logits, *, faulty):
    """A row's offset is computed in 32 bits, which overflows at 2**31 elements.

    https://github.com/linkedin/Liger-Kernel/pull/804
    """
    rows, width = logits.shape
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    out = logits.new_empty(rows)
    logsumexp_kernel[(rows,)](logits, out, logits.stride(0), width, triton.next_power_of_2(width), faulty)
    return out


@triton.jit
def sum_pool_kernel(x_ptr, lengths_ptr, out_ptr, tokens, width, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    sequence = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths_ptr + sequence)
    columns = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, tokens, 32):
        positions = (start + tl.arange(0, 32))[:, None]
        is_inside = (positions < tokens) & (columns < width)
        x = tl.load(x_ptr + (sequence * tokens + positions) * width + columns, is_inside, other=0.0)
        total += tl.sum(x * (positions < length) if FAULTY else tl.where(positions < length, x, 0.0), axis=0)
    tl.store(out_ptr + sequence * width + columns, total, columns < width)


def sum_pool_reference(x, lengths):
    return torch.stack([sequence[:length].sum(0) for sequence, length in zip(x, lengths, strict=True)])


def pool_with_nan_padding(op):
    x = tensor(2, 8, 16)
    x[0, 5:] = math.nan
    return op(x, torch.tensor([5, 8]))


@pair(
    "ignored",
    reference=sum_pool_reference,
    friendly=lambda: (tensor(3, 32, 16), torch.tensor([32, 11, 20])),
    revealing=pool_with_nan_padding,
)
def sum_pool(x, lengths, *, faulty):
    """Padding is loaded and multiplied by a mask, but 0 * NaN is NaN.

    https://github.com/vllm-project/vllm/pull/47305
    """
    sequences, tokens, width = x.shape
    require(lengths.shape == (sequences,) and (lengths >= 0).all(), "each sequence needs a length of 0 or more")
    out = x.new_empty(sequences, width)
    block = triton.next_power_of_2(width)
    sum_pool_kernel[(sequences,)](x.contiguous(), lengths.contiguous(), out, tokens, width, block, faulty)
    return out
