"""The ops that the benchmark records, with the formula of each: its mathematics, written for NumPy arrays."""

import operator

import torch

from benchmarks.real_values import layers
from benchmarks.real_values.formulas import attention, convolution, linear, norms, pointwise, softmax

FORMULAS = {
    "aten.add.Tensor": pointwise.add,
    "aten.mul.Tensor": pointwise.multiply,
    "aten.div.Scalar": pointwise.divide,
    "aten.pow.Tensor_Scalar": pointwise.power,
    "aten.rsqrt.default": pointwise.rsqrt,
    "aten.tanh.default": pointwise.tanh,
    "aten.tanh_backward.default": pointwise.tanh_backward,
    "aten.gelu.default": pointwise.gelu,
    "aten.gelu_backward.default": pointwise.gelu_backward,
    "aten.sum.dim_IntList": linear.sum_over,
    "aten.mean.dim": linear.mean_over,
    "aten.mm.default": linear.matmul,
    "aten.bmm.default": linear.matmul,
    "aten.addmm.default": linear.addmm,
    "aten.embedding_dense_backward.default": linear.embedding_backward,
    "aten.convolution.default": convolution.convolution,
    "aten.convolution_backward.default": convolution.convolution_backward,
    "aten.native_layer_norm.default": norms.native_layer_norm,
    "aten.native_layer_norm_backward.default": norms.native_layer_norm_backward,
    "aten.native_batch_norm.default": norms.native_batch_norm,
    "aten.native_batch_norm_backward.default": norms.native_batch_norm_backward,
    "aten._safe_softmax.default": softmax.softmax,
    "aten._softmax_backward_data.default": softmax.softmax_backward,
    "aten._log_softmax.default": softmax.log_softmax,
    "aten._log_softmax_backward_data.default": softmax.log_softmax_backward,
    "aten._scaled_dot_product_flash_attention_for_cpu.default": attention.flash_attention,
    "aten._scaled_dot_product_flash_attention_for_cpu_backward.default": attention.flash_attention_backward,
    "layer_norm": norms.layer_norm,
    "layer_norm_backward": norms.layer_norm_backward,
    "rms_norm": norms.rms_norm,
    "rms_norm_backward": norms.rms_norm_backward,
    "gelu_new": pointwise.gelu_new,
    "gelu_new_backward": pointwise.gelu_new_backward,
    "attention": attention.attention,
    "attention_backward": attention.attention_backward,
    "attention_bias_backward": attention.attention_bias_backward,
    "mlp": linear.mlp,
    "mlp_backward": linear.mlp_backward,
    "conv_block": convolution.conv_block,
    "conv_block_backward": convolution.conv_block_backward,
    "cross_entropy": softmax.cross_entropy,
    "cross_entropy_backward": softmax.cross_entropy_backward,
}

_UPDATED_POSITIONS = {"aten.native_batch_norm.default": (3, 4)}


def recorded_function(op):
    """Return the ATen op or the decorated layer that was recorded under the name `op`."""
    return operator.attrgetter(op)(torch.ops if op.startswith("aten.") else layers)


def updated_arguments(op, args):
    """Return the tensors among `args` that the op changes in place."""
    return [args[position] for position in _UPDATED_POSITIONS.get(op, ())]
