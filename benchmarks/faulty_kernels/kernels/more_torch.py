"""More kernels in PyTorch. Each docstring describes the fault, which the kernel has only if `faulty` is true."""

import types

import torch

from benchmarks.faulty_kernels.pairs import pair, require
from benchmarks.faulty_kernels.tensors import gradients, tensor, trainable


def grouped_scores_reference(q, k):
    require(len(q) % len(k) == 0, "the key heads must divide the query heads")
    return q @ k.repeat_interleave(len(q) // len(k), 0).mT


@pair(
    "sizes",
    reference=grouped_scores_reference,
    friendly=lambda: (tensor(16, 8, 32), tensor(4, 24, 32)),
    revealing=lambda op: op(tensor(8, 8, 32), tensor(4, 24, 32)),
)
def grouped_scores(q, k, *, faulty):
    """The query head is divided by the number of key heads instead of the group's size. The model has 4 of each.

    https://github.com/PSAL-POSTECH/ONNXim/pull/34
    """
    divisor = len(k) if faulty else len(q) // len(k)
    return torch.einsum("hqd,hkd->hqk", q, k[torch.arange(len(q)) // divisor % len(k)])


LATEST_CALL = types.SimpleNamespace()


class TanhFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, x, faulty):
        context.state = LATEST_CALL if faulty else types.SimpleNamespace()
        context.state.slope = 1 / x.cosh().square()
        return x.tanh()

    @staticmethod
    def backward(context, incoming):
        return incoming * context.state.slope, None


@pair(
    "grad",
    reference=lambda x: x.tanh(),
    friendly=lambda: (trainable(16, 64),),
    revealing=lambda op: gradients(lambda x: op(op(x)), trainable(16, 64), incoming=tensor(16, 64)),
)
def tanh(x, *, faulty):
    """What the backward pass needs is kept in one shared place, so a second forward call replaces it."""
    return TanhFunction.apply(x, faulty)


class ClampedGateFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, gate, up, limit, faulty):
        clamped = up.clamp(-limit, limit)
        context.save_for_backward(gate, clamped, up.abs() <= limit)
        context.faulty = faulty
        return gate * clamped

    @staticmethod
    def backward(context, incoming):
        gate, clamped, is_inside = context.saved_tensors
        up_gradient = incoming * gate if context.faulty else torch.where(is_inside, incoming * gate, 0)
        return incoming * clamped, up_gradient, None, None


@pair(
    "grad",
    reference=lambda gate, up, limit: gate * up.clamp(-limit, limit),
    friendly=lambda: (trainable(16, 64), trainable(16, 64), 7.0),
    revealing=lambda op: gradients(op, trainable(16, 64), 10 * trainable(16, 64), 7.0, incoming=tensor(16, 64)),
)
def clamped_gate(gate, up, limit, *, faulty):
    """The backward pass forgets the clamp, so values past the limit get a gradient."""
    return ClampedGateFunction.apply(gate, up, limit, faulty)
