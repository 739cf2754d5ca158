"""Drawing the same uniform random values, bit for bit, as the tests of Cambricon's operator library mlu-ops.

Those tests use libstdc++'s `uniform_real_distribution` on the generator `minstd_rand0`. They fill all the memory from a
tensor's first element to its last from one stream of numbers, so the gaps in a strided tensor use up numbers too. A
*position* here is an index into that stream. A `Tensor` is the description of a tensor.

The generator's nth state is `seed * 16807**n mod (2**31 - 1)`. That formula lets NumPy draw many elements at a time,
and skip the gaps at no cost.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from optrace.model.distributions import MluOpsUniform
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array, count_stored_elements, in_memory_order, most_compact_order, unpack_elements
from optrace.model.record import ElementOrder, Tensor

_MULTIPLIER = 16807
_MODULUS = 2**31 - 1
_PERIOD = _MODULUS - 1
_BLOCK_SIZE = 1 << 14  # elements that are drawn at a time, which bounds the temporary arrays

# An exponent is split into its low and its high bits, and each half is looked up in a table of powers.
_TABLE_BITS = 16
_TABLE_SIZE = 1 << _TABLE_BITS


def draw(distribution: MluOpsUniform, tensor: Tensor) -> Array:
    """Return the values that mlu-ops would draw for the tensor with this description.

    Only the *stored* elements are drawn, by rising address. Those are the elements that have distinct addresses: along
    a broadcast axis, for example, only one element is stored.
    """
    order = most_compact_order(tensor)  # says how the stored elements are listed in a flat array
    values = np.empty(count_stored_elements(tensor, order), numpy_dtype(tensor.dtype))
    starts = range(0, values.size, _BLOCK_SIZE)
    with np.errstate(all="ignore"):
        for start, positions in zip(starts, _position_blocks(tensor, order), strict=True):
            values[start : start + _BLOCK_SIZE] = _draw_block(distribution, tensor.dtype, positions)
    return unpack_elements(values, tensor, order)


def _position_blocks(tensor: Tensor, order: ElementOrder) -> Iterator[Array]:
    """Yield the position of each stored element, a block at a time."""
    count = count_stored_elements(tensor, order)
    for start in range(0, count, _BLOCK_SIZE):
        positions = np.arange(start, min(start + _BLOCK_SIZE, count))
        # The order "span" also counts the gaps between elements, so this tests whether there are any.
        if tensor.strides and count < count_stored_elements(tensor, "span"):
            # This is the shape with its axes sorted by falling stride, and with each broadcast axis cut to 1.
            shape = in_memory_order(np.broadcast_to(False, tensor.shape), tensor).shape
            strides = sorted(map(abs, tensor.strides), reverse=True)
            positions = np.dot(strides, np.unravel_index(positions, shape))
        yield positions


def _draw_block(distribution: MluOpsUniform, dtype: str, positions: Array) -> Array:
    float_type = np.float64 if dtype in ("float64", "complex128") else np.float32
    if DTYPES[dtype].kind == "complex":
        # The real and the imaginary part each take a position.
        parts = _draw_floats(distribution, _two_per_position(positions), float_type)
        return parts.view(f"c{2 * parts.itemsize}")
    floats = _draw_floats(distribution, positions, float_type)
    return floats if DTYPES[dtype].is_float_or_complex else _round_to_integers(floats, dtype, distribution)


def _two_per_position(positions: Array) -> Array:
    """Return the positions for elements that take two numbers each: 0 and 1 for 0, 2 and 3 for 1, and so on."""
    return np.stack([2 * positions, 2 * positions + 1], axis=1).ravel()


def _draw_floats(distribution: MluOpsUniform, positions: Array, float_type: type[np.float32 | np.float64]) -> Array:
    low = float_type(float(distribution.low))
    high = float_type(float(distribution.high))
    if low == high:
        return np.full(positions.size, low)
    if float_type is np.float32:
        fractions = _generator_outputs(distribution.seed, positions).astype(float_type) / float_type(_PERIOD)
    else:  # a double takes two numbers
        outputs = _generator_outputs(distribution.seed, _two_per_position(positions)).astype(float_type)
        first, second = outputs.reshape(-1, 2).T
        fractions = (first + second * _PERIOD) / float_type(_PERIOD**2)
    fractions = np.minimum(fractions, np.nextafter(float_type(1), float_type(0)))
    just_below_high = np.nextafter(high, float_type(-np.inf))
    return np.asarray(fractions * (just_below_high - low) + low)


def _generator_outputs(seed: int, positions: Array) -> Array:
    """Return the generator's outputs at these positions, less 1, so that the smallest possible is 0."""
    first_state = seed % 2**64 % _MODULUS  # C++ takes a negative seed as unsigned
    if first_state == 0:
        first_state = 1
    exponents = _remainder(positions + 1, _PERIOD)
    low_powers = _power_table(1)[exponents & (_TABLE_SIZE - 1)]
    high_powers = _power_table(_TABLE_SIZE)[exponents >> _TABLE_BITS]
    powers = _remainder(low_powers * high_powers, _MODULUS)
    return _remainder(powers * first_state, _MODULUS) - 1


def _remainder(numbers: Array, divisor: int) -> Array:
    return np.asarray(numbers - numbers // divisor * divisor)  # NumPy vectorises `//` by a scalar, but not `%`


@cache
def _power_table(step: int) -> Array:
    """Return a table whose item `i` is `_MULTIPLIER ** (i * step) % _MODULUS`."""
    table = np.ones(1, np.int64)
    while table.size < _TABLE_SIZE:
        factor = pow(_MULTIPLIER, step * table.size, _MODULUS)
        table = np.concatenate([table, table * factor % _MODULUS])
    return table


def _round_to_integers(floats: Array, dtype: str, distribution: MluOpsUniform) -> Array:
    """Return the floats as whole numbers, rounded as mlu-ops rounds them for this dtype."""
    if dtype == "bool":
        return np.asarray(np.trunc(floats))
    if dtype in ("int8", "int16"):
        whole = np.floor(floats) if distribution.floor else np.trunc(floats + np.copysign(0.5, floats, dtype=float))
        return np.asarray(np.clip(whole, np.iinfo(dtype).min, np.iinfo(dtype).max))
    if dtype == "uint64":
        return np.asarray(np.floor(np.abs(floats)))
    return np.asarray(np.floor(floats).astype(np.int64))
