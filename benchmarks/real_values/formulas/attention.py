"""Formulas of attention. `calc` is the arithmetic, which may have one flaw.

Queries, keys and values have the axes sample, head, token and feature.
"""

from benchmarks.real_values.formulas.linear import sum_over
from benchmarks.real_values.formulas.pointwise import exp
from benchmarks.real_values.formulas.softmax import softmax_and_logsumexp


def _score_scale(calc, query, scale):
    if scale is None:
        scale = query.shape[-1] ** -0.5
    if calc.has_flaw("scores are scaled by 1% too much"):
        return 1.01 * scale
    if calc.has_flaw("scores are scaled for one feature fewer"):
        return scale * (query.shape[-1] / (query.shape[-1] - 1)) ** 0.5
    return scale


def _hide(calc, scores, is_visible):
    if calc.has_flaw("hidden scores are only lowered by 10"):
        return calc.xp.where(is_visible, scores, scores - 10)
    return calc.xp.where(is_visible, scores, -calc.xp.inf)


def _apply_mask(calc, scores, mask):
    if calc.has_flaw("mask is shifted by one key"):
        mask = calc.xp.concatenate([mask[..., :1], mask[..., :-1]], axis=-1)
    if calc.has_flaw("every sample gets the first one's mask"):
        mask = mask[:1]
    if mask.dtype == bool:
        return _hide(calc, scores, mask)
    return calc.store(scores + mask)


def _scores(calc, query, key, mask, is_causal, scale):
    scores = calc.store(calc.matmul(query, key.mT) * _score_scale(calc, query, scale))
    if calc.has_flaw("scores are capped softly at 50"):
        scores = 50 * calc.xp.tanh(scores / 50)
    if mask is not None:
        scores = _apply_mask(calc, scores, mask)
    query_positions = calc.xp.arange(query.shape[-2])[:, None]
    key_positions = calc.xp.arange(key.shape[-2])
    if is_causal:
        lookahead = 1 if calc.has_flaw("causal mask shows the next key") else 0
        scores = _hide(calc, scores, key_positions <= query_positions + lookahead)
    if calc.has_flaw("keys over 24 positions back are hidden"):
        scores = _hide(calc, scores, query_positions - key_positions <= 24)
    return scores


def flash_attention(calc, query, key, value, dropout=0.0, is_causal=False, attn_mask=None, scale=None):
    scores = _scores(calc, query, key, attn_mask, is_causal, scale)
    probabilities, logsumexp = softmax_and_logsumexp(calc, scores, -1)
    if calc.has_flaw("last head reads the values of the head before it"):
        value = calc.xp.concatenate([value[:, :-1], value[:, -2:-1]], axis=1)
    return calc.matmul(calc.store(probabilities), value), logsumexp[..., 0]


def _gradients(calc, grad, query, key, value, probabilities, result, scale):
    row_sums = calc.sum(grad * result, (-1,))
    if calc.has_flaw("softmax's gradient lacks the row's sum"):
        row_sums = 0
    scores_grad = calc.store(probabilities * (calc.store(calc.matmul(grad, value.mT)) - row_sums))
    scale = _score_scale(calc, query, scale)
    key_scale = 1 if calc.has_flaw("key's gradient is not scaled") else scale
    query_grad = calc.matmul(scores_grad, key) * scale
    key_grad = calc.matmul(scores_grad.mT, query) * key_scale
    if calc.has_flaw("value's gradient skips the first query"):
        return query_grad, key_grad, calc.matmul(probabilities[..., 1:, :].mT, grad[..., 1:, :])
    return query_grad, key_grad, calc.matmul(probabilities.mT, grad)


def flash_attention_backward(
    calc, grad, query, key, value, result, logsumexp, dropout, is_causal, attn_mask=None, scale=None
):
    # `logsumexp` fits the unrounded scores of the forward kernel, so an honest kernel does not round them here.
    scores = _scores(calc.fused(), query, key, attn_mask, is_causal, scale)
    probabilities = calc.store(exp(calc, scores - logsumexp[..., None]))
    return _gradients(calc, grad, query, key, value, probabilities, result, scale)


def attention(calc, query, key, value, mask, is_causal, scale):
    result, _ = flash_attention(calc, query, key, value, is_causal=is_causal, attn_mask=mask, scale=scale)
    return result


def attention_backward(calc, grad, query, key, value, mask, is_causal, scale):
    probabilities, _ = softmax_and_logsumexp(calc, _scores(calc, query, key, mask, is_causal, scale), -1)
    probabilities = calc.store(probabilities)
    result = calc.store(calc.matmul(probabilities, value))
    return _gradients(calc, grad, query, key, value, probabilities, result, scale)


def attention_bias_backward(calc, *args):
    return tuple(sum_over(calc, calc.store(gradient), (0, 2)) for gradient in attention_backward(calc, *args))
