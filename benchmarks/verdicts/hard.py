"""Ill-conditioned ops: right answers differ by more than two arrays alone can explain.

Each family lists an op's name, its reference, its inputs, its correct kernels and its faulty ones, in that order.
"""

import torch
import torch.nn.functional as F
from torch import randn

from benchmarks.verdicts.attention import eager_attention, flash_attention
from benchmarks.verdicts.linear import split_k
from benchmarks.verdicts.norms import layer_norm, two_pass, welford, with_weight_and_bias
from benchmarks.verdicts.trials import OpFamily, fused, in_double, overwritten, running_sum, scaled, with_stale_element

OFFSET_NORM = OpFamily(
    "layer norm",
    layer_norm,
    {"a mean of 1,000": lambda _: with_weight_and_bias(randn(48, 384) * 2 + 1000)},
    {"two passes": fused(two_pass), "Welford": fused(welford), "in float64": in_double(two_pass)},
    {"2% too large": scaled(1.02, two_pass), "one stale element": with_stale_element(layer_norm)},
)

SHARP_ATTENTION = OpFamily(
    "attention",
    fused(eager_attention),
    {"scores in the hundreds": lambda _: (randn(2, 96, 48) * 16, randn(2, 96, 48) * 16, randn(2, 96, 48))},
    {
        "flash": flash_attention,
        "features reversed": fused(lambda q, k, v: eager_attention(q.flip(-1), k.flip(-1), v)),
        "in float64": in_double(eager_attention),
    },
    {
        "scale 10% off": fused(lambda q, k, v: eager_attention(q * 1.1, k, v)),
        "one stale element": with_stale_element(fused(eager_attention)),
    },
)

EAGER_ATTENTION = OpFamily(
    "eager attention",
    eager_attention,
    {"peaked scores": lambda _: (randn(3, 160, 32) * 6, randn(3, 160, 32), randn(3, 160, 32))},
    {"flash": flash_attention, "fused": fused(eager_attention)},
    {
        "5% too large": scaled(1.05, eager_attention),
        "last row unwritten": overwritten(eager_attention, (-1, -1), lambda _: 0),
    },
)

saturated = fused(lambda a, b: (a @ b).tanh())

SATURATED = OpFamily(
    "matmul + tanh",
    saturated,
    {"mostly saturated": lambda _: (randn(96, 700) * 8, randn(700, 96))},
    {"split K": fused(lambda a, b: sum(split_k(a, b, 5)).tanh())},
    {"clipped for tanh": fused(lambda a, b: F.hardtanh(a @ b))},
)

CENTRED_SUM = OpFamily(
    "sum of centred values",
    fused(lambda x: (x - x.mean(-1, keepdim=True)).sum(-1)),
    {"a true result of zero": lambda _: (randn(200, 500),)},
    {"in turn": fused(lambda x: running_sum(x - x.mean(-1, keepdim=True))[..., -1])},
    {"not centred": fused(lambda x: x.sum(-1))},
)


def ill_conditioned_system(_: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a matrix whose condition number is 1,000, and right-hand sides for it."""
    left, right = (torch.linalg.qr(randn(60, 60)).Q for _ in range(2))
    return left * torch.logspace(0, -3, 60) @ right, randn(60, 20) / 10


SOLVE = OpFamily(
    "linear solve",
    fused(torch.linalg.solve),
    {"a condition number of 1,000": ill_conditioned_system},
    {"rows reversed": fused(lambda a, b: torch.linalg.solve(a.flip(0), b.flip(0)))},
    {
        "transposed": fused(lambda a, b: torch.linalg.solve(a.T, b)),
        "2% too large": scaled(1.02, torch.linalg.solve),
    },
)

FAMILIES = (OFFSET_NORM, SHARP_ATTENTION, EAGER_ATTENTION, SATURATED, CENTRED_SUM, SOLVE)
