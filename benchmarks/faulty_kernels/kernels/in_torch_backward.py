"""PyTorch ops with a backward pass of their own. Each has the fault in its docstring only if `faulty` is true."""

import math

import torch
from torch.nn import functional

from benchmarks.faulty_kernels.pairs import pair
from benchmarks.faulty_kernels.tensors import gradients, tensor, trainable

ROWS_PER_BLOCK = 16


class SiluFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, x, faulty):
        context.save_for_backward(x)
        context.faulty = faulty
        return x * x.sigmoid()

    @staticmethod
    def backward(context, incoming):
        (x,) = context.saved_tensors
        slope = x.sigmoid() * (1 + x * (-x).sigmoid())
        return incoming.mul_(slope) if context.faulty else incoming * slope, None


def gradient_with_skip_connection(op):
    return gradients(lambda x: op(x) + x, trainable(16, 64), incoming=tensor(16, 64))


@pair(
    "grad",
    reference=lambda x: functional.silu(x),
    friendly=lambda: (trainable(16, 64),),
    revealing=gradient_with_skip_connection,
)
def silu(x, *, faulty):
    """The backward pass saves memory by overwriting the incoming gradient, which another branch may still need.

    https://github.com/linkedin/Liger-Kernel/pull/1305
    """
    return SiluFunction.apply(x, faulty)


class LayerScaleFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, faulty):
        context.save_for_backward(x, weight)
        context.faulty = faulty
        return x * weight

    @staticmethod
    def backward(context, incoming):
        x, weight = context.saved_tensors
        blocks = len(x) // ROWS_PER_BLOCK if context.faulty else math.ceil(len(x) / ROWS_PER_BLOCK)
        partial_sums = incoming.new_empty(blocks, incoming.shape[1])
        for block in range(blocks):
            rows = slice(block * ROWS_PER_BLOCK, (block + 1) * ROWS_PER_BLOCK)
            partial_sums[block] = (incoming[rows] * x[rows]).sum(0)
        return incoming * weight, partial_sums.sum(0), None


@pair(
    "grad",
    reference=lambda x, weight: x * weight,
    friendly=lambda: (trainable(32, 64), trainable(64)),
    revealing=lambda op: gradients(op, trainable(33, 64), trainable(64), incoming=tensor(33, 64)),
)
def layer_scale(x, weight, *, faulty):
    """The weight's gradient has a partial sum only for each whole block of rows.

    https://github.com/BobMcDear/attorch/issues/18
    """
    return LayerScaleFunction.apply(x, weight, faulty)


class EmbeddingFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, table, ids, faulty):
        context.save_for_backward(table, ids)
        context.faulty = faulty
        return table.index_select(0, ids)

    @staticmethod
    def backward(context, incoming):
        table, ids = context.saved_tensors
        return table.new_zeros(table.shape).index_put_((ids,), incoming, accumulate=not context.faulty), None, None


@pair(
    "grad",
    reference=lambda table, ids: functional.embedding(ids, table),
    friendly=lambda: (trainable(128, 32), torch.tensor([101, 7, 54, 23, 88, 12, 67, 102])),
    revealing=lambda op: gradients(op, trainable(8, 4), torch.tensor([5, 2, 5]), incoming=tensor(3, 4)),
)
def embedding(table, ids, *, faulty):
    """The backward pass stores each row's gradient instead of adding it, which is wrong for a repeated id."""
    return EmbeddingFunction.apply(table, ids, faulty)
