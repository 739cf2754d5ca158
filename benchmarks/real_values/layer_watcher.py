"""Collects the inputs and incoming gradients of a model's layers, so that the ops of `layers` can be called on them."""

import math

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from benchmarks.real_values import layers

# The logits of a language model are large, so its loss is taken in chunks of rows, and only a few chunks are kept.
_LOSS_CHUNK_ROWS = 8
_LOSS_CHUNK_COUNT = 3


def _mlp_call(x, up, down, activation):
    return layers.mlp, (x, up.weight, up.bias, down.weight, down.bias, activation)


def _layer_call(module, x):
    """Return the op and the arguments that compute `module(x)`, or None if no op does."""
    match type(module).__name__:
        case "LayerNorm":
            return layers.layer_norm, (x, module.weight, module.bias, module.eps)
        case "T5LayerNorm":
            return layers.rms_norm, (x, module.weight, module.variance_epsilon)
        case "NewGELUActivation":
            return layers.gelu_new, (x,)
        case "GPT2MLP":
            up, down = module.c_fc, module.c_proj
            return layers.mlp, (x, up.weight.T, up.bias, down.weight.T, down.bias, "gelu_tanh")
        case "FFN":
            return _mlp_call(x, module.lin1, module.lin2, "gelu")
        case "Dinov2MLP" | "ViTMLP":
            return _mlp_call(x, module.fc1, module.fc2, "gelu")
        case "T5DenseActDense":
            return _mlp_call(x, module.wi, module.wo, "relu")
        case "ResNetConvLayer" if isinstance(module.activation, torch.nn.ReLU):
            conv, norm = module.convolution, module.normalization
            return layers.conv_block, (x, conv.weight, norm.weight, norm.bias, conv.stride, conv.padding, norm.eps)
    return None


class LayerWatcher(TorchFunctionMode):
    """A context for one training step. Afterwards, `calls` lists each forward and backward op with its arguments."""

    def __init__(self, model):
        super().__init__()
        self.calls = []
        for module in model.modules():
            module.register_forward_hook(self._watch_module)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function is functional.scaled_dot_product_attention:
            options = (kwargs.get("attn_mask"), kwargs.get("is_causal", False), kwargs.get("scale"))
            self._add_calls(layers.attention, (*args, *options), result)
        elif function is functional.cross_entropy:
            self._watch_loss(*args, result)
        return result

    def _watch_module(self, module, args, result):
        if not args:
            return
        call = _layer_call(module, args[0])
        if call is not None:
            self._add_calls(*call, result)

    def _watch_loss(self, logits, labels, loss):
        step = math.ceil(len(labels) / _LOSS_CHUNK_ROWS)
        starts = [start for start in range(step) if (labels[start::step] >= 0).any()]
        for start in starts[:_LOSS_CHUNK_COUNT]:
            self._add_calls(layers.cross_entropy, (logits[start::step].contiguous(), labels[start::step]), loss)

    def _add_calls(self, layer, args, result):
        """Add the forward call now, and the backward calls when the gradient of `result` arrives."""
        detached_args = [value.detach() if torch.is_tensor(value) else value for value in args]
        self.calls.append((layer, detached_args))

        def add_backward_calls(grad):
            for backward_op in layers.BACKWARD_OPS[layer]:
                self.calls.append((backward_op, [grad.clone(), *detached_args]))

        result.register_hook(add_backward_calls)
