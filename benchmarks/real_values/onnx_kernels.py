"""Correct kernels that run on ONNX Runtime. They take and return float32 arrays."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

_OPSET = 20
_IR_VERSION = 10


def _run_node(node_type, *arrays, output_count=1, **attributes):
    """Return the outputs of a graph of one node. Arrays that are None are left out."""
    feeds = {f"input{index}": np.ascontiguousarray(array) for index, array in enumerate(arrays) if array is not None}
    output_names = [f"output{index}" for index in range(output_count)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names]
    graph = helper.make_graph([helper.make_node(node_type, feeds, output_names, **attributes)], "op", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    results = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return results[0] if output_count == 1 else tuple(results)


def _gelu(x, approximate="none"):
    return _run_node("Gelu", x, approximate=approximate)


def _convolution(x, filters, bias, stride, padding, *options):
    return _run_node("Conv", x, filters, bias, strides=list(stride), pads=[*padding, *padding])


def _conv_block(x, filters, weight, bias, stride, padding, eps):
    features = _convolution(x, filters, None, stride, padding)
    statistics = (np.zeros_like(bias), np.ones_like(bias))
    normalised, _, _ = _run_node(
        "BatchNormalization", features, weight, bias, *statistics, output_count=3, epsilon=eps, training_mode=1
    )
    return _run_node("Relu", normalised)


def _mlp(x, up_weight, up_bias, down_weight, down_bias, activation):
    hidden = _run_node("Gemm", x.reshape(-1, x.shape[-1]), up_weight, up_bias, transB=1)
    if activation == "relu":
        hidden = _run_node("Relu", hidden)
    else:
        hidden = _gelu(hidden, "tanh" if activation == "gelu_tanh" else "none")
    return _run_node("Gemm", hidden, down_weight, down_bias, transB=1).reshape(x.shape)


def _attention(query, key, value, mask, is_causal, scale):
    scores = _run_node("MatMul", query, key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    return _run_node("MatMul", _run_node("Softmax", scores), value)


def _native_layer_norm(x, shape, weight, bias, eps):
    return _run_node("LayerNormalization", x, weight, bias, output_count=3, epsilon=eps)


def _reduction(node_type):
    return lambda x, axes, keepdim=False: _run_node(node_type, x, np.array(axes), keepdims=int(keepdim))


ONNX_KERNELS = {
    "aten.tanh.default": lambda x: _run_node("Tanh", x),
    "aten.gelu.default": _gelu,
    "aten.sum.dim_IntList": _reduction("ReduceSum"),
    "aten.mean.dim": _reduction("ReduceMean"),
    "aten.mm.default": lambda left, right: _run_node("MatMul", left, right),
    "aten.bmm.default": lambda left, right: _run_node("MatMul", left, right),
    "aten.addmm.default": lambda bias, left, right: _run_node("Gemm", left, right, bias),
    "aten.convolution.default": _convolution,
    "aten.native_layer_norm.default": _native_layer_norm,
    "aten._safe_softmax.default": lambda x, axis: _run_node("Softmax", x, axis=axis),
    "aten._log_softmax.default": lambda x, axis, half_to_float: _run_node("LogSoftmax", x, axis=axis),
    "layer_norm": lambda x, weight, bias, eps: _run_node("LayerNormalization", x, weight, bias, epsilon=eps),
    "gelu_new": lambda x: _gelu(x, "tanh"),
    "attention": _attention,
    "mlp": _mlp,
    "conv_block": _conv_block,
    "cross_entropy": lambda logits, labels: _run_node("SoftmaxCrossEntropyLoss", logits, labels, ignore_index=-100),
}
