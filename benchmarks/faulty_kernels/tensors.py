"""Helpers for the kernels that take PyTorch tensors. They are apart so that the other kernels load without PyTorch."""

import torch

from benchmarks.faulty_kernels.pairs import normal


def tensor(*shape, dtype=torch.float32):
    """Return a tensor of seeded normal values."""
    return torch.from_numpy(normal(*shape)).to(dtype)


def trainable(*shape):
    """Return a tensor of seeded normal values that needs a gradient."""
    return tensor(*shape).requires_grad_()


def gradients(op, *arguments, incoming):
    """Send the gradient `incoming` back through `op`, and return the gradient of each argument that needs one."""
    inputs = [argument for argument in arguments if getattr(argument, "requires_grad", False)]
    return torch.autograd.grad(op(*arguments), inputs, incoming)
