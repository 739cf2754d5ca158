"""These are the kernels of the ops that reduce over a vocabulary."""

import math

import torch

from . import references
from .arithmetic import LOG2_E, rounded
from .registry import variants


def log_sum_exp(variant, x, dtype):
    """Return the log of each row's sum of exponentials. It reads one block at a time, and keeps a running maximum."""
    if variant == "split_vocabulary":
        return torch.cat([part.logsumexp(-1, keepdim=True) for part in x.chunk(8, -1)], -1).logsumexp(-1, keepdim=True)
    block_size = 2048
    if variant == "last_block_missed":
        x = x[:, : (x.shape[-1] - 1) // block_size * block_size]
    if variant == "padded_with_zeros":
        x = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32768))
    peak, total = torch.full_like(x[:, :1], -math.inf), 0
    for block in x.split(block_size, -1):
        new_peak = torch.maximum(peak, block.amax(-1, keepdim=True))
        terms = torch.exp2(block * LOG2_E - new_peak * LOG2_E) if variant == "exp2" else torch.exp(block - new_peak)
        if variant == "small_terms_skipped":
            terms = terms.masked_fill(terms < 2**-12, 0)
        if variant != "total_not_rescaled":
            total = total * torch.exp(peak - new_peak)
        total = rounded(total + terms.sum(-1, keepdim=True), dtype if variant == "sum_in_dtype" else torch.float32)
        peak = new_peak
    return peak + torch.log(total)


@variants(
    references.cross_entropy,
    correct="plain split_vocabulary row_losses_in_dtype",
    faulty="ignored_rows_counted mean_of_chunk_means last_block_missed total_not_rescaled z_loss_left_on",
)
def cross_entropy(variant, logits, labels):
    x, kept = logits.float(), labels != references.IGNORED_LABEL
    log_total = log_sum_exp(variant, x, logits.dtype)[:, 0]
    losses = log_total - x.gather(-1, labels.clamp(min=0)[:, None])[:, 0]
    if variant == "z_loss_left_on":
        losses = losses + 1e-4 * log_total**2
    losses = losses.masked_fill(~kept, 0)
    if variant == "mean_of_chunk_means":
        means = [part.sum() / mask.sum() for part, mask in zip(losses.chunk(2), kept.chunk(2), strict=True)]
        return torch.stack(means).mean().to(logits.dtype)
    losses = losses / (len(labels) if variant == "ignored_rows_counted" else kept.sum())
    if variant == "row_losses_in_dtype":
        losses = rounded(losses, logits.dtype)
    return losses.sum().to(logits.dtype)


@variants(
    references.token_log_probs,
    correct="plain exp2 split_vocabulary",
    faulty="label_not_scaled padded_with_zeros small_terms_skipped sum_in_dtype eps_inside_log",
)
def token_log_probs(variant, logits, labels, temperature):
    x = logits.float() * (1 / temperature)
    chosen = (logits.float() if variant == "label_not_scaled" else x).gather(-1, labels[:, None])
    out = (chosen - log_sum_exp(variant, x, logits.dtype))[:, 0]
    return torch.log(out.exp() + 1e-9) if variant == "eps_inside_log" else out


@variants(
    references.jsd_loss,
    correct="plain split_vocabulary row_losses_in_dtype",
    faulty="beta_swapped even_mixture eps_inside_log last_block_missed mean_over_elements",
)
def jsd_loss(variant, student, teacher, beta):
    dtype = student.dtype
    log_q = student.float() - log_sum_exp(variant, student.float(), dtype)
    log_p = teacher.float() - log_sum_exp(variant, teacher.float(), dtype)
    if variant == "beta_swapped":
        beta = 1 - beta
    share = 0.5 if variant == "even_mixture" else beta
    peak = torch.maximum(log_p, log_q)
    log_mix = peak + torch.log(share * torch.exp(log_p - peak) + (1 - share) * torch.exp(log_q - peak))
    if variant == "eps_inside_log":
        log_mix = torch.log(log_mix.exp() + 1e-8)
    terms = beta * log_p.exp() * (log_p - log_mix) + (1 - beta) * log_q.exp() * (log_q - log_mix)
    losses = rounded(terms.sum(-1), dtype if variant == "row_losses_in_dtype" else torch.float32)
    return (losses.sum() / (terms.numel() if variant == "mean_over_elements" else len(terms))).to(dtype)
