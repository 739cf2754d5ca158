"""These functions emulate the arithmetic of a GPU kernel."""

import math

import torch

LOG2_E = math.log2(math.e)


def rounded(x, dtype):
    """Return `x` in float32, as it would be after a store and a load in `dtype`."""
    return torch.as_tensor(x).to(dtype).float()


def truncated(x, dtype):
    """Convert `x` to `dtype` by rounding toward zero, as a cast that drops the low bits does."""
    nearest = x.to(dtype)
    too_large = nearest.float().abs() > x.abs()
    return torch.where(too_large, torch.nextafter(nearest, torch.zeros_like(nearest)), nearest)


def as_tf32(x):
    """Keep 10 bits of each float32 mantissa, as a tensor core does in TF32 mode."""
    return (x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


def tiled_sum(x, tile, accumulator=torch.float32):
    """Sum the last axis one tile after another, with a running total of the dtype `accumulator`. Keep that axis."""
    total = torch.zeros_like(x[..., :1])
    for part in x.split(tile, -1):
        total = rounded(total + part.sum(-1, keepdim=True), accumulator)
    return total
