"""Reading two arrays of any strides and dtypes, one tile at a time.

A *tile* is a box of elements that fits in a CPU cache. The *judged dtype* is the dtype at whose precision the arrays
are compared.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple, TypeAlias, TypeGuard

import numpy as np

from optrace.metrics.arithmetic import PLAIN_ARITHMETIC, Arithmetic
from optrace.metrics.rounding import can_represent, dtype_of, round_to
from optrace.model.dtypes import DTYPES, DType, dtype_named
from optrace.model.elements import Array

TileSlices: TypeAlias = tuple[slice, ...]  # one slice for each axis; together they select a tile

TILE_SIZE = 2**17  # the most elements in a tile
_FAR_WIDER_FACTOR = 256  # Expected values that are this many times as precise as the judged dtype count as exact.
# Long rows are cut so that this many fit in a tile. That is enough to tell how large a column's values are.
_TILE_ROWS = 32


def tile_slices(shape: tuple[int, ...]) -> Iterator[TileSlices]:
    """Return the slices that cut a shape into tiles of nearly equal size.

    Strides play no part, so two arrays with the same values are always judged alike.
    """
    return product(*_slices_by_axis(shape))


@lru_cache(maxsize=256)
def _slices_by_axis(shape: tuple[int, ...]) -> list[list[slice]]:
    """Return the slices into which each axis is cut. Later axes are kept as long as possible."""
    if 0 in shape:
        return [[]]
    slices_by_axis: list[list[slice]] = []
    row_count = math.prod(shape[:-1])
    max_length = TILE_SIZE // min(_TILE_ROWS, row_count)
    size_so_far = 1  # the number of elements in a tile, counting only the axes that have been cut so far
    for length in reversed(shape):
        pieces = math.ceil(length / max_length)
        slices_by_axis.insert(0, [slice(length * i // pieces, length * (i + 1) // pieces) for i in range(pieces)])
        size_so_far *= math.ceil(length / pieces)
        max_length = TILE_SIZE // size_so_far
    return slices_by_axis


def last_lines(slices: TileSlices, shape: tuple[int, ...]) -> Iterator[tuple[slice | int, ...]]:
    """Yield an index into a tile for each of the array's ends that lies in it.

    The ends are the array's last row, and its last position along each axis that is longer than 1.
    """
    reaches_end = [part.stop == length for part, length in zip(slices, shape, strict=True)]
    for axis, length in enumerate(shape):
        if reaches_end[axis] and length > 1:
            yield (*[slice(None)] * axis, -1)
    if len(shape) > 2 and all(reaches_end[:-1]):
        yield (-1,) * (len(shape) - 1)


class Tile(NamedTuple):
    """The values of two arrays in one tile. Where either array has a NaN or an Inf, both are zero here."""

    slices: TileSlices
    actual: Array
    expected: Array
    distance: Array  # |actual - expected|
    has_unmatched_nan_or_inf: Array  # true where one array has a NaN or an Inf, and the other has something else


class ArrayPair:
    """An actual and an expected array of one shape, and the precision at which they are compared.

    The judged dtype is `dtype`, or else the less precise of the two arrays' dtypes. `arithmetic` says in which lower
    precision the op may be computed, if any. `compute_precision` is the judged dtype, lowered to that precision.
    """

    def __init__(
        self, actual: Array, expected: Array, dtype: str | None = None, arithmetic: Arithmetic = PLAIN_ARITHMETIC
    ) -> None:
        self.shape = actual.shape
        # A scalar is kept as a vector of one element, so that a slice can select it.
        self.actual: Array = actual if actual.ndim else actual[np.newaxis]
        self.expected: Array = expected if actual.ndim else expected[np.newaxis]
        actual_dtype, expected_dtype = dtype_of(actual.dtype), dtype_of(expected.dtype)
        self.dtype = dtype_named(dtype) if dtype else _less_precise(actual_dtype, expected_dtype)
        self.arithmetic = arithmetic
        self.compute_precision = arithmetic.precision_of(self.dtype)
        self.may_sum_in_16_bits = arithmetic.may_sum_in_16_bits(self.dtype)
        input_dtype_name = arithmetic.widest_input_dtype
        self.widest_input_dtype = dtype_named(input_dtype_name) if input_dtype_name else self.dtype
        self.is_complex = "complex" in (actual_dtype.kind, expected_dtype.kind)
        self.double_precision_type: type[np.inexact] = np.complex128 if self.is_complex else np.float64
        # This is the narrowest NumPy type to compute in that changes no value.
        self.narrowest_exact_type = self.double_precision_type
        if can_represent(DTYPES["float32"], actual_dtype) and can_represent(DTYPES["float32"], self.dtype):
            self.narrowest_exact_type = np.complex64 if self.is_complex else np.float32
        self._must_round_expected = self.dtype.is_float_or_complex and not can_represent(self.dtype, expected_dtype)

    @property
    def has_far_wider_expected_dtype(self) -> bool:
        """Whether the expected values are so much more precise than the judged dtype that they count as exact."""
        expected_dtype = dtype_of(self.expected.dtype)
        return expected_dtype.is_float_or_complex and expected_dtype.eps < self.dtype.eps / _FAR_WIDER_FACTOR

    def tile_slices(self) -> Iterator[TileSlices]:
        return tile_slices(self.actual.shape)

    def read_expected(self, slices: TileSlices) -> Array:
        """Return the expected values of one tile, rounded to the judged dtype."""
        values = self.expected[slices]
        return round_to(values.astype(self.double_precision_type), self.dtype) if self._must_round_expected else values

    def read(self, slices: TileSlices, as_type: type[np.inexact]) -> tuple[Array, Array]:
        """Return the actual and the rounded expected values of one tile, with any NaNs and Infs."""
        return np.asarray(self.actual[slices], as_type), np.asarray(self.read_expected(slices), as_type)

    def has_same_shape_and_kind(self, other: Array | None) -> TypeGuard[Array]:
        """Return whether `other` is an array of the pair's shape, and is complex only if the pair is."""
        return other is not None and other.shape == self.shape and (self.is_complex or not np.iscomplexobj(other))

    def tile(self, slices: TileSlices) -> Tile:
        """Return the tile at `slices`, in double precision. Distances between integers are exact."""
        tile = tile_without_nan_or_inf(slices, *self.read(slices, self.double_precision_type))
        if self.dtype.is_float_or_complex or self.is_complex:
            return tile
        distance = _integer_distance(self.actual[slices], self.expected[slices])
        return tile._replace(distance=np.where(np.isfinite(distance), distance, 0.0))

    def tiles(self) -> Iterator[Tile]:
        return map(self.tile, self.tile_slices())


def _less_precise(actual: DType, expected: DType) -> DType:
    """Return the less precise of two float types. If either is an integer type, return `actual`."""
    return expected if actual.is_float_or_complex and expected.eps > actual.eps else actual


def tile_without_nan_or_inf(slices: TileSlices, actual: Array, expected: Array) -> Tile:
    """Make a tile of these values: replace NaNs and Infs by zero, and flag those that do not match.

    The real and the imaginary part of a complex value are treated separately.
    """
    if actual.dtype.kind == "c":
        real = tile_without_nan_or_inf(slices, actual.real, expected.real)
        imag = tile_without_nan_or_inf(slices, actual.imag, expected.imag)
        actual, expected = real.actual + 1j * imag.actual, real.expected + 1j * imag.expected
        return Tile(
            slices,
            actual,
            expected,
            np.abs(actual - expected),
            real.has_unmatched_nan_or_inf | imag.has_unmatched_nan_or_inf,
        )
    both_finite = np.isfinite(actual) & np.isfinite(expected)
    is_unmatched = ~both_finite
    if is_unmatched.any():
        both_nan = np.isnan(actual) & np.isnan(expected)
        is_unmatched &= (actual != expected) & ~both_nan
        actual, expected = np.where(both_finite, actual, 0.0), np.where(both_finite, expected, 0.0)
    return Tile(slices, actual, expected, np.abs(actual - expected), is_unmatched)


def _integer_distance(actual: Array, expected: Array) -> Array:
    """Return `|actual - expected|`, subtracted in two halves, since a float64 cannot tell large integers apart."""
    actual_high, actual_low = _split_high_low(actual)
    expected_high, expected_low = _split_high_low(expected)
    distance: Array = np.abs((actual_high - expected_high) + (actual_low - expected_low))
    return distance


def _split_high_low(values: Array) -> tuple[Array, Array]:
    """Return two float64 arrays whose exact sum is `values`. Only 64-bit integers need the second."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return values.astype(np.float64), np.zeros(())
    low = values & 0xFFFFFFFF
    return (values - low).astype(np.float64), low.astype(np.float64)
