"""Softmax, masked scores and attention.

Each family lists an op's name, its reference, its inputs, its correct kernels and its faulty ones, in that order.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, randn

from benchmarks.verdicts.trials import (
    OpFamily,
    fused,
    huge_factor,
    outlier_channels,
    overwritten,
    running_sum,
    scaled,
    tiny_factor,
    with_inputs_through,
    with_stale_element,
)

softmax = fused(lambda x: x.softmax(-1))


def minus_row_max(x: Tensor) -> Tensor:
    return x - x.amax(-1, keepdim=True)


def normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)


def future_mask(scores: Tensor, offset: int = 1) -> Tensor:
    """Return true for each key that lies at least `offset` places after its query."""
    return torch.ones(scores.shape[-2:], dtype=torch.bool).triu(offset)


def causal(scores: Tensor, fill: float = -math.inf, offset: int = 1) -> Tensor:
    return scores.masked_fill(future_mask(scores, offset), fill)


def small_ones_lost(x: Tensor) -> Tensor:
    """Return a softmax in which the smaller half of each row is zero."""
    probabilities = x.softmax(-1)
    return probabilities * (probabilities > probabilities.median(-1, keepdim=True).values)


SOFTMAX = OpFamily(
    "softmax",
    softmax,
    {
        "normal logits": lambda _: (randn(64, 512),),
        "peaked rows": lambda _: (randn(64, 512) * 5,),
        "a vocabulary of 50,257": lambda _: (randn(4, 50257) * 2,),
        "a causal mask": lambda _: (causal(randn(4, 96, 96) * 2),),
        "10 classes": lambda _: (randn(256, 10) * 3,),
    },
    {
        "by exp2": fused(lambda x: normalised(torch.exp2(minus_row_max(x) * math.log2(math.e)))),
        "by a reciprocal": fused(
            lambda x: minus_row_max(x).exp() * running_sum(minus_row_max(x).exp())[..., -1:].reciprocal()
        ),
        "by logsumexp": fused(lambda x: (x - x.logsumexp(-1, keepdim=True)).exp()),
        "eager": lambda x: normalised(minus_row_max(x).exp()),
    },
    {
        "all zeros": scaled(0, softmax),
        "wrong axis": fused(lambda x: x.softmax(-2)),
        "temperature 5% off": fused(lambda x: (x * 1.05).softmax(-1)),
        "tail left out of the sum": fused(lambda x: x.exp() / x[..., : -x.shape[-1] // 8].exp().sum(-1, keepdim=True)),
        "small probabilities lost": fused(small_ones_lost),
        "logits through float16": with_inputs_through(torch.float16, softmax),
        "2% too large": scaled(1.02, lambda x: x.softmax(-1)),
    },
)


def scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT / math.sqrt(q.shape[-1])


def masked_scores(name: str, fill: float) -> OpFamily:
    """Return the family of scores of which seven eighths are masked. `fill` is clamped to the dtype, as models do."""

    def mask(values: Tensor) -> Tensor:
        return values.masked_fill(future_mask(values, -values.shape[-1] // 2), max(fill, torch.finfo(values.dtype).min))

    def reference(q: Tensor, k: Tensor) -> Tensor:
        return mask(fused(scores)(q, k))

    return OpFamily(
        f"scores masked by {name}",
        reference,
        {"normal values": lambda _: (randn(2, 96, 64), randn(2, 96, 64))},
        {"scaled first": lambda q, k: mask(fused(lambda q, k: (q / 8).flip(-1) @ k.flip(-1).mT)(q, k))},
        {
            "scale left out": lambda q, k: mask(q @ k.mT),
            "2% too large": lambda q, k: mask(scaled(1.02, scores)(q, k)),
            "one stale element": with_stale_element(reference),
        },
    )


def eager_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return causal(scores(q, k)).softmax(-1) @ v


def flash_attention(q: Tensor, k: Tensor, v: Tensor, rescale: bool = True) -> Tensor:
    """Compute attention by an online softmax over blocks of keys. The weights are rounded for the second product."""
    logits = causal(scores(q.float(), k.float()))
    row_max = torch.full_like(logits[..., :1], -math.inf)
    total = out = 0.0
    for block, values in zip(logits.split(32, -1), v.float().split(32, -2), strict=True):
        new_max = row_max.maximum(block.amax(-1, keepdim=True))
        weights = (block - new_max).exp()
        decay = (row_max - new_max).exp()
        row_max = new_max
        total = total * decay + weights.sum(-1, keepdim=True)
        out = out * (decay if rescale else 1) + weights.to(v.dtype).float() @ values
    return (out / total).to(q.dtype)


attention = fused(eager_attention)
QKV_SHAPE = (1, 4, 128, 64)

ATTENTION = OpFamily(
    "attention",
    attention,
    {
        "normal values": lambda _: (randn(QKV_SHAPE), randn(QKV_SHAPE), randn(QKV_SHAPE)),
        "peaked scores": lambda _: (randn(QKV_SHAPE) * 3, randn(QKV_SHAPE), randn(QKV_SHAPE)),
        "outlier channels": lambda _: (randn(QKV_SHAPE), randn(QKV_SHAPE), outlier_channels(*QKV_SHAPE)),
        "tiny values": lambda dtype: (randn(QKV_SHAPE), randn(QKV_SHAPE), randn(QKV_SHAPE) * tiny_factor(dtype)),
        "huge values": lambda dtype: (randn(QKV_SHAPE), randn(QKV_SHAPE), randn(QKV_SHAPE) * huge_factor(dtype)),
    },
    {
        "flash": flash_attention,
        "PyTorch's fused kernel": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        "eager": eager_attention,
    },
    {
        "accumulator not rescaled": lambda q, k, v: flash_attention(q, k, v, rescale=False),
        "mask off by one": fused(lambda q, k, v: causal(scores(q, k), offset=2).softmax(-1) @ v),
        "mask of -5": fused(lambda q, k, v: causal(scores(q, k), fill=-5).softmax(-1) @ v),
        "scale 10% off": fused(lambda q, k, v: eager_attention(q * 1.1, k, v)),
        "heads swapped": lambda q, k, v: attention(q, k, v)[:, [0, 1, 3, 2]],
        "NaN in the first row": overwritten(attention, (0, 0, 0), lambda _: math.nan),
        "one stale element": with_stale_element(attention),
    },
)

MASKS = {"finfo.min": torch.finfo(torch.float32).min, "-1e9": -1e9, "-1e4": -1e4}
FAMILIES = (SOFTMAX, *(masked_scores(name, fill) for name, fill in MASKS.items()), ATTENTION)
