"""Generating values for the input tensors whose own values a case does not store.

The seed depends only on the case and the tensor's name. So the kernel under test, and a reference kernel that it is
compared with, get the same values. A `Record` is the content of a case file, and a `Tensor` is its description of one
tensor.
"""

import math
from collections.abc import Callable

import numpy as np
import xxhash
from msgspec import json

from optrace.model.distributions import Constant, Gaussian, MluOpsUniform, Uniform
from optrace.model.dtypes import DTYPES, DType, numpy_dtype
from optrace.model.elements import (
    Array,
    apply_conj_and_neg_flags,
    count_stored_elements,
    most_compact_order,
    unpack_elements,
)
from optrace.model.record import Record, Tensor
from optrace.runtime import minstd

_BLOCK_SIZE = 1 << 16  # elements that are drawn at a time, which bounds the temporary arrays of 64-bit numbers
_INTEGER_LIMIT = 100  # integers that have no distribution stay below this


def generate(record: Record, name: str) -> Array:
    """Return generated values for the input tensor with this name, as they must lie in memory.

    A PyTorch tensor can have a flag that negates or conjugates it when it is read. The result makes up for such a flag,
    so the kernel sees the values that were drawn.
    """
    # If the call touches only some rows of the tensor, as with the pages of a KV cache, only those rows are generated.
    tensor = record.tensors[name].cut_to_touched_rows
    distribution = tensor.distribution or default_distribution(record, tensor)
    if isinstance(distribution, MluOpsUniform):  # The case comes from the tests of mlu-ops, and needs their generator.
        return apply_conj_and_neg_flags(minstd.draw(distribution, tensor), tensor)
    seed = getattr(distribution, "seed", None)
    if seed is None:
        seed = xxhash.xxh3_64_intdigest(json.encode([record.op, record.args, record.kwargs, name, tensor.shape]))
    sample = _make_sampler(distribution, DTYPES[tensor.dtype], np.random.default_rng(abs(seed)))
    return apply_conj_and_neg_flags(_draw_tensor(sample, tensor), tensor)


def has_guessed_values(tensor: Tensor) -> bool:
    """Return whether the tensor's values will be generated, and may well be invalid for the op.

    That is so for integers, which are often indices, and for a tensor that the user marked with `Arg(real=True)`. It is
    also so if the case does not say which rows of the tensor the call touches, and replay has had to guess them.
    """
    if tensor.rows is not None and tensor.rows.is_guess:
        return True
    # Generated values are valid if the user gave their distribution, or if the op does not read them, as with an "out"
    # or a "scratch" buffer.
    if tensor.has_values or tensor.distribution or tensor.role in ("out", "scratch") or 0 in tensor.shape:
        return False
    return tensor.real or DTYPES[tensor.dtype].kind in ("int", "uint")


def default_distribution(record: Record, tensor: Tensor) -> Uniform:
    """Return the distribution for an input that has none of its own."""
    dtype = DTYPES[tensor.dtype]
    if dtype.is_float_or_complex:
        return Uniform(-1, 1)
    if dtype.kind == "bool":
        return Uniform(0, 2)
    # Integers are often indices, so keep them below the size of each axis that they might index.
    float_inputs = [other for other in record.tensors.values() if DTYPES[other.dtype].is_float_or_complex]
    sizes = [size for other in float_inputs for size in other.shape if size > 1]
    value_bits = dtype.bits - 1 if dtype.kind == "int" else dtype.bits  # a larger value would wrap around
    return Uniform(0, min([*sizes, _INTEGER_LIMIT, 2**value_bits]))


def _draw_tensor(sample: Callable[[int], Array], tensor: Tensor) -> Array:
    """Return values for the tensor from `sample`, which draws a given count of numbers.

    One number is drawn for each distinct address in the tensor, into a flat array. The result is a view of that array
    in the tensor's shape, so elements that are broadcast or that overlap get equal values.
    """
    order = most_compact_order(tensor)
    is_complex = DTYPES[tensor.dtype].kind == "complex"
    values = np.empty(count_stored_elements(tensor, order), numpy_dtype(tensor.dtype))
    with np.errstate(all="ignore"):
        for start in range(0, values.size, _BLOCK_SIZE):
            block = values[start : start + _BLOCK_SIZE]
            block[...] = sample(2 * block.size).view(complex) if is_complex else sample(block.size)
    return unpack_elements(values, tensor, order)


# The annotations are quoted, since evaluating `np.random` would import it in every recorded program.
def _make_sampler(
    distribution: Uniform | Gaussian | Constant, dtype: DType, rng: "np.random.Generator"
) -> Callable[[int], Array]:
    """Return a function that takes a count, and draws that many real numbers from the distribution."""
    match distribution:
        case Constant(value):
            number = float(value) if dtype.is_float_or_complex or isinstance(value, str) else value
            return lambda count: np.full(count, number)
        case Gaussian(mean, std):
            return lambda count: rng.normal(mean, abs(std), count)
        case Uniform(low, high, step=None) if dtype.is_float_or_complex:
            return lambda count: rng.uniform(low, high, count)
    return _make_stepped_sampler(distribution, rng)


def _make_stepped_sampler(distribution: Uniform, rng: "np.random.Generator") -> Callable[[int], Array]:
    """Return a function that draws multiples of the distribution's step, or integers if it has no step."""
    step = distribution.step or 1
    first = _steps_to_reach(distribution.low, step)
    end = max(_steps_to_reach(distribution.high, step), first + 1)  # at least one value can be drawn
    return lambda count: rng.integers(max(first, -(2**63)), min(end, 2**63), count) * step


def _steps_to_reach(bound: float, step: float) -> int:
    """Return the smallest integer whose product with `step` is at least `bound`."""
    # Rounding first keeps 0.99 / 0.01, which is slightly over 99 in floating point, from becoming 100.
    return math.ceil(round(bound / step, 9))
