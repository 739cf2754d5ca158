"""Normalisation and pointwise ops."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, randn

from benchmarks.verdicts.trials import (
    Family,
    fused,
    huge,
    in_double,
    magnitudes,
    outlier_channels,
    overwritten,
    scaled,
    stale,
    through,
    tiny,
)

layer_norm = fused(lambda x, w, b: F.layer_norm(x, w.shape, w, b))


def two_pass(x: Tensor, w: Tensor, b: Tensor, eps: float = 1e-5, correction: int = 0) -> Tensor:
    variance = x.var(-1, correction=correction, keepdim=True)
    return (x - x.mean(-1, keepdim=True)) / (variance + eps).sqrt() * w + b


def welford(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    mean, squares = torch.zeros_like(x[..., :1]), 0.0
    for count, column in enumerate(x.split(1, -1), 1):
        step = column - mean
        mean = mean + step / count
        squares = squares + step * (column - mean)
    return (x - mean) * (squares / x.shape[-1] + 1e-5).rsqrt() * w + b


def from_moments(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * (x.square().mean(-1, keepdim=True) - mean * mean + 1e-5).rsqrt() * w + b


def affine(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x, 1 + randn(x.shape[-1]) / 4, randn(x.shape[-1]) / 4


LAYER_NORM = Family(
    "layer norm",
    layer_norm,
    {
        "normal values": lambda _: affine(randn(64, 768)),
        "32 features": lambda _: affine(randn(256, 32)),
        "small values": lambda _: affine(randn(64, 512) * 3e-3),
        "a mean of 3": lambda _: affine(randn(64, 512) + 3),
        "outlier channels": lambda _: affine(outlier_channels(4, 16, 512, factor=30)),
    },
    {
        "two passes": fused(two_pass),
        "Welford": fused(welford),
        "from moments": fused(from_moments),
        "eager": two_pass,
    },
    {
        "eps of 1e-3": fused(lambda x, w, b: two_pass(x, w, b, eps=1e-3)),
        "Bessel's correction added": fused(lambda x, w, b: two_pass(x, w, b, correction=1)),
        "mean not removed": fused(lambda x, w, b: x * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt() * w + b),
        "bias left out": lambda x, w, b: layer_norm(x, w, 0 * b),
        "input through float16": through(torch.float16, layer_norm),
    },
)


def rms(x: Tensor, w: Tensor, eps: float = 1e-6) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * w


RMS_NORM = Family(
    "RMS norm",
    fused(rms),
    {
        "normal values": lambda _: affine(randn(32, 4096))[:2],
        "one token": lambda _: affine(randn(1, 4096))[:2],
        "small values": lambda _: affine(randn(32, 1024) * 2e-3)[:2],
        "huge values": lambda t: affine(randn(32, 1024) * huge(t))[:2],
        "outlier channels": lambda _: affine(outlier_channels(32, 1024, factor=1000))[:2],
    },
    {
        "rounded before the weight": lambda x, w: fused(rms)(x, torch.ones_like(w)) * w,
        "by division": fused(lambda x, w: w * x / (x.norm(dim=-1, keepdim=True) ** 2 / len(w) + 1e-6).sqrt()),
    },
    {
        "eps of 1e-5": fused(lambda x, w: rms(x, w, eps=1e-5)),
        "weight shifted by one place": lambda x, w: fused(rms)(x, w.roll(1)),
        "5% too large": scaled(1.05, rms),
        "one stale element": stale(fused(rms)),
    },
)

VARIANCE = Family(
    "variance",
    fused(lambda x: x.var(-1)),
    {
        "rows of 48": lambda _: (randn(512, 48),),
        "rows of 4,096": lambda _: (randn(64, 4096),),
        "rows of any size": lambda t: (randn(64, 32) * magnitudes(64, t)[:, None],),
    },
    {"two passes": fused(lambda x: (x - x.mean(-1, keepdim=True)).square().sum(-1) / (x.shape[-1] - 1))},
    {"Bessel's correction missing": fused(lambda x: x.var(-1, correction=0))},
)

gelu = fused(F.gelu)

GELU = Family(
    "GELU",
    gelu,
    {
        "a million values": lambda _: (randn(1024, 1024),),
        "wide values": lambda _: (randn(64, 512) * 4,),
        "tiny values": lambda t: (randn(64, 512) * tiny(t),),
        "outlier channels": lambda _: (outlier_channels(64, 512, factor=1000),),
    },
    {
        "by erfc": fused(lambda x: x / 2 * torch.erfc(-x / math.sqrt(2))),
        "eager": lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
        "in float64": in_double(F.gelu),
    },
    {
        "tanh for erf": fused(lambda x: F.gelu(x, approximate="tanh")),
        "SiLU for GELU": fused(F.silu),
        "result through bfloat16": lambda x: gelu(x).bfloat16().to(x.dtype),
        "last tile unwritten": overwritten(gelu, (-1, slice(-64, None)), lambda _: 0),
        "one stale element": stale(gelu),
    },
)

FAMILIES = (LAYER_NORM, RMS_NORM, VARIANCE, GELU)
