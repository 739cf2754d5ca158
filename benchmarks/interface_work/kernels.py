"""Correct kernels, whose results differ from the trusted ones by rounding."""

import torch

import optrace


def gated_norm(x, gate, weight):
    gated = x * gate * torch.sigmoid(gate)
    return weight * gated / torch.sqrt((gated * gated).mean(-1, keepdim=True) + 1e-6)


@optrace.implements("aten.silu")
def silu(x):
    return x / (1 + torch.exp(-x))


@optrace.implements("aten.addmm")
def addmm(bias, x, weight):
    return x @ weight + bias
