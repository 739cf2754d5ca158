"""These are the kernels of attention and of the router."""

import math

import torch

from . import references
from .arithmetic import LOG2_E, as_tf32, rounded, tiled_sum
from .registry import variants


def online_softmax(variant, scores, v, tile):
    """Return the attention output and the log of its denominator, as FlashAttention does. Scores are in base 2."""
    peak = torch.full_like(scores[..., :1], -math.inf)
    denominator, out = 0, 0
    for block, values in zip(scores.split(tile, -1), v.split(tile, -2), strict=True):
        new_peak = torch.maximum(peak, block.amax(-1, keepdim=True))
        rescale, weights = torch.exp2(peak - new_peak), torch.exp2(block - new_peak)
        if variant != "denominator_not_rescaled":
            denominator = denominator * rescale
        denominator = denominator + weights.sum(-1, keepdim=True)
        weights = rounded(weights, torch.float8_e4m3fn if variant == "probabilities_in_float8" else v.dtype)
        out = out * rescale + weights @ values.float()
        if variant == "accumulator_in_dtype":
            out = rounded(out, v.dtype)
        peak = new_peak
    return out / denominator, peak + torch.log2(denominator)


@variants(
    references.causal_attention,
    correct="plain scale_folded_in_q scores_in_dtype",
    faulty="sees_next_token wrong_head_group denominator_not_rescaled probabilities_in_float8 tf32_scores soft_cap",
)
def causal_attention(variant, q, k, v, scale):
    dtype, heads = q.dtype, torch.arange(len(q))
    groups = heads % len(k) if variant == "wrong_head_group" else heads // (len(q) // len(k))
    q, k = q.float(), k[groups].float()
    if variant == "tf32_scores":
        q, k = as_tf32(q), as_tf32(k)
    scores = q @ k.mT * (scale * LOG2_E)
    if variant == "scale_folded_in_q":
        scores = rounded(q * (scale * LOG2_E), dtype) @ k.mT
    if variant == "scores_in_dtype":
        scores = rounded(scores, dtype)
    if variant == "soft_cap":
        scores = 50 * LOG2_E * torch.tanh(scores / (50 * LOG2_E))
    future = torch.ones(scores.shape[1:], dtype=torch.bool).triu(2 if variant == "sees_next_token" else 1)
    out, _ = online_softmax(variant, scores.masked_fill(future, -math.inf), v[groups], 16)
    return out.to(dtype)


@variants(
    references.decode_attention,
    correct="plain partial_outputs_in_dtype scale_in_dtype",
    faulty="last_token_missed reads_whole_last_page merge_in_base_e accumulator_in_dtype splits_averaged",
)
def decode_attention(variant, q, k_cache, v_cache, length, scale):
    """Split the cache into four parts, attend to each, and merge the results, as flash decoding does."""
    if variant == "last_token_missed":
        length -= 1
    if variant == "reads_whole_last_page":
        length += -length % 16
    factor = rounded(scale * LOG2_E, q.dtype) if variant == "scale_in_dtype" else scale * LOG2_E
    scores = q.float() @ k_cache[:, :length].float().mT * factor
    splits = zip(scores.chunk(4, -1), v_cache[:, :length].chunk(4, -2), strict=True)
    results = [online_softmax(variant, block, values, 16) for block, values in splits]
    outs = torch.stack([out for out, _ in results])
    logs = torch.stack([log for _, log in results])
    if variant == "partial_outputs_in_dtype":
        outs = rounded(outs, q.dtype)
    if variant == "splits_averaged":
        return outs.mean(0).to(q.dtype)
    shares = torch.softmax(logs if variant == "merge_in_base_e" else logs / LOG2_E, 0)
    return (shares * outs).sum(0).to(q.dtype)


@variants(
    references.top_k_router,
    correct="plain exponentials_in_dtype",
    faulty="not_renormalised last_experts_missed eps_in_denominator logits_in_bfloat16 sum_in_dtype",
)
def top_k_router(variant, logits, k):
    dtype = logits.dtype
    scores = rounded(logits, torch.bfloat16 if variant == "logits_in_bfloat16" else dtype)
    if variant == "last_experts_missed":
        scores = scores[:, : scores.shape[-1] // 8 * 8]
    experts = scores.argsort(dim=-1, descending=True, stable=True)[:, :k].contiguous()
    exponentials = torch.exp(scores - scores.amax(-1, keepdim=True))
    if variant == "exponentials_in_dtype":
        exponentials = rounded(exponentials, dtype)
    weights = exponentials.gather(-1, experts) / exponentials.sum(-1, keepdim=True)
    total = tiled_sum(weights, 1, dtype if variant == "sum_in_dtype" else torch.float32)
    if variant == "eps_in_denominator":
        total = total + 1e-4
    return (weights if variant == "not_renormalised" else weights / total).to(dtype), experts
