"""Drawing valid values for a float input: values that keep those properties of the recorded ones that an op may need.

Examples are a variance that is never negative, boundaries that are sorted, and a matrix that is triangular. A *masked*
value is a hugely negative one, such as -inf or -1e9, with which a model hides a score from a softmax.
"""

import math
from typing import Any

import numpy as np
from numpy.random import Generator

from optrace.diagnose.stress.valid_inputs.arrays import as_double, root_mean_square, sample_of, stretched
from optrace.model.distributions import Uniform
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.record import Tensor

_MOST_ELEMENTS_STUDIED = 1 << 22
_MASKING_THRESHOLD = 8192  # A value below minus this counts as masked.
_RELATIVE_NOISE = 0.03  # the relative change that keeps drawn values from repeating
_FEWEST_FOR_A_PATTERN = 4  # Fewer elements may be sorted or equal by chance.


def _is_masked(values: Array) -> Array:
    return np.asarray(values.real < -_MASKING_THRESHOLD)


def is_on_off_mask(values: Array) -> bool:
    """Return whether floats only switch things on and off: they are 0 and 1, or a few values of which one is masked."""
    distinct = np.unique(as_double(sample_of(values)))
    if distinct.tolist() == [0, 1]:
        return True
    return distinct.size <= 3 < values.size and bool(_is_masked(distinct).any())


class ValidFloats:
    """Draws new values for one float input, and changes any given values into valid ones.

    `tensor` describes the input, and `values` are its recorded values.

    `is_main` marks the call's first float input. That is taken for the op's data, so it may have any sign and
    magnitude. With `has_unit_rows`, each row keeps the Euclidean norm 1.
    """

    def __init__(self, tensor: Tensor, values: Array, is_main: bool, has_unit_rows: bool) -> None:
        self._dtype = DTYPES[tensor.dtype]
        sample = as_double(sample_of(values))
        is_masked = _is_masked(sample)
        has_masked = is_masked.any() and not is_masked.all() and np.unique(sample[is_masked]).size <= 2
        # The recorded values, if only some of them are masked. New values are masked in the same places.
        self._values_with_masked = values if has_masked else None
        self.mask_value = float(sample[is_masked].real.min()) if has_masked else None
        self._sample = sample[~is_masked] if has_masked else sample
        finite = self._sample[np.isfinite(self._sample)].real
        self.is_constant = np.unique(finite).size <= 1
        self.typical_magnitude = root_mean_square(self._sample[np.abs(self._sample) > 0]) or 1.0
        self._low, self._high = _range_of(tensor, finite, is_main)
        self._has_whole_numbers = not (is_main or self.is_constant) and bool((finite == np.round(finite)).all())
        self._structure = _Structure(values, has_unit_rows) if values.size and not self.is_constant else None

    def draw(self, shape: tuple[int, ...], generator: Generator) -> Array:
        """Return values of this shape that are distributed like the recorded ones, with masked ones where those are."""
        values = generator.choice(self._sample, shape)
        if not self.is_constant:
            with np.errstate(all="ignore"):
                values = values * (1 + _RELATIVE_NOISE * generator.standard_normal(shape))
        if self._values_with_masked is not None and 0 not in shape:
            masked = as_double(stretched(self._values_with_masked, shape))
            values = np.where(_is_masked(masked), masked, values)
        return self.make_valid(values)

    def allows(self, shape: tuple[int, ...]) -> bool:
        """Return whether there are valid values of this shape."""
        return self._structure is None or not shape or self._structure.allows_rows_of(shape[-1])

    def draw_normal(self, shape: tuple[int, ...], generator: Generator) -> Array:
        """Return standard normal values in double precision. They are not valid until `make_valid` has changed them."""
        values = np.asarray(generator.standard_normal(shape))
        return values + 1j * generator.standard_normal(shape) if self._dtype.kind == "complex" else values

    def draw_other(self, values: Array, generator: Generator) -> Array:
        """Return valid values of the usual magnitude that differ from `values`."""
        # A generator with the same seed may have drawn `values`, so new random numbers alone might equal them.
        return self.make_valid(
            self.typical_magnitude * self.draw_normal(values.shape, generator) - as_double(values) / 2
        )

    def make_valid(self, values: Array) -> Array:
        """Return valid values in the input's dtype that are as like these as possible."""
        values = as_double(np.asarray(values))
        with np.errstate(all="ignore"):
            if self._dtype.kind == "float":
                values = self._within_range(values)
            if self._structure and values.size:
                values = self._structure.impose(values)
            return np.asarray(values).astype(numpy_dtype(self._dtype.name))

    def restore_structure(self, values: Array) -> Array:
        """Return valid values for a tensor that has been sliced. Its rows may no longer sum to 1, for example."""
        return self.make_valid(values) if self._structure and self._structure.has_any_pattern else values

    def _within_range(self, values: Array) -> Array:
        if self._low >= 0:
            values = np.abs(values)
        elif self._high <= 0:
            values = -np.abs(values)
        is_ordinary = np.isfinite(values) & (self.mask_value is None or ~_is_masked(values))
        largest = np.abs(values[is_ordinary]).max(initial=0)
        limit = min(max(-self._low, self._high), self._dtype.max)
        if largest > limit:
            values = values * (limit / largest)
        if self._has_whole_numbers:
            values = np.round(values)
        return np.where(is_ordinary, np.clip(values, self._low, self._high), values)


def _range_of(tensor: Tensor, finite: Array, is_main: bool) -> tuple[float, float]:
    """Return the lowest and the highest value that the input may take."""
    # The case may declare the range from which the input's values are generated.
    if isinstance(tensor.distribution, Uniform):
        return tensor.distribution.low, tensor.distribution.high
    if is_main or not finite.any():
        return -math.inf, math.inf
    low, high = float(finite.min()), float(finite.max())
    smallest = DTYPES[tensor.dtype].smallest_normal
    if low >= 0:
        may_be_probabilities = high <= 1 and low < high
        return (0 if low == 0 else min(low, math.sqrt(smallest))), (high if may_be_probabilities else math.inf)
    return -math.inf, (0 if high <= 0 else math.inf)


class _Structure:
    """How the elements of a tensor relate to each other in its rows or its matrices, such as being sorted."""

    def __init__(self, values: Array, has_unit_rows: bool) -> None:
        self._has_unit_rows = has_unit_rows
        while values.size > _MOST_ELEMENTS_STUDIED and values.ndim > 2:
            values = values[0]
        rows = np.atleast_1d(values.astype(np.float32) if values.itemsize < 4 else values)
        length = rows.shape[-1]
        is_long = length >= _FEWEST_FOR_A_PATTERN and bool((rows != rows[..., :1]).any())
        is_real = rows.dtype.kind == "f"
        with np.errstate(all="ignore"):
            self._is_ascending = is_long and is_real and bool((np.diff(rows) >= 0).all())
            self._is_descending = is_long and is_real and bool((np.diff(rows) <= 0).all())
            self._is_distribution = length > 1 and is_real and rows.min() >= 0 and _is_near_one(rows.sum(-1))
            self._is_log_distribution = length > 1 and is_real and _is_near_one(np.exp(rows).sum(-1))
        self._is_one_hot = self._is_distribution and bool(np.isin(rows, (0, 1)).all())
        self._has_equal_halves = is_long and np.array_equal(rows[..., : length // 2], rows[..., length // 2 :])
        self._has_equal_pairs = is_long and np.array_equal(rows[..., ::2], rows[..., 1::2])
        self._needs_even_rows = self._has_equal_halves or self._has_equal_pairs
        is_square = rows.ndim >= 2 and rows.shape[-2] == length > 2
        self._is_symmetric = is_square and np.allclose(rows, _transposed(rows).conj(), rtol=1e-4, atol=0)
        self._is_lower = is_square and not np.triu(rows, 1).any()
        self._is_upper = is_square and not np.tril(rows, -1).any()
        is_special_matrix = self._is_symmetric or self._is_lower or self._is_upper
        self._has_positive_diagonal = is_special_matrix and bool((_diagonal(rows).real > 0).all())
        self._has_unit_diagonal = is_special_matrix and bool((_diagonal(rows) == 1).all())
        # This says whether any of the flags above is true.
        self.has_any_pattern = any(vars(self).values())

    def allows_rows_of(self, length: int) -> bool:
        """Return whether rows of this length can have the structure."""
        if length == 0:
            return not self._has_unit_rows
        return not (self._needs_even_rows and length % 2)

    def impose(self, values: Array) -> Array:
        """Return values like these that have the structure."""
        if not self.has_any_pattern:
            return values
        values = self._impose_on_rows(np.array(values))
        return self._impose_on_matrices(values) if values.ndim >= 2 and values.shape[-1] == values.shape[-2] else values

    def _impose_on_rows(self, values: Array) -> Array:
        half = values.shape[-1] // 2
        if self._has_equal_halves:
            values[..., half : 2 * half] = values[..., :half]
        if self._has_equal_pairs:
            values[..., 1::2] = values[..., : 2 * half : 2]
        if self._is_ascending or self._is_descending:
            values = np.sort(values) if self._is_ascending else -np.sort(-values)
        if self._is_one_hot:
            return np.asarray(np.arange(values.shape[-1]) == values.argmax(-1, keepdims=True), float)
        if self._is_distribution:
            return np.asarray(np.abs(values) / np.abs(values).sum(-1, keepdims=True))
        if self._is_log_distribution:
            return np.asarray(values - np.logaddexp.reduce(values, -1, keepdims=True))
        if self._has_unit_rows:
            values = np.where(values.any(-1, keepdims=True), values, 1)  # A row of zeros has no direction.
            return np.asarray(values / np.linalg.norm(values, axis=-1, keepdims=True))
        return values

    def _impose_on_matrices(self, values: Array) -> Array:
        if self._is_symmetric:
            values = (values + _transposed(values).conj()) / 2
        if self._is_lower:
            values = np.tril(values)
        if self._is_upper:
            values = np.triu(values)
        if self._has_positive_diagonal:  # A diagonal that outweighs its row keeps a matrix positive definite.
            _diagonal(values)[...] = 0
            _diagonal(values)[...] = 2 * np.abs(values).sum(-1) + np.abs(values).max() + (not values.any())
        if self._has_unit_diagonal:
            values = values / _diagonal(values).real.max()
            _diagonal(values)[...] = 1
        return values


def _is_near_one(sums: Any) -> bool:
    return bool(np.allclose(sums, 1, atol=0.01))


def _transposed(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


def _diagonal(matrices: Array) -> Array:
    """Return a view of the diagonals that can be written to."""
    diagonal: Array = np.einsum("...ii->...i", matrices)
    return diagonal
