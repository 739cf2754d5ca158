"""Counts false alarms and misses on the gradients of a pretrained model's layers.

    python benchmarks/real_gradients.py [LAYER ...]

The layers of distilgpt2 are called on its real weights and activations, in float32, float16, bfloat16 and under
autocast. Each layer has several right implementations, and each of them is judged with each other one as `ref`.
Then each gradient of one of them is made 3% too large, which should fail.
"""

import itertools
import math
import sys
import tempfile
from functools import partial, wraps

import torch
import transformers
from torch.nn import functional

import optrace

TEXT = (
    "The river rose through the night, and by morning the lower fields were under water. Nobody in the village "
    "could remember a wetter spring, although the miller claimed that his grandfather had once rowed to church."
)
BLOCK = 2
HEAD_COUNT = 12
PRECISIONS = ("float32", "float16", "bfloat16", "autocast")
PLANTED_ERROR = 1.03


def fused(function):
    """Return the function as a fused kernel would compute it: in float32 inside, with one rounding at the end."""

    @wraps(function)
    def in_float32(*inputs):
        result = function(*(tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in inputs))
        return result if torch.is_autocast_enabled("cpu") else result.to(inputs[0].dtype)

    return in_float32


def layer_norm(x, weight, bias):
    return functional.layer_norm(x, weight.shape, weight, bias)


@fused
def layer_norm_by_formula(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5) * weight + bias


def layer_norm_rounded_before_weight(x, weight, bias):
    return functional.layer_norm(x, weight.shape) * weight + bias


def rms_norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def rms_norm_as_in_llama(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def mlp(activation, x, up, up_bias, down, down_bias):
    return functional.linear(activation(functional.linear(x, up.T, up_bias)), down.T, down_bias)


def mlp_in_steps(activation, x, up, up_bias, down, down_bias):
    """Sum the first product in two halves, and add each bias in a step of its own."""
    half = x.shape[-1] // 2
    hidden = x[..., :half] @ up[:half] + x[..., half:] @ up[half:]
    hidden = activation(hidden + up_bias.to(hidden.dtype))
    return hidden @ down + down_bias.to(hidden.dtype)


def gelu_in_steps(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def attention(query, key, value):
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def eager_attention(query, key, value):
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    is_future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(is_future, -math.inf).softmax(-1).to(value.dtype) @ value


def split_heads(projected):
    """Return the queries, keys and values along the first axis, each as [batch, head, token, feature]."""
    return projected.unflatten(-1, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)


def attention_block(attend, x, weight, bias, out_weight, out_bias):
    heads = split_heads(functional.linear(x, weight.T, bias))
    return functional.linear(attend(*heads).transpose(1, 2).flatten(2), out_weight.T, out_bias)


def mlps(activation, activation_in_steps):
    whole = partial(mlp, activation)
    return {"torch": whole, "in steps": partial(mlp_in_steps, activation_in_steps), "fused": fused(whole)}


ATTENTIONS = {"torch": attention, "eager": eager_attention, "fused": fused(eager_attention)}
LAYERS = {
    "layer_norm": {"torch": layer_norm, "fused": layer_norm_by_formula, "in steps": layer_norm_rounded_before_weight},
    "rms_norm": {"torch": rms_norm, "llama": rms_norm_as_in_llama, "fused": fused(rms_norm_as_in_llama)},
    "attention": ATTENTIONS,
    "attention_block": {name: partial(attention_block, attend) for name, attend in ATTENTIONS.items()},
    "gelu_mlp": mlps(partial(functional.gelu, approximate="tanh"), gelu_in_steps),
    "relu_mlp": mlps(torch.relu, lambda x: x.clamp(min=0)),  # The two differ in their gradient at 0.
}


def real_inputs():
    """Return the inputs of each layer, by its name, from one block of the model."""
    model = transformers.AutoModel.from_pretrained("distilbert/distilgpt2").eval().requires_grad_(False)
    tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(TEXT, return_tensors="pt")
    hidden_states = model(**tokens, output_hidden_states=True).hidden_states
    block, x = model.h[BLOCK], hidden_states[BLOCK]
    return {
        "layer_norm": (x, *block.ln_1.parameters()),
        "rms_norm": (x, block.ln_1.weight),
        "attention": tuple(split_heads(block.attn.c_attn(block.ln_1(x)))),
        "attention_block": (block.ln_1(x), *block.attn.parameters()),
        "gelu_mlp": (block.ln_2(x), *block.mlp.parameters()),
        "relu_mlp": (block.ln_2(x), *block.mlp.parameters()),
    }


def record(layer, inputs, precision, folder):
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    inputs = [tensor.to(dtype).clone().requires_grad_() for tensor in inputs]
    with optrace.capture(2, dir=folder), torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        optrace.op(layer)(lambda *tensors: LAYERS[layer]["torch"](*tensors))(*inputs)
    (case,) = optrace.load(folder)
    return case


def with_planted_error(function, position):
    """Return the function with the gradient of one input a little too large."""

    def faulty(*inputs):
        inputs = [tensor.view_as(tensor) for tensor in inputs]
        inputs[position].register_hook(lambda gradient: gradient * PLANTED_ERROR)
        return function(*inputs)

    return faulty


def judge_layer(layer, case, precision):
    """Yield the kind of each trial, and whether its verdict is right. Print those that are not."""
    implementations = LAYERS[layer]
    for kernel, reference in itertools.permutations(implementations, 2):
        verdict = optrace.check(case, implementations[kernel], ref=implementations[reference])
        if not verdict:
            print(f"false alarm: {layer} {precision}, {kernel} against {reference}: {verdict.reason}", flush=True)
        if verdict or verdict.is_in_backward:
            yield "right kernels", verdict.passed
    first, second, *_ = implementations.values()
    for position in range(len(case.record.args)):
        verdict = optrace.check(case, with_planted_error(first, position), ref=second)
        if verdict:
            print(f"miss: {layer} {precision}, input {position}", flush=True)
        if verdict or verdict.is_in_backward:
            yield "planted errors", not verdict.passed


def main(layers):
    results = {"right kernels": [], "planted errors": []}
    inputs = real_inputs()
    for layer, precision in itertools.product(layers, PRECISIONS):
        with tempfile.TemporaryDirectory() as folder:
            for kind, is_right in judge_layer(layer, record(layer, inputs[layer], precision, folder), precision):
                results[kind].append(is_right)
        print(f"judged {layer} in {precision}", file=sys.stderr, flush=True)
    for kind, verdicts in results.items():
        print(f"{kind}: {sum(verdicts)} of {len(verdicts)} are judged rightly")


if __name__ == "__main__":
    main(sys.argv[1:] or LAYERS)
