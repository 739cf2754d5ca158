"""Matrix products, convolution, scans and reductions.

Each family lists an op's name, its reference, its inputs, its correct kernels and its faulty ones, in that order.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, randn

from benchmarks.verdicts.trials import (
    OpFamily,
    fused,
    huge_factor,
    in_double,
    outlier_channels,
    overwritten,
    running_sum,
    scaled,
    tiny_factor,
    wide_factors,
    with_inputs_through,
    with_stale_element,
)

matmul = fused(torch.matmul)


def split_k(a: Tensor, b: Tensor, pieces: int) -> list[Tensor]:
    """Return the partial products of `a @ b`, with the summed axis cut into this many pieces."""
    return [x @ y for x, y in zip(a.chunk(pieces, 1), b.chunk(pieces, 0), strict=True)]


def one_term_at_a_time(a: Tensor, b: Tensor) -> Tensor:
    total = a.new_zeros(len(a), b.shape[1])
    for column, row in zip(a.T, b, strict=True):
        total.addr_(column, row)
    return total


def narrow_accumulator(a: Tensor, b: Tensor) -> Tensor:
    """Compute `a @ b` with the sum kept in 16 bits."""
    narrow = torch.float16 if a.dtype == torch.float16 else torch.bfloat16
    return one_term_at_a_time(a.to(narrow), b.to(narrow)).to(a.dtype)


MATMUL = OpFamily(
    "matmul",
    matmul,
    {
        "normal values": lambda _: (randn(64, 1024), randn(1024, 96)),
        "K = 16,384": lambda _: (randn(24, 16384), randn(16384, 32)),
        "positive values": lambda _: (torch.rand(48, 2048), torch.rand(2048, 48)),
        "tiny values": lambda dtype: (randn(48, 512) * tiny_factor(dtype), randn(512, 64)),
        "huge values": lambda dtype: (randn(48, 512) * huge_factor(dtype), randn(512, 64)),
        "outlier channels": lambda _: (outlier_channels(64, 512), outlier_channels(512, 128, factor=10)),
        "rows of any size": lambda dtype: (randn(64, 512) * wide_factors(64, dtype)[:, None], randn(512, 64)),
        "columns of any size": lambda dtype: (randn(64, 512), randn(512, 64) * wide_factors(64, dtype)),
        "one row": lambda _: (randn(1, 2048), randn(2048, 256)),
    },
    {
        "split K": fused(lambda a, b: sum(split_k(a, b, 8))),
        "split K, partial sums stored": lambda a, b: fused(lambda *p: sum(p))(*split_k(a, b, 4)),
        "reversed K": fused(lambda a, b: a.flip(1) @ b.flip(0)),
        "one term at a time": fused(one_term_at_a_time),
        "in float64": in_double(torch.matmul),
    },
    {
        "last term dropped": lambda a, b: matmul(a[:, :-1], b[:-1]),
        "K tail dropped": lambda a, b: matmul(a[:, :-16], b[:-16]),
        "16-bit accumulator": narrow_accumulator,
        "inputs through bfloat16": with_inputs_through(torch.bfloat16, matmul),
        "1% too large": scaled(1.01, torch.matmul),
        "3% too small": scaled(0.97, torch.matmul),
        "last 3 columns unwritten": overwritten(matmul, (..., slice(-3, None)), lambda _: 0),
        "first row doubled": overwritten(matmul, 0, lambda row: 2 * row),
        "one stale element": with_stale_element(matmul),
        "all zeros": scaled(0, torch.matmul),
    },
)

linear_relu = fused(lambda a, b, bias: (a @ b + bias).relu())

LINEAR_RELU = OpFamily(
    "linear + ReLU",
    linear_relu,
    {
        "half zeros": lambda _: (randn(64, 256), randn(256, 128) / 16, randn(128)),
        "98% zeros": lambda _: (randn(128, 256), randn(256, 128) / 16, randn(128) / 4 - 2),
    },
    {
        "eager": lambda a, b, bias: (matmul(a, b) + bias).relu(),
        "split K": fused(lambda a, b, bias: sum(split_k(a, b, 4), bias).relu()),
    },
    {
        "bias after ReLU": fused(lambda a, b, bias: (a @ b).relu() + bias),
        "leaky": fused(lambda a, b, bias: F.leaky_relu(a @ b + bias, 0.02)),
        "one stale element": with_stale_element(linear_relu),
    },
)

conv = fused(lambda x, w: F.conv2d(x, w, padding=1))


def tap_by_tap(x: Tensor, w: Tensor) -> Tensor:
    """Compute a 3 by 3 convolution as a sum of nine shifted products."""
    padded = F.pad(x, (1, 1, 1, 1))
    height, width = x.shape[2:]
    return sum(
        torch.einsum("nchw,oc->nohw", padded[..., i : i + height, j : j + width], w[..., i, j])
        for i in range(3)
        for j in range(3)
    )


def by_fft(x: Tensor, w: Tensor) -> Tensor:
    """Compute a 3 by 3 convolution as a product of Fourier transforms."""
    size = (x.shape[2] + 2, x.shape[3] + 2)
    spectrum = torch.einsum("nchw,ochw->nohw", torch.fft.rfft2(x, size), torch.fft.rfft2(w.flip(2, 3), size))
    return torch.fft.irfft2(spectrum, size)[..., 1:-1, 1:-1]


CONVOLUTION = OpFamily(
    "convolution",
    conv,
    {
        "normal values": lambda _: (randn(2, 32, 20, 20), randn(16, 32, 3, 3)),
        "tiny values": lambda dtype: (randn(2, 16, 14, 14) * tiny_factor(dtype), randn(16, 16, 3, 3)),
        "channels of any size": lambda dtype: (
            randn(4, 32, 7, 7),
            randn(32, 32, 3, 3) * wide_factors(32, dtype).view(-1, 1, 1, 1),
        ),
    },
    {"tap by tap": fused(tap_by_tap), "by FFT": fused(by_fft)},
    {
        "kernel flipped": lambda x, w: conv(x, w.flip(2, 3)),
        "edges replicated": fused(lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1), "replicate"), w)),
        "last channel dropped": lambda x, w: conv(x[:, :-1], w[:, :-1]),
        "one stale element": with_stale_element(conv),
    },
)

cumsum = in_double(lambda x: x.cumsum(-1))


def doubling_scan(x: Tensor) -> Tensor:
    """Compute a cumulative sum by adding copies shifted by 1, 2, 4 and so on."""
    for level in range((x.shape[-1] - 1).bit_length()):
        x = x + F.pad(x, (2**level, -(2**level)))
    return x


def blocked_scan(x: Tensor, carry: bool = True) -> Tensor:
    """Compute a cumulative sum in blocks of 128. With `carry`, each block adds the total of those before it."""
    blocks = running_sum(x.unflatten(-1, (-1, 128)))
    if carry:
        earlier_totals = F.pad(running_sum(blocks[..., -1]), (1, -1))
        blocks = blocks + earlier_totals[..., None]
    return blocks.flatten(-2)


SCAN = OpFamily(
    "cumsum",
    cumsum,
    {
        "normal values": lambda _: (randn(16, 4096),),
        "positive values": lambda _: (torch.rand(8, 8192),),
        "one long vector": lambda _: (randn(131072),),
        "rows of any size": lambda dtype: (randn(32, 512) * wide_factors(32, dtype)[:, None],),
    },
    {"in turn": fused(running_sum), "by doubling": fused(doubling_scan), "in blocks": fused(blocked_scan)},
    {
        "exclusive": lambda x: F.pad(cumsum(x), (1, -1)),
        "carry lost": fused(lambda x: blocked_scan(x, carry=False)),
        "one stale element": with_stale_element(cumsum),
    },
)

SUM = OpFamily(
    "sum",
    fused(lambda x: x.sum(-1)),
    {
        "a scalar from 262,144": lambda _: (randn(262144),),
        "a positive scalar": lambda _: (torch.rand(65536),),
        "4 rows": lambda _: (randn(4, 32768),),
        "512 rows": lambda _: (randn(512, 1024),),
    },
    {
        "in turn": fused(lambda x: running_sum(x)[..., -1]),
        "in 256 lanes": fused(lambda x: running_sum(x.unflatten(-1, (-1, 256)).mT)[..., -1].sum(-1)),
    },
    {
        "last eighth dropped": fused(lambda x: x[..., : -x.shape[-1] // 8].sum(-1)),
        "mean for sum": fused(lambda x: x.mean(-1)),
    },
)

FAMILIES = (MATMUL, LINEAR_RELU, CONVOLUTION, SCAN, SUM)
