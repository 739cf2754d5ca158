"""Values for tensors whose own were not kept: seeded by case and argument, so alike for every side."""

import math
from collections.abc import Callable

import numpy as np
import xxhash
from msgspec import json

from optrace.model.distributions import Constant, Gaussian, Minstd, Uniform
from optrace.model.dtypes import DTYPES, DType, numpy_dtype
from optrace.model.elements import Array, best_order, resolve_conj_neg, stored_count, unpack
from optrace.model.record import Record, Tensor
from optrace.runtime import minstd

_BLOCK = 1 << 16
_MAX_GUESS = 100


def generate(record: Record, name: str) -> Array:
    tensor = record.tensors[name]
    dtype, order = DTYPES[tensor.dtype], best_order(tensor)
    distribution = tensor.distribution or default_distribution(record, tensor)
    if isinstance(distribution, Minstd):
        return resolve_conj_neg(minstd.draw(distribution, tensor), tensor)
    seed = getattr(distribution, "seed", None)
    if seed is None:
        seed = xxhash.xxh3_64_intdigest(json.encode([record.op, record.args, record.kwargs, name, tensor.shape]))
    draw = _sampler(distribution, dtype, np.random.default_rng(abs(seed)))
    values = np.empty(stored_count(tensor, order), numpy_dtype(tensor.dtype))
    with np.errstate(all="ignore"):
        for start in range(0, values.size, _BLOCK):
            block = values[start : start + _BLOCK]
            block[...] = draw(2 * block.size).view(complex) if dtype.kind == "complex" else draw(block.size)
    return resolve_conj_neg(unpack(values, tensor, order), tensor)


def has_guessed_values(tensor: Tensor) -> bool:
    """Whether its generated values may well be invalid: it holds integers, or values that had to be real."""
    if tensor.has_values or tensor.distribution or tensor.role in ("out", "scratch") or 0 in tensor.shape:
        return False
    return tensor.real or DTYPES[tensor.dtype].kind in ("int", "uint")


def default_distribution(record: Record, tensor: Tensor) -> Uniform:
    dtype = DTYPES[tensor.dtype]
    if dtype.inexact:
        return Uniform(-1, 1)
    if dtype.kind == "bool":
        return Uniform(0, 2)
    # Integers are often indices, so stay below every size that they might index.
    sizes = (n for other in record.tensors.values() if DTYPES[other.dtype].inexact for n in other.shape if n > 1)
    return Uniform(0, min([*sizes, _MAX_GUESS]))


def _sampler(
    distribution: Uniform | Gaussian | Constant, dtype: DType, rng: np.random.Generator
) -> Callable[[int], Array]:
    match distribution:
        case Constant(value):
            return lambda n: np.full(n, float(value) if dtype.inexact or isinstance(value, str) else value)
        case Gaussian(mean, std):
            return lambda n: rng.normal(mean, abs(std), n)
        case Uniform(low, high, None) if dtype.inexact:
            return lambda n: rng.uniform(low, high, n)
    step = distribution.step or 1
    # Rounding first keeps 0.99 / 0.01, which is a hair over 99, from becoming 100.
    first, last = (math.ceil(round(bound / step, 9)) for bound in (distribution.low, distribution.high))
    first, last = max(first, -(2**63)), min(max(last, first + 1), 2**63)
    return lambda n: rng.integers(first, last, n) * step
