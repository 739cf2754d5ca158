"""Correct kernels that are built from PyTorch's smaller ops: its decompositions, and eager attention."""

import torch
from torch._decomp import decomposition_table

from benchmarks.real_values.layers import gradients
from benchmarks.real_values.operators import recorded_function

_DECOMPOSED_OPS = (
    "aten.tanh_backward.default",
    "aten.gelu.default",
    "aten.gelu_backward.default",
    "aten.addmm.default",
    "aten.embedding_dense_backward.default",
    "aten.native_layer_norm.default",
    "aten.native_layer_norm_backward.default",
    "aten.native_batch_norm.default",
    "aten.native_batch_norm_backward.default",
    "aten._softmax_backward_data.default",
    "aten._log_softmax.default",
    "aten._log_softmax_backward_data.default",
)
DECOMPOSITIONS = {op: decomposition_table[recorded_function(op)] for op in _DECOMPOSED_OPS}


def _eager_attention(query, key, value, mask, is_causal, scale):
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    lowest = torch.finfo(scores.dtype).min
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), lowest)
    if mask is not None:
        scores = scores.masked_fill(~mask, lowest) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1, dtype=torch.float32).to(query.dtype) @ value


def _eager_attention_backward(grad, query, key, value, *options):
    return gradients(_eager_attention, grad, (query, key, value), *options)


def _eager_attention_bias_backward(*args):
    return tuple(gradient.sum((0, 2)) for gradient in _eager_attention_backward(*args))


EAGER_KERNELS = {
    "attention": _eager_attention,
    "attention_backward": _eager_attention_backward,
    "attention_bias_backward": _eager_attention_bias_backward,
}
