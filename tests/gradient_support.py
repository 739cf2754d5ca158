"""Kernels with a backward pass of the test's own, and the op that most tests of gradients use."""

import pytest

torch = pytest.importorskip("torch")

# A module with a kernel for `gate`. The statement that fills the braces runs at the end of its backward pass.
KERNEL_SOURCE = """
import ctypes, time, torch

class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x.tanh() * weight

    @staticmethod
    def backward(context, incoming):
        x, weight = context.saved_tensors
        of_x, of_weight = incoming * weight * (1 - x.double().tanh() ** 2), (incoming * x.tanh()).sum(0)
        {}
        return of_x, of_weight

def gate(x, weight):
    return Gate.apply(x, weight)
"""


def normal(*shape, dtype=torch.float32, device="cpu", seed=0, requires_grad=True):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype).requires_grad_(requires_grad)


def with_backward(forward, backward):
    """Return `forward` as a kernel whose gradients are `backward(*incoming_gradients, *inputs)`."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, *inputs):
            context.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(context, *incoming):
            return backward(*incoming, *context.saved_tensors)

    return lambda *inputs: Kernel.apply(*inputs)


def gate(x, weight):
    """`weight` is broadcast over the rows of `x`."""
    return x.tanh() * weight


def gate_gradients(incoming, x, weight):
    """The right gradients of `gate`, computed in float32 or better as a fused kernel would."""
    wide = torch.promote_types(x.dtype, torch.float32)
    incoming, tanh = incoming.to(wide), x.to(wide).tanh()
    return (incoming * weight * (1 - tanh * tanh)).to(x.dtype), (incoming * tanh).sum(0).to(weight.dtype)


def gate_kernel(change=lambda of_x, of_weight: (of_x, of_weight)):
    """Return a kernel for `gate`, whose right gradients go through `change`."""
    return with_backward(gate, lambda *tensors: change(*gate_gradients(*tensors)))


def gate_inputs(**options):
    return normal(24, 40, **options), normal(40, seed=1, **options)
