"""PyTorch cases and kernels for the tests of verdicts."""

import pytest

import optrace

torch = pytest.importorskip("torch")


def seeded(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def record_aten(op, call):
    """Return the one case of the ATen op `op` that `call` makes."""
    with optrace.capture(2, hooks=["torch"], ops=op):
        call()
    (case,) = optrace.load("gen_case", ops=op)
    return case


def in_dtype(dtype, function):
    """Return `function` changed to compute in `dtype`, and to round its results to the dtype of its first argument."""

    def kernel(*args):
        result = function(*(arg.to(dtype) for arg in args))
        return result.to(args[0].dtype) if torch.is_tensor(result) else tuple(t.to(args[0].dtype) for t in result)

    return kernel


def gradients(function, grad, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        return torch.autograd.grad(function(*leaves), leaves, grad)


def matmul_with_rounded_sums(left, right, depth=32):
    """Return `left @ right`, with the running sum rounded to the inputs' dtype after every `depth` products."""
    total = 0
    for start in range(0, left.shape[1], depth):
        total = (total + left[:, start : start + depth].float() @ right[start : start + depth].float()).to(left.dtype)
    return total


def with_dead_channel():
    """Return normal values, except in one channel, where they are so negative that a GELU gives almost zero."""
    values = seeded(48, 192)
    values[:, 11] = -5 + 0.3 * values[:, 11]
    return values
