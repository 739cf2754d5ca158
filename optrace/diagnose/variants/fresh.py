"""Drawing *fresh* values for the inputs of a call: values that differ from the real ones, and are just as valid.

Nothing is known of the op, so each input keeps the properties on which an op might rely:

| Input | Fresh values | What stays true |
|---|---|---|
| Floats | Each moves towards zero by a random factor | Signs, zeros, infinities, the range, equal elements |
| Sorted floats, and symmetric matrices | All get one factor | As above, the order, and being positive definite |
| Rows of probabilities, and unit vectors | Each row's elements are shuffled | The sum and the norm of each row |
| Integers | Their rows are shuffled | The range, the sum, each row, being distinct |
| Sorted integers | The steps between them are shuffled | The order, the first and the last |
| Masks, and constant integers | The real ones | Everything |

A *mask* has only zeros and ones, or only zeros and very negative floats. A *drawer* is a function that makes fresh
values from the real ones. The table shows the *mild* drawers. If those change no float input, the call's result may
stay as it was. The *strong* drawers are then used: integers get other values within their range, masks are shuffled,
and floats that are all 0 or all 1 get random values.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

import numpy as np
import xxhash

from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array

_Drawer: TypeAlias = Callable[[Array, np.random.Generator], Array]

_BLOCK_SIZE = 1 << 15  # elements that are changed at a time, so that the temporary arrays stay in the cache
_SAMPLE_SIZE = 1024  # elements that are tested first, which usually spares a pass over all of them
_LARGEST_MASKING_VALUE = -9000  # An additive mask has 0 and -inf, or a stand-in for -inf such as -1e4.
_ROWS_TESTED = 8
_LONGEST_NORMALISED_ROW = 1 << 19  # more than any vocabulary has words
_ROUNDING = 0.01  # a relative difference that rounding to 16 bits can explain
_LARGEST_LOOKUP_TABLE = 1 << 16
_BITS_OF_ONE_HALF = 0x3F000000  # With any 23 bits of fraction, this float32 lies in [0.5, 1).


class FreshValues:
    """A source of fresh values for a call. `values` has the real values of its inputs, by name.

    `changing_inputs` has the names of the inputs that get other values, and `changing_float_inputs` those of the floats
    among them.
    """

    def __init__(self, values: Mapping[str, Array]) -> None:
        self._shapes = {name: array.shape for name, array in values.items()}
        self._values = {name: _without_broadcast(array) for name, array in values.items()}
        drawers = self._choose_drawers(_choose_mild_drawer)
        if not any(_is_float(self._values[name]) for name in drawers):
            drawers = self._choose_drawers(_choose_strong_drawer)
        self._drawers = drawers
        self.changing_inputs = list(drawers)
        self.changing_float_inputs = [name for name in drawers if _is_float(self._values[name])]

    def _choose_drawers(self, choose: Callable[[Array], _Drawer | None]) -> dict[str, _Drawer]:
        drawers = {name: choose(array) for name, array in self._values.items() if array.size}
        return {name: drawer for name, drawer in drawers.items() if drawer}

    def draw(self, name: str, seed: int, only_scales: bool = False) -> Array:
        """Return read-only values for an input. The same seed gives the same values.

        With `only_scales`, floats are only multiplied by one common factor, which keeps a matrix positive definite.
        Integers then stay as they are.
        """
        values = self._values[name]
        generator = np.random.default_rng([seed, xxhash.xxh32_intdigest(name.encode())])
        if only_scales and name in self.changing_float_inputs:
            values = _scale_together(values, generator)
        elif not only_scales and name in self._drawers:
            values = self._drawers[name](values, generator)
        return np.broadcast_to(values, self._shapes[name])


def _choose_mild_drawer(values: Array) -> _Drawer | None:
    """Return the function that changes these values with little risk, or None if they are to stay."""
    if _is_mask(values):
        return None
    if _is_float(values):
        return _choose_float_drawer(values)
    if _is_constant(values):
        return None
    return _shuffle_steps if _is_sorted(values) else _shuffle_rows


def _choose_float_drawer(values: Array) -> _Drawer:
    if _is_sorted(values) or _is_symmetric(values):
        return _scale_together
    if _has_normalised_rows(values):
        return _shuffle_columns
    return partial(_scale_apart, origin=_nearest_to_zero(values))


def _choose_strong_drawer(values: Array) -> _Drawer | None:
    """Return the function that changes these values even if they look like a mask, or None if there is no safe one."""
    if _is_constant(values):
        return _draw_fractions if _is_float(values) or values.dtype == bool else None
    if _is_mask(values):
        return _shuffle_mask
    return _draw_sorted if _is_sorted(values) else _relabel


def _without_broadcast(values: Array) -> Array:
    """Return a view in which each broadcast axis has one element."""
    slices = [slice(None) if stride else slice(1) for stride in values.strides]
    return values[(*slices, ...)]


def _is_float(values: Array) -> bool:
    return DTYPES[values.dtype.name].is_float_or_complex


def _is_true_of_all(values: Array, test: Callable[[Array], Array]) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(test(values.flat[:_SAMPLE_SIZE]).all() and test(values).all())


def _is_constant(values: Array) -> bool:
    return _is_true_of_all(values, lambda part: part == values.flat[0])


def _is_mask(values: Array) -> bool:
    """Return whether there are only zeros and ones, or only zeros and the very negative floats that hide a score."""
    if _is_true_of_all(values, lambda part: (part == 0) | (part == 1)):
        return True
    is_real_float = DTYPES[values.dtype.name].kind == "float"
    return is_real_float and _is_true_of_all(values, lambda part: (part == 0) | (part < _LARGEST_MASKING_VALUE))


def _is_sorted(values: Array) -> bool:
    """Return whether the values ascend along the last axis. A single value counts as sorted."""
    rows = np.atleast_1d(values)
    if rows.shape[-1] == 1:
        return rows.size == 1
    start = rows.flat[: min(rows.shape[-1], _SAMPLE_SIZE)]
    with np.errstate(invalid="ignore"):
        return bool((start[:-1] <= start[1:]).all() and (rows[..., :-1] <= rows[..., 1:]).all())


def _is_symmetric(values: Array) -> bool:
    """Return whether these are square matrices, and the first row of each is close to its first column."""
    if values.ndim < 2 or values.shape[-1] != values.shape[-2] or values.shape[-1] == 1:
        return False
    first_rows, first_columns = values[..., 0, :].astype(complex), values[..., :, 0].astype(complex)
    return np.allclose(first_rows, first_columns.conj(), rtol=_ROUNDING, atol=0)


def _has_normalised_rows(values: Array) -> bool:
    """Return whether the first rows all sum to 1 as probabilities do, or all have a norm of 1."""
    row_length = values.shape[-1]
    if row_length > _LONGEST_NORMALISED_ROW:
        return False
    with np.errstate(all="ignore"):
        rows = values.flat[: _ROWS_TESTED * row_length].reshape(-1, row_length).astype(complex)
        totals = (rows.sum(axis=1), np.linalg.norm(rows, axis=1))
    tolerance = min(_ROUNDING, 64 * DTYPES[values.dtype.name].eps)
    return any(np.allclose(total, 1, rtol=0, atol=tolerance) for total in totals)


def _nearest_to_zero(values: Array) -> float:
    """Return the value nearest to zero if all have one sign and are not all equal, and else 0."""
    sample = values.flat[:_SAMPLE_SIZE]
    if DTYPES[values.dtype.name].kind == "complex" or not sample.all() or _is_constant(values):
        return 0.0
    if _is_true_of_all(values, lambda part: part > 0):
        return float(values.min())
    return float(values.max()) if _is_true_of_all(values, lambda part: part < 0) else 0.0


def _change_floats(values: Array, change: Callable[[Array], Array]) -> Array:
    """Apply `change` to the values, one block at a time, in at least single precision. Return the changed copy."""
    real_dtype = "float64" if values.itemsize == 8 else "float32"
    working_dtype = "complex128" if DTYPES[values.dtype.name].kind == "complex" else real_dtype
    changed = np.empty_like(values)
    blocks = np.nditer(
        [values, changed],
        ["external_loop", "buffered"],
        [["readonly"], ["writeonly"]],
        [working_dtype, working_dtype],
        casting="unsafe",
        buffersize=_BLOCK_SIZE,
    )
    with np.errstate(all="ignore"), blocks:
        for block, changed_block in blocks:
            changed_block[...] = change(block)
    return changed


def _scale_together(values: Array, generator: np.random.Generator) -> Array:
    factor = generator.uniform(0.5, 1)
    return _change_floats(values, lambda block: block * factor)


def _scale_apart(values: Array, generator: np.random.Generator, origin: float) -> Array:
    """Return the floats, each moved towards `origin` by its own factor.

    That factor is a random hash of the element's magnitude, so equal elements stay equal. All elements also get one
    common factor, since their own factors would average out in a sum.
    """
    multiplier = generator.integers(1 << 32, dtype=np.uint32) | np.uint32(1)
    common_factor = generator.uniform(0.7, 1)

    def scale(block: Array) -> Array:
        hashes = np.abs(block).astype(np.float32, copy=False).view(np.uint32)
        hashes *= multiplier
        hashes >>= 9
        hashes |= _BITS_OF_ONE_HALF
        factors = hashes.view(np.float32)
        factors *= common_factor
        scaled: Array = (block - origin) * factors + origin if origin else block * factors
        return scaled

    return _change_floats(values, scale)


def _draw_fractions(values: Array, generator: np.random.Generator) -> Array:
    """Return random values between 0 and 1, or random booleans."""
    fractions = np.asarray(generator.random(values.shape, np.float32))
    return np.asarray(fractions < 0.5) if values.dtype == bool else fractions.astype(values.dtype)


def _shuffle_mask(values: Array, generator: np.random.Generator) -> Array:
    return generator.permutation(values.ravel()).reshape(values.shape)


def _shuffle_columns(values: Array, generator: np.random.Generator) -> Array:
    return values.take(generator.permutation(values.shape[-1]), -1)


def _shuffle_rows(values: Array, generator: np.random.Generator) -> Array:
    """Return the values shuffled along their first axis that is longer than 1."""
    axis = next(axis for axis, size in enumerate(values.shape) if size > 1)
    return values.take(generator.permutation(values.shape[axis]), axis)


def _shuffle_steps(values: Array, generator: np.random.Generator) -> Array:
    """Return sorted integers with the same steps in another order. Offsets thus keep their segments' lengths."""
    steps = generator.permuted(np.diff(values), axis=-1)
    return np.concatenate([values[..., :1], steps], axis=-1).cumsum(axis=-1).astype(values.dtype)


def _draw_sorted(values: Array, generator: np.random.Generator) -> Array:
    """Return sorted integers with the same ends. If shuffling the steps would change nothing, they are drawn anew."""
    if not _is_constant(np.diff(values)):
        return _shuffle_steps(values, generator)
    first, last = values[..., :1], values[..., -1:]
    drawn = np.sort(generator.integers(first, last, values.shape, values.dtype.name, endpoint=True))
    drawn[..., :1] = first
    drawn[..., -1:] = last
    return drawn


def _relabel(values: Array, generator: np.random.Generator) -> Array:
    """Return the integers shuffled, and mapped one-to-one within their range. Negative ones, often padding, stay."""
    shuffled = _shuffle_rows(values, generator)
    is_label = shuffled >= 0
    labels = shuffled[is_label]
    if not labels.size:
        return shuffled
    lowest = labels.min()
    positions = (labels - lowest).astype(np.uint64)
    span = int(positions.max()) + 1
    if span <= _LARGEST_LOOKUP_TABLE:
        positions = generator.permutation(span)[positions]
    elif span <= 1 << 63:  # The sum below cannot overflow.
        positions = (positions + generator.integers(span, dtype=np.uint64)) % np.uint64(span)
    shuffled[is_label] = positions.astype(values.dtype) + lowest
    return shuffled
