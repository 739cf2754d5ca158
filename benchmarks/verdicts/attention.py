"""Softmax, masked scores and attention."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, randn

from benchmarks.verdicts.trials import (
    Family,
    fused,
    huge,
    outlier_channels,
    overwritten,
    running_sum,
    scaled,
    stale,
    through,
    tiny,
)

softmax = fused(lambda x: x.softmax(-1))


def shifted(x: Tensor) -> Tensor:
    return x - x.amax(-1, keepdim=True)


def normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)


def future(scores: Tensor, offset: int = 1) -> Tensor:
    return torch.ones(scores.shape[-2:], dtype=torch.bool).triu(offset)


def causal(scores: Tensor, fill: float = -math.inf, offset: int = 1) -> Tensor:
    return scores.masked_fill(future(scores, offset), fill)


def small_ones_lost(x: Tensor) -> Tensor:
    probabilities = x.softmax(-1)
    return probabilities * (probabilities > probabilities.median(-1, keepdim=True).values)


SOFTMAX = Family(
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
        "by exp2": fused(lambda x: normalised(torch.exp2(shifted(x) * math.log2(math.e)))),
        "by a reciprocal": fused(lambda x: shifted(x).exp() * running_sum(shifted(x).exp())[..., -1:].reciprocal()),
        "by logsumexp": fused(lambda x: (x - x.logsumexp(-1, keepdim=True)).exp()),
        "eager": lambda x: normalised(shifted(x).exp()),
    },
    {
        "all zeros": scaled(0, softmax),
        "wrong axis": fused(lambda x: x.softmax(-2)),
        "temperature 5% off": fused(lambda x: (x * 1.05).softmax(-1)),
        "tail left out of the sum": fused(lambda x: x.exp() / x[..., : -x.shape[-1] // 8].exp().sum(-1, keepdim=True)),
        "small probabilities lost": fused(small_ones_lost),
        "logits through float16": through(torch.float16, softmax),
        "2% too large": scaled(1.02, lambda x: x.softmax(-1)),
    },
)


def scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT / math.sqrt(q.shape[-1])


def masked_scores(name: str, fill: float) -> Family:
    """Scores of which seven eighths are masked. The fill is clamped to the dtype, as models do."""

    def mask(values: Tensor) -> Tensor:
        return values.masked_fill(future(values, -values.shape[-1] // 2), max(fill, torch.finfo(values.dtype).min))

    def reference(q: Tensor, k: Tensor) -> Tensor:
        return mask(fused(scores)(q, k))

    return Family(
        f"scores masked by {name}",
        reference,
        {"normal values": lambda _: (randn(2, 96, 64), randn(2, 96, 64))},
        {"scaled first": lambda q, k: mask(fused(lambda q, k: (q / 8).flip(-1) @ k.flip(-1).mT)(q, k))},
        {
            "scale left out": lambda q, k: mask(q @ k.mT),
            "2% too large": lambda q, k: mask(scaled(1.02, scores)(q, k)),
            "one stale element": stale(reference),
        },
    )


def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return causal(scores(q, k)).softmax(-1) @ v


def flash(q: Tensor, k: Tensor, v: Tensor, rescale: bool = True) -> Tensor:
    """Online softmax over blocks of keys. The weights are rounded for the second product."""
    logits = causal(scores(q.float(), k.float()))
    top, total, out = torch.full_like(logits[..., :1], -math.inf), 0.0, 0.0
    for block, values in zip(logits.split(32, -1), v.float().split(32, -2), strict=True):
        higher = top.maximum(block.amax(-1, keepdim=True))
        weights, decay, top = (block - higher).exp(), (top - higher).exp(), higher
        total = total * decay + weights.sum(-1, keepdim=True)
        out = out * (decay if rescale else 1) + weights.to(v.dtype).float() @ values
    return (out / total).to(q.dtype)


attention = fused(plain)
HEADS = (1, 4, 128, 64)

ATTENTION = Family(
    "attention",
    attention,
    {
        "normal values": lambda _: (randn(HEADS), randn(HEADS), randn(HEADS)),
        "peaked scores": lambda _: (randn(HEADS) * 3, randn(HEADS), randn(HEADS)),
        "outlier channels": lambda _: (randn(HEADS), randn(HEADS), outlier_channels(*HEADS)),
        "tiny values": lambda t: (randn(HEADS), randn(HEADS), randn(HEADS) * tiny(t)),
        "huge values": lambda t: (randn(HEADS), randn(HEADS), randn(HEADS) * huge(t)),
    },
    {
        "flash": flash,
        "PyTorch's fused kernel": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        "eager": plain,
    },
    {
        "accumulator not rescaled": lambda q, k, v: flash(q, k, v, rescale=False),
        "mask off by one": fused(lambda q, k, v: causal(scores(q, k), offset=2).softmax(-1) @ v),
        "mask of -5": fused(lambda q, k, v: causal(scores(q, k), fill=-5).softmax(-1) @ v),
        "scale 10% off": fused(lambda q, k, v: plain(q * 1.1, k, v)),
        "heads swapped": lambda q, k, v: attention(q, k, v)[:, [0, 1, 3, 2]],
        "NaN in the first row": overwritten(attention, (0, 0, 0), lambda _: math.nan),
        "one stale element": stale(attention),
    },
)

MASKS = {"finfo.min": torch.finfo(torch.float32).min, "-1e9": -1e9, "-1e4": -1e4}
FAMILIES = (SOFTMAX, *(masked_scores(name, fill) for name, fill in MASKS.items()), ATTENTION)
