"""Replacements for PyTorch's fused attention ops, each of which exists on only one kind of device.

A recorded call names whichever op PyTorch chose on the device that recorded it. These functions take that op's
arguments by name, and run on any device. `logsumexp` is the log of the sum of each query's exponentiated scores, which
the forward op saves for the backward op.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from optrace import Unsupported

_Arguments = Mapping[str, Any]


def attention(arguments: _Arguments) -> list[Tensor]:
    """Return the output and the logsumexp. The output comes from whichever attention PyTorch chooses on this device."""
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    has_mask = _mask_of(arguments) is not None
    output = F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=_score_bias(arguments) if has_mask else None,  # A mask and `is_causal` cannot be combined.
        dropout_p=arguments["dropout_p"],
        is_causal=arguments["is_causal"] and not has_mask,
        scale=arguments["scale"],
        enable_gqa=key.size(1) != query.size(1),
    )
    logsumexp = _scores(arguments).logsumexp(-1)
    return [output, logsumexp.masked_fill(logsumexp.isneginf(), 0)]  # The ops give 0 for a query that sees no key.


def attention_backward(arguments: _Arguments) -> list[Tensor | None]:
    """Return the gradients of the query, the key, the value and, if the call asks for it, the mask."""
    if arguments["dropout_p"]:
        raise Unsupported("only the device that recorded it can draw the same dropout again")
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    output_grad = _at_least_float32(arguments["grad_out"] if "grad_out" in arguments else arguments["grad_out_"])
    logsumexp = arguments["logsumexp"].flatten(2)[..., : query.size(2), None]  # Some ops pad it, or add an axis.
    weights = (_scores(arguments) - logsumexp).exp()
    row_sums = (output_grad * arguments["out"]).sum(-1, keepdim=True)
    scores_grad = weights * (output_grad @ _repeated_for_query_heads(value, query).mT - row_sums)
    scaled_grad = scores_grad * _scale_of(arguments)

    mask = _mask_of(arguments)
    wants_mask_grad = mask is not None and arguments.get("grad_input_mask", [False])[-1]
    return [
        (scaled_grad @ _repeated_for_query_heads(key, query)).to(query.dtype),
        _summed_over_heads(scaled_grad.mT @ _at_least_float32(query), key),
        _summed_over_heads(weights.mT @ output_grad, value),
        scores_grad.to(query.dtype) if wants_mask_grad else None,
    ]


def _scores(arguments: _Arguments) -> Tensor:
    query = arguments["query"]
    products = _at_least_float32(query) @ _repeated_for_query_heads(arguments["key"], query).mT
    return products * _scale_of(arguments) + _score_bias(arguments)


def _score_bias(arguments: _Arguments) -> Tensor:
    """Return what is added to the scores: the call's mask, and -Inf wherever a causal query may not see a key."""
    query: Tensor = arguments["query"]
    added = query.new_zeros(query.size(2), arguments["key"].size(2))
    if arguments["is_causal"]:
        added = added.fill_(-torch.inf).triu(1)
    mask = _mask_of(arguments)
    return added if mask is None else added + mask


def _mask_of(arguments: _Arguments) -> Tensor | None:
    mask: Tensor | None = arguments.get("attn_mask", arguments.get("attn_bias"))
    return mask


def _scale_of(arguments: _Arguments) -> float:
    return float(arguments["query"].size(-1) ** -0.5 if arguments["scale"] is None else arguments["scale"])


def _repeated_for_query_heads(keys_or_values: Tensor, query: Tensor) -> Tensor:
    """Return the tensor in at least float32, with each head repeated for all the query heads that share it."""
    return _at_least_float32(keys_or_values).repeat_interleave(query.size(1) // keys_or_values.size(1), 1)


def _summed_over_heads(gradient: Tensor, keys_or_values: Tensor) -> Tensor:
    """Return the gradient of the keys or the values, given the gradient of their repeats for the query heads."""
    return torch.unflatten(gradient, 1, (keys_or_values.size(1), -1)).sum(2).to(keys_or_values.dtype)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
