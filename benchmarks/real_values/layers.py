"""Whole layers as optrace ops, written as a user of PyTorch would write them.

The op `<layer>_backward` takes the gradient of the layer's result, and then the layer's own arguments.
"""

from functools import partial

import torch
from torch.nn import functional

import optrace

_ACTIVATIONS = {"gelu": functional.gelu, "gelu_tanh": partial(functional.gelu, approximate="tanh"), "relu": torch.relu}
_LABEL_HINTS = {"labels": optrace.Arg(real=True)}
_MASK_HINTS = {"mask": optrace.Arg(real=True)}
_IMAGE_HINTS = {"x": optrace.Arg(layout="NCHW")}


def gradients(function, grad, variables, *constants):
    """Return the gradient of each of `variables`, when `grad` is sent back through `function`."""
    leaves = [variable.detach().requires_grad_() for variable in variables]
    with torch.enable_grad():
        return torch.autograd.grad(function(*leaves, *constants), leaves, grad)


@optrace.op
def layer_norm(x, weight, bias, eps):
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


@optrace.op
def layer_norm_backward(grad, x, weight, bias, eps):
    return gradients(layer_norm, grad, (x, weight, bias), eps)


@optrace.op
def rms_norm(x, weight, eps):
    mean_square = x.float().pow(2).mean(-1, keepdim=True)
    return weight * (x * torch.rsqrt(mean_square + eps)).to(weight.dtype)


@optrace.op
def rms_norm_backward(grad, x, weight, eps):
    return gradients(rms_norm, grad, (x, weight), eps)


@optrace.op
def gelu_new(x):
    """Return GPT-2's GELU, in which every step is rounded to the dtype of `x`."""
    return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)))


@optrace.op
def gelu_new_backward(grad, x):
    return gradients(gelu_new, grad, (x,))


@optrace.op(args=_MASK_HINTS)
def attention(query, key, value, mask, is_causal, scale):
    return functional.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)


@optrace.op(args=_MASK_HINTS)
def attention_backward(grad, query, key, value, mask, is_causal, scale):
    return gradients(attention, grad, (query, key, value), mask, is_causal, scale)


@optrace.op(args=_MASK_HINTS)
def attention_bias_backward(grad, query, key, value, mask, is_causal, scale):
    """Return the gradients of the biases of the query, key and value projections. The key's is zero in theory."""
    input_gradients = attention_backward(grad, query, key, value, mask, is_causal, scale)
    return tuple(gradient.sum((0, 2)) for gradient in input_gradients)


@optrace.op
def mlp(x, up_weight, up_bias, down_weight, down_bias, activation):
    hidden = _ACTIVATIONS[activation](functional.linear(x, up_weight, up_bias))
    return functional.linear(hidden, down_weight, down_bias)


@optrace.op
def mlp_backward(grad, x, up_weight, up_bias, down_weight, down_bias, activation):
    """Return the gradient of `x` alone. Those of the weights are large, and `aten.mm` has cases for them."""
    return gradients(mlp, grad, (x,), up_weight, up_bias, down_weight, down_bias, activation)


@optrace.op(args=_IMAGE_HINTS)
def conv_block(x, filters, weight, bias, stride, padding, eps):
    """Return the result of a convolution, a batch norm in training mode and a ReLU."""
    features = functional.conv2d(x, filters, None, stride, padding)
    return torch.relu(functional.batch_norm(features, None, None, weight, bias, training=True, eps=eps))


@optrace.op(args=_IMAGE_HINTS)
def conv_block_backward(grad, x, filters, weight, bias, stride, padding, eps):
    return gradients(conv_block, grad, (x, filters, weight, bias), stride, padding, eps)


@optrace.op(args=_LABEL_HINTS)
def cross_entropy(logits, labels):
    return functional.cross_entropy(logits, labels)


@optrace.op(args=_LABEL_HINTS)
def cross_entropy_backward(grad, logits, labels):
    return gradients(cross_entropy, grad, (logits,), labels)


BACKWARD_OPS = {
    layer_norm: [layer_norm_backward],
    rms_norm: [rms_norm_backward],
    gelu_new: [gelu_new_backward],
    attention: [attention_backward, attention_bias_backward],
    mlp: [mlp_backward],
    conv_block: [conv_block_backward],
    cross_entropy: [cross_entropy_backward],
}
