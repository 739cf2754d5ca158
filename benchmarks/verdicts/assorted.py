"""Further ops and odd shapes: position embeddings, MLPs, gradients, recurrences, optimiser steps.

Each family lists an op's name, its reference, its inputs, its correct kernels and its faulty ones, in that order.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randn

from benchmarks.verdicts.trials import (
    OpFamily,
    fused,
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


def rotary_tables(x: Tensor, base: float = 1e4, start: int = 0) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines by which a rotary embedding turns each position of `x`."""
    length, half = x.shape[-2], x.shape[-1] // 2
    angles = torch.arange(start, start + length).double()[:, None] * base ** -(torch.arange(half).double() / half)
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def rope(x: Tensor, **table: float) -> Tensor:
    cos, sin = rotary_tables(x, **table)
    left, right = x.chunk(2, -1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)


ROPE = OpFamily(
    "rotary embedding",
    fused(rope),
    {
        "normal values": lambda _: (randn(2, 3, 200, 80),),
        "outlier channels": lambda _: (outlier_channels(1, 5, 70, 128, factor=40),),
    },
    {"eager": rope, "in float64": in_double(rope)},
    {
        "positions off by one": fused(lambda x: rope(x, start=1)),
        "wrong base": fused(lambda x: rope(x, base=1.1e4)),
        "one stale element": with_stale_element(fused(rope)),
    },
)


def swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, act=F.silu) -> Tensor:
    return (act(x @ gate) * (x @ up)) @ down


def mlp_inputs(token_count: int) -> tuple[Tensor, ...]:
    return randn(token_count, 200), randn(200, 520) / 14, randn(200, 520) / 14, randn(520, 200) / 23


MLP = OpFamily(
    "gated MLP",
    fused(swiglu),
    {"3 tokens": lambda _: mlp_inputs(3), "77 tokens": lambda _: mlp_inputs(77)},
    {"eager": swiglu, "in float64": in_double(swiglu)},
    {
        "gate and up swapped": fused(lambda x, gate, up, down: swiglu(x, up, gate, down)),
        "GELU for SiLU": fused(lambda *args: swiglu(*args, act=F.gelu)),
        "1.5% too large": scaled(1.015, swiglu),
        "inputs through float16": with_inputs_through(torch.float16, fused(swiglu)),
    },
)

log_softmax = fused(lambda x: x.log_softmax(-1))

LOG_SOFTMAX = OpFamily(
    "log softmax",
    log_softmax,
    {
        "normal logits": lambda _: (randn(33, 3001),),
        "confident rows": lambda _: (randn(300, 7) * 6,),
        "half masked": lambda _: ((randn(40, 333) * 3).masked_fill(rand(40, 333) < 0.6, -math.inf),),
    },
    {
        "by logsumexp": fused(lambda x: x - x.logsumexp(-1, keepdim=True)),
        "log of softmax": fused(lambda x: x.softmax(-1).log()),
    },
    {
        "base 2": scaled(math.log2(math.e), lambda x: x.log_softmax(-1)),
        "sum left out": fused(lambda x: x - x.amax(-1, keepdim=True)),
        "one stale element": with_stale_element(log_softmax),
    },
)


def softmax_grad(logits: Tensor, grad: Tensor) -> Tensor:
    p = logits.softmax(-1)
    return p * (grad - (p * grad).sum(-1, keepdim=True))


def softmax_grad_multiplied_out(logits: Tensor, grad: Tensor) -> Tensor:
    p = logits.softmax(-1)
    return p * grad - p * (p * grad).sum(-1, keepdim=True)


SOFTMAX_BACKWARD = OpFamily(
    "softmax backward",
    fused(softmax_grad),
    {
        "normal logits": lambda _: (randn(50, 300), randn(50, 300)),
        "peaked rows": lambda _: (randn(50, 300) * 4, randn(50, 300)),
    },
    {
        "multiplied out": fused(softmax_grad_multiplied_out),
        "in float64": in_double(softmax_grad),
    },
    {"sum left out": fused(lambda x, g: x.softmax(-1) * g), "4% too small": scaled(0.96, softmax_grad)},
)


def batch_norm(x: Tensor, correction: int = 0, axes: tuple[int, ...] = (0, 2, 3)) -> Tensor:
    return (x - x.mean(axes, keepdim=True)) * (x.var(axes, correction=correction, keepdim=True) + 1e-5).rsqrt()


BATCH_NORM = OpFamily(
    "batch norm",
    fused(lambda x: F.batch_norm(x, None, None, training=True)),
    {
        "small maps": lambda _: (randn(3, 50, 3, 3),),
        "large maps": lambda _: (randn(5, 6, 45, 45) + 1,),
        "a mean of 100": lambda _: (randn(6, 12, 9, 9) * 3 + 100,),
    },
    {"two passes": fused(batch_norm), "in float64": in_double(batch_norm)},
    {
        "Bessel's correction added": fused(lambda x: batch_norm(x, correction=1)),
        "statistics of each image": fused(lambda x: batch_norm(x, axes=(2, 3))),
    },
)


def recurrence(decay: Tensor, x: Tensor, restart: int | None = None) -> Tensor:
    """Compute `state = decay * state + x` along axis 1. At the step `restart`, the earlier state is lost."""
    states = [x[:, 0]]
    for step in range(1, x.shape[1]):
        carried = 0 if step == restart else decay[:, step] * states[-1]
        states.append(carried + x[:, step])
    return torch.stack(states, 1)


def parallel_recurrence(decay: Tensor, x: Tensor) -> Tensor:
    """Compute `recurrence` by a scan whose shift doubles at each level."""
    for level in range((x.shape[1] - 1).bit_length()):
        shift = (0, 0, 2**level, -(2**level))
        x, decay = x + decay * F.pad(x, shift), decay * F.pad(decay, shift, value=1)
    return x


RECURRENCE = OpFamily(
    "linear recurrence",
    fused(recurrence),
    {
        "slow decay": lambda _: (1 - rand(2, 300, 24) / 50, randn(2, 300, 24)),
        "channels of any size": lambda dtype: (rand(3, 90, 40), randn(3, 90, 40) * wide_factors(40, dtype)),
    },
    {"parallel scan": fused(parallel_recurrence)},
    {
        "state lost between chunks": fused(lambda decay, x: recurrence(decay, x, restart=64)),
        "one stale element": with_stale_element(fused(recurrence)),
    },
)

bmm = fused(torch.matmul)


def heavy_tailed(*shape: int) -> Tensor:
    return randn(shape) * (1.2 * randn(shape)).exp()


BATCHED_MATMUL = OpFamily(
    "batched matmul",
    bmm,
    {
        "3 by 3 results": lambda _: (randn(700, 3, 150), randn(700, 150, 3)),
        "batches of any size": lambda dtype: (
            randn(30, 5, 99) * wide_factors(30, dtype).view(-1, 1, 1),
            randn(30, 99, 6),
        ),
        "heavy tails": lambda _: (heavy_tailed(3, 70, 333), heavy_tailed(3, 333, 50)),
        "rows and columns of any size": lambda dtype: (
            randn(1, 90, 200) * wide_factors(90, dtype).sqrt()[:, None],
            randn(1, 200, 110) * wide_factors(110, dtype).sqrt(),
        ),
        "a vector of any sizes": lambda dtype: (
            randn(1, 500, 200) * wide_factors(500, dtype).sqrt()[:, None],
            randn(200),
        ),
        "tiny values": lambda dtype: (randn(2, 37, 777) * tiny_factor(dtype), randn(2, 777, 41)),
    },
    {"in float64": in_double(torch.matmul)},
    {
        "last term dropped": fused(lambda a, b: F.pad(a[..., :-1], (0, 1)) @ b),
        "last element unwritten": overwritten(bmm, (-1, -1), lambda _: 0),
        "one stale element": with_stale_element(bmm),
    },
)


def spectrum(x: Tensor) -> Tensor:
    return torch.view_as_real(torch.fft.rfft(x))


def spectrum_by_definition(x: Tensor) -> Tensor:
    length = x.shape[-1]
    angles = torch.outer(torch.arange(length), torch.arange(length // 2 + 1)).double() * (-2 * math.pi / length)
    return torch.stack([x @ angles.cos().to(x.dtype), x @ angles.sin().to(x.dtype)], -1)


FOURIER = OpFamily(
    "Fourier transform",
    fused(spectrum),
    {
        "noise": lambda _: (randn(9, 600),),
        "a tone over noise": lambda _: (torch.arange(600).mul(math.pi / 10).sin() + randn(9, 600) / 100,),
    },
    {"by definition": fused(spectrum_by_definition)},
    {
        "conjugated": fused(lambda x: spectrum(x) * torch.tensor([1, -1])),
        "one stale element": with_stale_element(fused(spectrum)),
    },
)


def adam(p: Tensor, m: Tensor, v: Tensor, eps: float = 1e-8) -> Tensor:
    return p - 1e-3 * m / (v.abs().sqrt() + eps)


ADAM = OpFamily(
    "Adam step",
    fused(adam),
    {"a flat buffer": lambda _: (randn(100_003) / 50, randn(100_003) / 100, (rand(100_003) + 0.1) / 1e3)},
    {"eager": adam, "by a reciprocal": fused(lambda p, m, v: p - m * (1e-3 / (v.sqrt() + 1e-8)))},
    {
        "no update": lambda p, m, v: p,
        "last 3 elements skipped": lambda p, m, v: torch.cat([fused(adam)(p, m, v)[:-3], p[-3:]]),
    },
)


def unit_length(x: Tensor) -> Tensor:
    return x / x.square().sum().sqrt()


CLIPPING = OpFamily(
    "gradient clipping",
    fused(unit_length),
    {"a matrix": lambda _: (randn(300, 700),), "a vector": lambda _: (randn(5000),)},
    {
        "by the built-in norm": fused(lambda x: x / x.norm()),
        "summed in turn": fused(lambda x: x * running_sum(x.flatten().square())[-1].rsqrt()),
    },
    {"last eighth left out": fused(lambda x: x / x.flatten()[: -x.numel() // 8].square().sum().sqrt())},
)

FAMILIES = (
    ROPE,
    MLP,
    LOG_SOFTMAX,
    SOFTMAX_BACKWARD,
    BATCH_NORM,
    RECURRENCE,
    BATCHED_MATMUL,
    FOURIER,
    ADAM,
    CLIPPING,
)
