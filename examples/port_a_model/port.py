"""Three of the model's ops, written anew. One has a bug that only a non-contiguous input shows."""

import torch
import triton
import triton.language as tl

import optrace

BLOCK = 1024


@triton.jit
def silu_kernel(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(x_ptr + offsets, mask=inside).to(tl.float32)
    tl.store(out_ptr + offsets, x / (1 + tl.exp(-x)), mask=inside)


@optrace.implements("aten.silu")
def silu(x):
    out = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    silu_kernel[(triton.cdiv(x.numel(), BLOCK),)](x.contiguous(), out, x.numel(), BLOCK=BLOCK)
    return out.to(x.dtype)


@optrace.implements("aten.mean.dim")
def mean(x, dim, keepdim=False):
    total = x.sum(dim, keepdim)
    return total * (total.numel() / x.numel())


@optrace.implements("aten.neg")
def neg(x):
    # The bug: this takes the elements to lie one after another. The rotary embedding passes half of each row.
    flat = x.as_strided((x.numel(),), (1,))
    return (0 - flat).reshape(x.shape)
