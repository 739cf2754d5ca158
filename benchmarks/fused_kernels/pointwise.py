"""These are the kernels of RoPE, the activations, the convolution and the optimiser."""

import math

import torch
import torch.nn.functional as F

from . import references
from .arithmetic import LOG2_E, as_tf32, rounded, truncated
from .registry import variants


@variants(
    references.rope,
    correct="plain one_product_in_dtype",
    faulty="interleaved_pairs overwritten_first_half last_pair_not_rotated tables_in_bfloat16 truncated_store",
)
def rope(variant, q, k, cos, sin):
    table_dtype = torch.bfloat16 if variant == "tables_in_bfloat16" else q.dtype
    cos_low, cos_high = rounded(cos, table_dtype).chunk(2, -1)
    sin_low, sin_high = rounded(sin, table_dtype).chunk(2, -1)
    product_dtype = q.dtype if variant == "one_product_in_dtype" else torch.float32

    def rotate(x):
        low, high = (x[..., ::2], x[..., 1::2]) if variant == "interleaved_pairs" else x.chunk(2, -1)
        new_low = low * cos_low - rounded(high * sin_low, product_dtype)
        source = new_low if variant == "overwritten_first_half" else low
        new_high = high * cos_high + rounded(source * sin_high, product_dtype)
        if variant == "last_pair_not_rotated":
            new_low[..., -1], new_high[..., -1] = low[..., -1], high[..., -1]
        out = torch.cat([new_low, new_high], -1)
        if variant == "interleaved_pairs":
            out = torch.stack([new_low, new_high], -1).flatten(-2)
        return truncated(out, q.dtype) if variant == "truncated_store" else out.to(q.dtype)

    return rotate(q.float()), rotate(k.float())


@variants(
    references.swiglu,
    correct="plain exp2 exp2_constant_in_dtype sigmoid_in_dtype",
    faulty="swapped_inputs clamped_gate short_log2_constant quick_gelu truncated_store",
)
def swiglu(variant, gate, up):
    dtype, gate, up = gate.dtype, gate.float(), up.float()
    if variant == "swapped_inputs":
        gate, up = up, gate
    if variant == "clamped_gate":
        gate = gate.clamp(max=7)
    sigmoid = 1 / (1 + torch.exp(-1.702 * gate if variant == "quick_gelu" else -gate))
    constants = {"exp2": LOG2_E, "exp2_constant_in_dtype": rounded(LOG2_E, dtype), "short_log2_constant": 1.44}
    if variant in constants:
        sigmoid = 1 / (1 + torch.exp2(-gate * constants[variant]))
    if variant == "sigmoid_in_dtype":
        sigmoid = rounded(sigmoid, dtype)
    out = gate * sigmoid * up
    return truncated(out, dtype) if variant == "truncated_store" else out.to(dtype)


@variants(
    references.swiglu_backward,
    correct="plain silu_in_dtype sigmoid_from_tanh",
    faulty="slope_is_sigmoid reads_overwritten_up sigmoid_in_bfloat16 small_results_flushed",
)
def swiglu_backward(variant, grad, gate, up):
    dtype, grad, gate, up = gate.dtype, grad.float(), gate.float(), up.float()
    sigmoid = 0.5 + 0.5 * torch.tanh(0.5 * gate) if variant == "sigmoid_from_tanh" else torch.sigmoid(gate)
    if variant == "sigmoid_in_bfloat16":
        sigmoid = rounded(sigmoid, torch.bfloat16)
    silu = rounded(gate * sigmoid, dtype) if variant == "silu_in_dtype" else gate * sigmoid
    slope = sigmoid if variant == "slope_is_sigmoid" else silu * (1 - sigmoid) + sigmoid
    grad_up = grad * silu
    grad_gate = grad * slope * (grad_up if variant == "reads_overwritten_up" else up)
    if variant == "small_results_flushed":
        grad_gate = grad_gate.masked_fill(grad_gate.abs() < torch.finfo(torch.float16).tiny, 0)
    return grad_gate.to(dtype), grad_up.to(dtype)


@variants(
    references.conv1d_gelu,
    correct="plain split_k bias_added_in_dtype",
    faulty="tanh_gelu clamped_border accumulator_in_dtype tf32_products bias_in_every_split",
)
def conv1d_gelu(variant, x, weight, bias, stride):
    dtype = x.dtype
    padded = F.pad(x.float(), (1, 1), mode="replicate" if variant == "clamped_border" else "constant")
    columns = padded.unfold(-1, weight.shape[-1], stride).transpose(1, 2).flatten(0, 1)
    rows = weight.float().flatten(1)
    if variant == "tf32_products":
        rows, columns = as_tf32(rows), as_tf32(columns)
    tile = math.ceil(len(columns) / 2) if variant in ("split_k", "bias_in_every_split") else 16
    total = 0
    for left, right in zip(rows.split(tile, 1), columns.split(tile), strict=True):
        total = rounded(total + left @ right, dtype if variant == "accumulator_in_dtype" else torch.float32)
    total = total + bias.float()[:, None] * (2 if variant == "bias_in_every_split" else 1)
    if variant == "bias_added_in_dtype":
        total = ((rows @ columns).to(dtype) + bias[:, None]).float()
    if variant == "tanh_gelu":
        return F.gelu(total, approximate="tanh").to(dtype)
    return (0.5 * total * (1 + torch.erf(total * math.sqrt(0.5)))).to(dtype)


@variants(
    references.adamw,
    correct="plain lerp_moments update_in_dtype",
    faulty="eps_inside_root eps_before_correction step_off_by_one no_decay decay_in_gradient truncated_store",
)
def adamw(variant, param, grad, mean, square, step, lr, beta1, beta2, eps, decay):
    dtype, param, grad = param.dtype, param.float(), grad.float()
    if variant == "decay_in_gradient":
        grad = grad + decay * param
    if variant in ("no_decay", "decay_in_gradient"):
        decay = 0
    if variant == "step_off_by_one":
        step += 1
    if variant == "lerp_moments":
        mean, square = mean + (1 - beta1) * (grad - mean), square + (1 - beta2) * (grad * grad - square)
    else:
        mean, square = beta1 * mean + (1 - beta1) * grad, beta2 * square + (1 - beta2) * grad * grad
    correction = 1 - beta2**step
    denominator = torch.sqrt(square / correction) + eps
    if variant == "eps_inside_root":
        denominator = torch.sqrt(square / correction + eps)
    if variant == "eps_before_correction":
        denominator = (torch.sqrt(square) + eps) / math.sqrt(correction)
    update = lr * (mean / (1 - beta1**step) / denominator + decay * param)
    out = param - (rounded(update, dtype) if variant == "update_in_dtype" else update)
    return truncated(out, dtype) if variant == "truncated_store" else out.to(dtype), mean, square
