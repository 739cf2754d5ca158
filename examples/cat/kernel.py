"""The kernel under test. `out` arrives poisoned."""

import torch

import optrace


@optrace.implements("cat", framework="torch")
def cat(inputs, dim, out):
    torch.cat(inputs, dim, out=out)
