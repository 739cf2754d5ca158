"""Normalisation and pointwise ops.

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
    in_double,
    outlier_channels,
    overwritten,
    scaled,
    tiny_factor,
    wide_factors,
    with_inputs_through,
    with_stale_element,
)

layer_norm = fused(lambda x, w, b: F.layer_norm(x, w.shape, w, b))


def two_pass(x: Tensor, w: Tensor, b: Tensor, eps: float = 1e-5, correction: int = 0) -> Tensor:
    """Compute a layer norm with one pass for the mean and another for the variance."""
    variance = x.var(-1, correction=correction, keepdim=True)
    return (x - x.mean(-1, keepdim=True)) / (variance + eps).sqrt() * w + b


def welford(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """Compute a layer norm with Welford's running mean and variance."""
    mean = torch.zeros_like(x[..., :1])
    squares = 0.0
    for count, column in enumerate(x.split(1, -1), 1):
        step = column - mean
        mean = mean + step / count
        squares = squares + step * (column - mean)
    return (x - mean) * (squares / x.shape[-1] + 1e-5).rsqrt() * w + b


def from_moments(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """Compute a layer norm with the variance as `mean(x * x) - mean(x) ** 2`."""
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * (x.square().mean(-1, keepdim=True) - mean * mean + 1e-5).rsqrt() * w + b


def with_weight_and_bias(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x, 1 + randn(x.shape[-1]) / 4, randn(x.shape[-1]) / 4


LAYER_NORM = OpFamily(
    "layer norm",
    layer_norm,
    {
        "normal values": lambda _: with_weight_and_bias(randn(64, 768)),
        "32 features": lambda _: with_weight_and_bias(randn(256, 32)),
        "small values": lambda _: with_weight_and_bias(randn(64, 512) * 3e-3),
        "a mean of 3": lambda _: with_weight_and_bias(randn(64, 512) + 3),
        "outlier channels": lambda _: with_weight_and_bias(outlier_channels(4, 16, 512, factor=30)),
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
        "input through float16": with_inputs_through(torch.float16, layer_norm),
    },
)


def rms_norm(x: Tensor, w: Tensor, eps: float = 1e-6) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * w


def with_weight(x: Tensor) -> tuple[Tensor, Tensor]:
    x, weight, _ = with_weight_and_bias(x)
    return x, weight


RMS_NORM = OpFamily(
    "RMS norm",
    fused(rms_norm),
    {
        "normal values": lambda _: with_weight(randn(32, 4096)),
        "one token": lambda _: with_weight(randn(1, 4096)),
        "small values": lambda _: with_weight(randn(32, 1024) * 2e-3),
        "huge values": lambda dtype: with_weight(randn(32, 1024) * huge_factor(dtype)),
        "outlier channels": lambda _: with_weight(outlier_channels(32, 1024, factor=1000)),
    },
    {
        "rounded before the weight": lambda x, w: fused(rms_norm)(x, torch.ones_like(w)) * w,
        "by division": fused(lambda x, w: w * x / (x.norm(dim=-1, keepdim=True) ** 2 / len(w) + 1e-6).sqrt()),
    },
    {
        "eps of 1e-5": fused(lambda x, w: rms_norm(x, w, eps=1e-5)),
        "weight shifted by one place": lambda x, w: fused(rms_norm)(x, w.roll(1)),
        "5% too large": scaled(1.05, rms_norm),
        "one stale element": with_stale_element(fused(rms_norm)),
    },
)

VARIANCE = OpFamily(
    "variance",
    fused(lambda x: x.var(-1)),
    {
        "rows of 48": lambda _: (randn(512, 48),),
        "rows of 4,096": lambda _: (randn(64, 4096),),
        "rows of any size": lambda dtype: (randn(64, 32) * wide_factors(64, dtype)[:, None],),
    },
    {"two passes": fused(lambda x: (x - x.mean(-1, keepdim=True)).square().sum(-1) / (x.shape[-1] - 1))},
    {"Bessel's correction missing": fused(lambda x: x.var(-1, correction=0))},
)

gelu = fused(F.gelu)

GELU = OpFamily(
    "GELU",
    gelu,
    {
        "a million values": lambda _: (randn(1024, 1024),),
        "wide values": lambda _: (randn(64, 512) * 4,),
        "tiny values": lambda dtype: (randn(64, 512) * tiny_factor(dtype),),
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
        "one stale element": with_stale_element(gelu),
    },
)

FAMILIES = (LAYER_NORM, RMS_NORM, VARIANCE, GELU)
