"""An MLP-Mixer in two sizes, and one of its ops with a decorator. These are the trusted functions."""

import torch
from torch import nn

import optrace

# The number of blocks, and the batch, tokens and channels of the input.
SIZES = {"small": (2, (2, 12, 24)), "large": (8, (8, 196, 256))}


@optrace.op
def gated_norm(x, gate, weight):
    gated = x * torch.nn.functional.silu(gate)
    return gated * torch.rsqrt(gated.square().mean(-1, keepdim=True) + 1e-6) * weight


def make_norm_arguments(size):
    _, shape = SIZES[size]
    return [torch.randn(each_shape, requires_grad=True) for each_shape in (shape, shape, shape[-1:])]


class MixerBlock(nn.Module):
    def __init__(self, tokens, channels):
        super().__init__()
        self.token_norm = nn.LayerNorm(channels)
        self.token_mlp = make_mlp(tokens)
        self.channel_norm = nn.LayerNorm(channels)
        self.channel_mlp = make_mlp(channels)

    def forward(self, x):
        x = x + self.token_mlp(self.token_norm(x).mT).mT
        return x + self.channel_mlp(self.channel_norm(x))


def make_mlp(width):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))


def run_mixer(size, dtype="float32"):
    """Run one forward and one backward pass."""
    blocks, (batch, tokens, channels) = SIZES[size]
    model = nn.Sequential(*(MixerBlock(tokens, channels) for _ in range(blocks))).to(getattr(torch, dtype))
    model(torch.randn(batch, tokens, channels).to(getattr(torch, dtype))).square().mean().backward()
