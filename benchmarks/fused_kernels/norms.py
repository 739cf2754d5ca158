"""These are the kernels of the normalisation ops."""

import torch

from . import references
from .arithmetic import rounded, tiled_sum, truncated
from .registry import variants


@variants(
    references.rms_norm,
    correct="plain tiles rstd_in_dtype",
    faulty="eps_outside_root fixed_eps padded_width sum_in_dtype truncated_store",
)
def rms_norm(variant, x, weight, eps):
    dtype, x = x.dtype, x.float()
    total = (x * x).sum(-1, keepdim=True)
    if variant == "tiles":
        total = tiled_sum(x * x, 32)
    if variant == "sum_in_dtype":
        total = tiled_sum(x * x, 8, dtype)
    width = 2 ** (x.shape[-1] - 1).bit_length() if variant == "padded_width" else x.shape[-1]
    rstd = 1 / torch.sqrt(total / width + (1e-6 if variant == "fixed_eps" else eps))
    if variant == "eps_outside_root":
        rstd = 1 / (torch.sqrt(total / width) + eps)
    if variant == "rstd_in_dtype":
        rstd = rounded(rstd, dtype)
    out = x * rstd * weight.float()
    return truncated(out, dtype) if variant == "truncated_store" else out.to(dtype)


@variants(
    references.add_rms_norm,
    correct="plain total_in_dtype weight_folded_in_rstd",
    faulty="stale_residual variance_before_add last_vector_not_summed total_in_bfloat16 mean_subtracted",
)
def add_rms_norm(variant, x, residual, weight, eps):
    dtype, total = x.dtype, x.float() + residual.float()
    if variant == "total_in_dtype":
        total = rounded(total, dtype)
    if variant == "total_in_bfloat16":
        total = rounded(total, torch.bfloat16)
    summed = residual.float() if variant == "variance_before_add" else total
    if variant == "last_vector_not_summed":
        summed = total[:, :-8]
    if variant == "mean_subtracted":
        summed = total - total.mean(-1, keepdim=True)
    rstd = torch.rsqrt(tiled_sum(summed * summed, 128) / x.shape[-1] + eps)
    out = total * (rstd * weight.float()) if variant == "weight_folded_in_rstd" else total * rstd * weight.float()
    return out.to(dtype), residual.clone() if variant == "stale_residual" else total.to(dtype)


@variants(
    references.rms_norm_backward,
    correct="plain partial_sums_per_block unit_in_dtype",
    faulty="weight_sum_in_dtype last_row_not_summed projection_without_weight eps_left_out no_projection",
)
def rms_norm_backward(variant, grad, x, weight, eps):
    dtype, grad, x = x.dtype, grad.float(), x.float()
    rstd = torch.rsqrt((x * x).mean(-1, keepdim=True) + (0 if variant == "eps_left_out" else eps))
    unit = rounded(x * rstd, dtype) if variant == "unit_in_dtype" else x * rstd
    scaled = grad * weight.float()
    projected = grad if variant == "projection_without_weight" else scaled
    projection = 0 if variant == "no_projection" else (projected * x).sum(-1, keepdim=True) / x.shape[-1]
    grad_x = rstd * scaled - rstd**3 * projection * x
    terms = (grad * unit).T
    grad_weight = terms[:, :-1].sum(-1) if variant == "last_row_not_summed" else terms.sum(-1)
    if variant == "partial_sums_per_block":
        grad_weight = tiled_sum(terms, 4)[:, 0]
    if variant == "weight_sum_in_dtype":
        grad_weight = tiled_sum(terms, 1, dtype)[:, 0]
    return grad_x.to(dtype), grad_weight.to(dtype)


def welford(x, merge_means):
    """Return each row's mean and sum of squared deviations. It merges the statistics of tiles, one at a time."""
    count, mean, squares = 0, 0, 0
    for tile in x.split(32, -1):
        size, tile_mean = tile.shape[-1], tile.mean(-1, keepdim=True)
        delta = tile_mean - mean
        squares = squares + ((tile - tile_mean) ** 2).sum(-1, keepdim=True)
        if merge_means:
            squares = squares + delta**2 * count * size / (count + size)
        count += size
        mean = mean + delta * size / count
    return mean, squares


@variants(
    references.layer_norm,
    correct="plain scale_and_shift affine_in_dtype",
    faulty="unbiased_variance merge_ignores_means padding_in_variance fixed_eps truncated_store",
)
def layer_norm(variant, x, weight, bias, eps):
    dtype, x, width = x.dtype, x.float(), x.shape[-1]
    mean, squares = welford(x, merge_means=variant != "merge_ignores_means")
    if variant == "padding_in_variance":
        squares = squares + (-width % 512) * mean**2
    variance = squares / (width - 1 if variant == "unbiased_variance" else width)
    rstd = torch.rsqrt(variance + (1e-12 if variant == "fixed_eps" else eps))
    unit = x * rstd - mean * rstd if variant == "scale_and_shift" else (x - mean) * rstd
    if variant == "affine_in_dtype":
        return unit.to(dtype) * weight + bias
    out = unit * weight.float() + bias.float()
    return truncated(out, dtype) if variant == "truncated_store" else out.to(dtype)
