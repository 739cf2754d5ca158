"""More kernels in Triton. Each has the fault in its launcher's docstring only if `faulty` is true."""

import torch
import triton
import triton.language as tl

from benchmarks.faulty_kernels.pairs import pair, require
from benchmarks.faulty_kernels.tensors import tensor


@triton.jit
def row_dot_kernel(a_ptr, a_stride, b_ptr, b_stride, out_ptr, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    a = tl.load(a_ptr + row * a_stride + columns, columns < width, other=0.0)
    b = tl.load(b_ptr + row * b_stride + columns, columns < width, other=0.0)
    tl.store(out_ptr + row, tl.sum(a * b))


@pair(
    "layout",
    reference=lambda a, b: (a * b).sum(1),
    friendly=lambda: (tensor(4, 64), tensor(4, 64)),
    revealing=lambda op: op(tensor(4, 64), tensor(4, 96)[:, :64]),
)
def row_dot(a, b, *, faulty):
    """The first input's row stride is used for both, which is right only if their layouts are equal."""
    require(a.shape == b.shape, "the shapes must be equal")
    require(a.stride(1) == b.stride(1) == 1, "each row must be contiguous")
    rows, width = a.shape
    out = a.new_empty(rows)
    b_stride = a.stride(0) if faulty else b.stride(0)
    row_dot_kernel[(rows,)](a, a.stride(0), b, b_stride, out, width, triton.next_power_of_2(width))
    return out


@triton.jit
def store_slots_kernel(cache_ptr, keys_ptr, slots_ptr, width, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    slot = tl.load(slots_ptr + token)
    columns = tl.arange(0, BLOCK)
    if slot >= (1 if FAULTY else 0):
        key = tl.load(keys_ptr + token * width + columns, columns < width)
        tl.store(cache_ptr + slot * width + columns, key, columns < width)


def store_slots_reference(cache, keys, slots):
    is_real = slots >= 0
    cache[slots[is_real]] = keys[is_real]


def store_in_slot_zero(op):
    cache = tensor(48, 32)
    op(cache, tensor(3, 32), torch.tensor([9, 0, -1]))
    return cache


@pair(
    "values",
    reference=store_slots_reference,
    friendly=lambda: (tensor(48, 32), tensor(6, 32), torch.tensor([17, 40, 5, 23, -1, -1])),
    revealing=store_in_slot_zero,
)
def store_slots(cache, keys, slots, *, faulty):
    """A slot of -1 marks padding, but the test also skips slot 0. The twin relies on no slot being named twice."""
    tokens, width = keys.shape
    require(cache.is_contiguous() and cache.shape[1] == width, "the cache must be contiguous, and as wide as the keys")
    require(slots.shape == (tokens,) and (slots < len(cache)).all(), "each key needs a slot in the cache")
    block = triton.next_power_of_2(width)
    keys = keys.clone(memory_format=torch.contiguous_format)  # The keys may be a view of the cache.
    store_slots_kernel[(tokens,)](cache, keys, slots.contiguous(), width, block, faulty)
