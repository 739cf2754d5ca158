"""The CPU's fused attention op and its backward op, written as separate steps so that each step can be rounded.

The two main functions take the same parameters as the ops that they replace. Other devices need no such functions: they
have no fused attention in float64, so PyTorch already runs it in steps there. `logsumexp` is the log of the sum of each
query's exponentiated scores.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    scores = _scores(query, key, is_causal, attn_mask, scale)
    return _probabilities(scores) @ _for_each_head(value, query), scores.logsumexp(-1)


def _attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    probabilities = _probabilities(_scores(query, key, is_causal, attn_mask, scale))
    row_sums = (grad.unsqueeze(-2) @ output.unsqueeze(-1)).squeeze(-1)
    scores_grad = probabilities * (grad @ _for_each_head(value, query).mT - row_sums)
    query_grad = scores_grad @ _for_each_head(key, query) * _scale_of(query, scale)
    key_grad = scores_grad.mT @ query * _scale_of(query, scale)
    return query_grad, _summed_over_heads(key_grad, key), _summed_over_heads(probabilities.mT @ grad, value)


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None) -> Tensor:
    scores = query @ _for_each_head(key, query).mT * _scale_of(query, scale)
    if is_causal:
        is_hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(is_hidden, -torch.inf)
    return scores if mask is None else scores + mask


def _probabilities(scores: Tensor) -> Tensor:
    return scores.softmax(-1).nan_to_num()  # A query that sees no key gets zeros.


def _scale_of(query: Tensor, scale: float | None) -> float:
    return float(query.size(-1) ** -0.5) if scale is None else scale


def _for_each_head(keys_or_values: Tensor, query: Tensor) -> Tensor:
    """Return the tensor with each head repeated for all the query heads that share it."""
    return keys_or_values.repeat_interleave(query.size(1) // keys_or_values.size(1), 1)


def _summed_over_heads(gradient: Tensor, keys_or_values: Tensor) -> Tensor:
    """Return the gradient of `keys_or_values`, given the gradient of the repeated heads that `_for_each_head` made."""
    return torch.unflatten(gradient, 1, (keys_or_values.size(1), -1)).sum(2)


ATTENTION_IN_STEPS: dict[str, Callable[..., Any]] = {
    "aten._scaled_dot_product_flash_attention_for_cpu.default": _attention,
    "aten._scaled_dot_product_flash_attention_for_cpu_backward.default": _attention_backward,
}
