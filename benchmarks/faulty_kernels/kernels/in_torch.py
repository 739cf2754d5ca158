"""Forward kernels in PyTorch. Each docstring describes the fault, which the kernel has only if `faulty` is true."""

import math

import torch
from torch.nn import functional

from benchmarks.faulty_kernels.pairs import pair, require
from benchmarks.faulty_kernels.tensors import tensor


def causal_attention_reference(q, k, v):
    queries, keys = q.shape[1], k.shape[1]
    require(queries <= keys, "each query needs a key of its own")
    is_visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    scores = q @ k.mT * q.shape[2] ** -0.5
    return scores.masked_fill(~is_visible, -math.inf).softmax(-1) @ v


@pair(
    "sizes",
    reference=causal_attention_reference,
    friendly=lambda: (tensor(4, 32, 16), tensor(4, 32, 16), tensor(4, 32, 16)),
    revealing=lambda op: op(tensor(4, 5, 16), tensor(4, 32, 16), tensor(4, 32, 16)),
)
def causal_attention(q, k, v, *, faulty):
    """The mask starts at the first key, which is wrong if there are fewer queries than keys.

    https://github.com/NVIDIA/cutlass/issues/2336
    """
    queries, keys = q.shape[1], k.shape[1]
    positions = torch.arange(queries) + (0 if faulty else keys - queries)
    scores = (q * q.shape[2] ** -0.5) @ k.mT
    scores = scores.masked_fill(torch.arange(keys) > positions[:, None], -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


@pair(
    "sizes",
    reference=lambda images: images.mean((2, 3)),
    friendly=lambda: (tensor(4, 16, 8, 8),),
    revealing=lambda op: op(tensor(1, 16, 8, 8)),
)
def global_average_pool(images, *, faulty):
    """`squeeze` also removes a batch or channel dimension of size 1."""
    height, width = images.shape[2:]
    pooled = images.sum(3, keepdim=True).sum(2, keepdim=True) / (height * width)
    return pooled.squeeze() if faulty else pooled.squeeze((2, 3))


@pair(
    "layout",
    reference=lambda x: functional.silu(x),
    friendly=lambda: (tensor(16, 64),),
    revealing=lambda op: op(tensor(64, 16).T),
)
def swish(x, *, faulty):
    """`empty_like` keeps the strides of a transposed input, but the result is written in row-major order."""
    out = torch.empty_like(x) if faulty else x.new_empty(x.shape)
    flat = x.contiguous().view(-1)
    torch.mul(flat, flat.sigmoid(), out=out.as_strided(flat.shape, (1,)))
    return out


def add_residual_reference(hidden, residual):
    hidden += residual


def add_to_sliced_rows(op):
    hidden = tensor(16, 96)[:, :64]
    op(hidden, tensor(16, 64))
    return hidden


@pair(
    "layout",
    reference=add_residual_reference,
    friendly=lambda: (tensor(16, 64), tensor(16, 64)),
    revealing=add_to_sliced_rows,
)
def add_residual(hidden, residual, *, faulty):
    """`reshape` copies a tensor that is not contiguous, so the update in place goes to the copy."""
    flat = hidden.reshape(-1)
    flat += residual.expand_as(hidden).reshape(-1)
    if not faulty and flat.data_ptr() != hidden.data_ptr():
        hidden.copy_(flat.view(hidden.shape))


@pair(
    "values",
    reference=lambda x: functional.gelu(x, approximate="tanh"),
    friendly=lambda: (tensor(16, 128),),
    revealing=lambda op: op(torch.tensor([[1.0, 11.0]])),
)
def gelu(x, *, faulty):
    """tanh is computed from an exponential, which gives Inf / Inf for inputs over about 10.

    https://github.com/pytorch/pytorch/issues/186278
    """
    exponent = 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    power = (exponent if faulty else exponent.clamp(max=30)).exp()
    return x * (power / (power + 1))


def half_rms_norm_reference(x, weight, eps):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


@pair(
    "values",
    reference=half_rms_norm_reference,
    friendly=lambda: (tensor(16, 128, dtype=torch.half), tensor(128, dtype=torch.half), 1e-6),
    revealing=lambda op: op(200 * tensor(16, 128, dtype=torch.half), tensor(128, dtype=torch.half), 1e-6),
)
def half_rms_norm(x, weight, eps, *, faulty):
    """The squares are computed in float16, so a value over 256 overflows.

    https://github.com/pytorch/executorch/pull/18772
    """
    squares = (x * x).float() if faulty else x.float() * x.float()
    root = (squares.sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt()
    return (x.float() / root * weight.float()).to(x.dtype)


@pair(
    "values",
    reference=lambda x, weight, down, up, scale: x @ weight.T + scale * (x @ down.T @ up.T),
    friendly=lambda: (tensor(16, 64), tensor(32, 64) / 8, tensor(8, 64) / 8, torch.zeros(32, 8), 2.0),
    revealing=lambda op: op(tensor(16, 64), tensor(32, 64), tensor(8, 64), tensor(32, 8), 2.0),
)
def lora_linear(x, weight, down, up, scale, *, faulty):
    """The scale of the low-rank term is forgotten. That cannot show while `up` has its initial zeros."""
    low_rank = functional.linear(x, down)
    return functional.linear(x, weight) + functional.linear(low_rank if faulty else low_rank * scale, up)


def write_cache_reference(cache, keys, slots):
    page_size = cache.shape[1]
    cache[slots // page_size, slots % page_size] = keys


def write_scattered_slots(op):
    cache = tensor(8, 16, 32)
    op(cache, tensor(3, 32), torch.tensor([40, 7, 99]))
    return cache


@pair(
    "values",
    reference=write_cache_reference,
    friendly=lambda: (tensor(8, 16, 64), tensor(32, 64), torch.cat([torch.arange(80, 96), torch.arange(32, 48)])),
    revealing=write_scattered_slots,
)
def write_cache(cache, keys, slots, *, faulty):
    """Each page's worth of tokens is assumed to have consecutive slots, as it has in a prompt.

    The twin writes the last token first, so it relies on no slot being named twice.
    """
    require(len(keys) == len(slots), "each key needs a slot")
    page_size = cache.shape[1]
    for token in reversed(range(len(slots))):
        place = token % page_size
        slot = int(slots[token - place]) + place if faulty else int(slots[token])
        cache[slot // page_size, slot % page_size] = keys[token]


def decode_attention_reference(q, k_cache, v_cache, lengths):
    sequences = zip(q, k_cache, v_cache, lengths, strict=True)
    scale = q.shape[1] ** -0.5
    return torch.stack([(k[:length] @ query * scale).softmax(0) @ v[:length] for query, k, v, length in sequences])


def decode_with_nan_past_length(op):
    v_cache = tensor(2, 8, 16)
    v_cache[0, 5:] = math.nan
    return op(tensor(2, 16), tensor(2, 8, 16), v_cache, torch.tensor([5, 8]))


@pair(
    "ignored",
    reference=decode_attention_reference,
    friendly=lambda: (tensor(4, 32), tensor(4, 64, 32), tensor(4, 64, 32), torch.tensor([17, 64, 40, 9])),
    revealing=decode_with_nan_past_length,
)
def decode_attention(q, k_cache, v_cache, lengths, *, faulty):
    """Values past a sequence's length get a weight of 0, but 0 * NaN is NaN.

    https://github.com/Dao-AILab/flash-attention/issues/2374
    """
    require((lengths >= 0).all(), "a length cannot be negative")
    is_unused = torch.arange(k_cache.shape[1]) >= lengths[:, None]
    scores = torch.einsum("bd,btd->bt", q, k_cache) * q.shape[1] ** -0.5
    weights = scores.masked_fill(is_unused, -math.inf).softmax(1).masked_fill(is_unused, 0)
    values = v_cache if faulty else v_cache.masked_fill(is_unused[..., None], 0)
    return torch.einsum("bt,btd->bd", weights, values)


PACKED_WEIGHT = {}


def call_across_weight_update(op):
    x, weight = tensor(16, 64), tensor(32, 64)
    op(x, weight)
    weight += 1
    return op(x, weight)


@pair(
    "repeat",
    reference=lambda x, weight: x @ weight.T,
    friendly=lambda: (tensor(16, 64), tensor(32, 64)),
    revealing=call_across_weight_update,
)
def packed_linear(x, weight, *, faulty):
    """A transposed copy of the weight is cached by address, so an update in place is not seen.

    https://github.com/sgl-project/sglang/pull/30247
    """
    key = (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype)
    if key not in PACKED_WEIGHT or not (faulty or torch.equal(PACKED_WEIGHT[key], weight.T)):
        PACKED_WEIGHT.clear()
        PACKED_WEIGHT[key] = weight.T.clone(memory_format=torch.contiguous_format)
    return x @ PACKED_WEIGHT[key]
