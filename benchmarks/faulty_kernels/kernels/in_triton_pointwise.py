"""Pointwise kernels in Triton. Each has the fault in its launcher's docstring only if `faulty` is true."""

import torch
import triton
import triton.language as tl

from benchmarks.faulty_kernels.pairs import pair
from benchmarks.faulty_kernels.raw_memory import result_and_overrun
from benchmarks.faulty_kernels.tensors import gradients, tensor, trainable

BLOCK_SIZE = 256


def grid_for(x):
    return (triton.cdiv(x.numel(), BLOCK_SIZE),)


@triton.jit
def sigmoid_kernel(x_ptr, out_ptr, count, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, offsets < count, other=0.0)
    tl.store(out_ptr + offsets, 1 / (1 + tl.exp(-x)), None if FAULTY else offsets < count)


@pair(
    "memory",
    reference=lambda x: x.sigmoid(),
    friendly=lambda: (tensor(8, 128),),
    revealing=lambda op: result_and_overrun(torch, op, tensor(8, 100)),
)
def sigmoid(x, *, faulty):
    """The store has no mask. The result is right, but the last block writes past its buffer."""
    out = torch.empty(x.numel(), dtype=x.dtype)
    sigmoid_kernel[grid_for(x)](x.contiguous(), out, x.numel(), BLOCK_SIZE, faulty)
    return out.view(x.shape)


@triton.jit
def leaky_relu_kernel(x_ptr, values_ptr, out_ptr, slope, count, BLOCK: tl.constexpr):
    """Store the values, multiplied by `slope` where `x` is not positive. This serves both passes."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, offsets < count)
    values = tl.load(values_ptr + offsets, offsets < count)
    tl.store(out_ptr + offsets, tl.where(x > 0, values, values * slope), offsets < count)


def launch_leaky_relu(x, values, slope):
    out = x.new_empty(x.shape)
    leaky_relu_kernel[grid_for(x)](x, values, out, slope, x.numel(), BLOCK_SIZE)
    return out


class LeakyReluFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, x, slope, faulty):
        context.save_for_backward(x)
        context.slope = slope
        context.faulty = faulty
        return launch_leaky_relu(x, x, slope)

    @staticmethod
    def backward(context, incoming):
        (x,) = context.saved_tensors
        return launch_leaky_relu(x, incoming if context.faulty else incoming.contiguous(), context.slope), None, None


@pair(
    "grad",
    reference=lambda x, slope: torch.nn.functional.leaky_relu(x, slope),
    friendly=lambda: (trainable(8, 64), 0.1),
    revealing=lambda op: gradients(op, trainable(8, 64), 0.1, incoming=tensor(8, 128)[:, :64]),
)
def leaky_relu(x, slope, *, faulty):
    """The backward pass assumes that the incoming gradient is contiguous, which it is not after `cat` or `sum`.

    https://github.com/pytorch/pytorch/issues/194719
    """
    return LeakyReluFunction.apply(x.contiguous(), slope, faulty)
