"""mlu-ops' uniform values: libstdc++'s `uniform_real_distribution` on `minstd_rand0`, bit for bit.

The generator's nth state is `seed * 16807**n mod (2**31 - 1)`. So elements are drawn many at a time, and the gaps
in a strided tensor, which take their turn in the stream too, cost nothing.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from optrace.model.distributions import Minstd
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array, best_order, compact, stored_count, unpack
from optrace.model.record import Order, Tensor

_MULTIPLIER = 16807
_MODULUS = 2**31 - 1
_PERIOD = _MODULUS - 1
_BLOCK = 1 << 14


def draw(distribution: Minstd, tensor: Tensor) -> Array:
    order, is_complex = best_order(tensor), DTYPES[tensor.dtype].kind == "complex"
    real = np.float64 if tensor.dtype in ("float64", "complex128") else np.float32
    values = np.empty(stored_count(tensor, order), numpy_dtype(tensor.dtype))
    with np.errstate(all="ignore"):
        for start, places in zip(range(0, values.size, _BLOCK), _places(tensor, order), strict=True):
            drawn = _uniform(distribution, _pairs(places) if is_complex else places, real)
            drawn = drawn.view(f"c{2 * drawn.itemsize}") if is_complex else _rounded(drawn, tensor.dtype, distribution)
            values[start : start + _BLOCK] = drawn
    return unpack(values, tensor, order)


def _places(tensor: Tensor, order: Order) -> Iterator[Array]:
    """Where each stored element lies in the tensor's span."""
    count = stored_count(tensor, order)
    for start in range(0, count, _BLOCK):
        places = np.arange(start, min(start + _BLOCK, count))
        if tensor.strides and count < stored_count(tensor, "span"):
            shape = compact(np.broadcast_to(False, tensor.shape), tensor).shape
            places = np.dot(sorted(map(abs, tensor.strides), reverse=True), np.unravel_index(places, shape))
        yield places


def _pairs(places: Array) -> Array:
    return np.stack([2 * places, 2 * places + 1], axis=1).ravel()


def _uniform(distribution: Minstd, places: Array, real: type[np.float32 | np.float64]) -> Array:
    low, high = real(float(distribution.low)), real(float(distribution.high))
    if low == high:
        return np.full(places.size, low)
    if real is np.float32:
        unit = _outputs(distribution.seed, places).astype(real) / real(_PERIOD)
    else:  # a double takes two draws
        first, second = _outputs(distribution.seed, _pairs(places)).astype(real).reshape(-1, 2).T
        unit = (first + second * _PERIOD) / real(_PERIOD**2)
    unit = np.minimum(unit, np.nextafter(real(1), real(0)))
    return np.asarray(unit * (np.nextafter(high, real(-np.inf)) - low) + low)


def _outputs(seed: int, places: Array) -> Array:
    """The generator's outputs at these places in its stream, counted from zero."""
    state = seed % 2**64 % _MODULUS or 1  # C++ takes a negative seed as unsigned
    steps = _remainder(places + 1, _PERIOD)
    powers = _remainder(_powers(1)[steps & 0xFFFF] * _powers(1 << 16)[steps >> 16], _MODULUS)
    return _remainder(powers * state, _MODULUS) - 1


def _remainder(numbers: Array, divisor: int) -> Array:
    return np.asarray(numbers - numbers // divisor * divisor)  # NumPy vectorises `//` by a scalar, but not `%`


@cache
def _powers(step: int) -> Array:
    """The multiplier to the first 65,536 multiples of `step`."""
    table = np.ones(1, np.int64)
    while table.size < 1 << 16:
        table = np.concatenate([table, table * pow(_MULTIPLIER, step * table.size, _MODULUS) % _MODULUS])
    return table


def _rounded(drawn: Array, dtype: str, distribution: Minstd) -> Array:
    if DTYPES[dtype].inexact:
        return drawn
    if dtype == "bool":
        return np.asarray(np.trunc(drawn))
    if dtype in ("int8", "int16"):
        whole = np.floor(drawn) if distribution.floor else np.trunc(drawn + np.copysign(0.5, drawn, dtype=float))
        return np.asarray(np.clip(whole, np.iinfo(dtype).min, np.iinfo(dtype).max))
    return np.asarray(np.floor(np.abs(drawn)) if dtype == "uint64" else np.floor(drawn).astype(np.int64))
