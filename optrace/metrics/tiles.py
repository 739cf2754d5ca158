"""Reading two arrays of any strides and dtypes, one tile at a time.

A *tile* is a box of elements that fits in a CPU cache, and a *window* is the tuple of slices that selects it. The
*judged dtype* is the one at whose precision the arrays are compared.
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

Window: TypeAlias = tuple[slice, ...]

TILE_SIZE = 2**17  # the most elements in a tile
_PRECISE_FROM = 256  # Expected values that are this many times as precise as the judged dtype count as exact.
_TILE_ROWS = 32  # long rows are cut so that this many fit in a tile: enough to tell how large a column's values are


def windows(shape: tuple[int, ...]) -> Iterator[Window]:
    """Cut a shape into tiles of nearly equal size. Strides play no part, so they cannot change a verdict."""
    return product(*_slices_by_axis(shape))


@lru_cache(maxsize=256)
def _slices_by_axis(shape: tuple[int, ...]) -> list[list[slice]]:
    """Return the slices into which each axis is cut. Later axes are kept as long as possible."""
    if 0 in shape:
        return [[]]
    slices_by_axis: list[list[slice]] = []
    row_count = math.prod(shape[:-1])
    max_length = TILE_SIZE // min(_TILE_ROWS, row_count)
    size_so_far = 1  # of a tile, over the axes that have been cut
    for length in reversed(shape):
        pieces = math.ceil(length / max_length)
        slices_by_axis.insert(0, [slice(length * i // pieces, length * (i + 1) // pieces) for i in range(pieces)])
        size_so_far *= math.ceil(length / pieces)
        max_length = TILE_SIZE // size_so_far
    return slices_by_axis


class Tile(NamedTuple):
    """The values of two arrays in one window. Where either array has a NaN or an Inf, both are zero here."""

    window: Window
    actual: Array
    expected: Array
    distance: Array  # |actual - expected|
    unmatched: Array  # true where one array has a NaN or an Inf, and the other has something else


class ArrayPair:
    """An actual and an expected array of one shape, and the judged dtype: `dtype`, or else the coarser of the two.

    `arithmetic` says in which lower precision the case allows the op to be computed, if any. `precision` is the judged
    dtype, lowered to that. `may_sum_coarsely` says that running sums may be kept in 16 bits. `input_dtype` is the most
    precise dtype among the op's float inputs.
    """

    def __init__(
        self, actual: Array, expected: Array, dtype: str | None = None, arithmetic: Arithmetic = PLAIN_ARITHMETIC
    ) -> None:
        self.shape = actual.shape
        # A scalar is kept as a vector of one element, so that a window can select it.
        self.actual: Array = actual if actual.ndim else actual[np.newaxis]
        self.expected: Array = expected if actual.ndim else expected[np.newaxis]
        actual_dtype, expected_dtype = dtype_of(actual.dtype), dtype_of(expected.dtype)
        self.dtype = dtype_named(dtype) if dtype else _coarser(actual_dtype, expected_dtype)
        self.precision = arithmetic.precision_of(self.dtype)
        self.may_sum_coarsely = arithmetic.may_sum_coarsely(self.dtype)
        self.input_dtype = dtype_named(arithmetic.input_dtype) if arithmetic.input_dtype else self.dtype
        self.is_complex = "complex" in (actual_dtype.kind, expected_dtype.kind)
        self.double_type: type[np.inexact] = np.complex128 if self.is_complex else np.float64
        self.cheapest_type = self.double_type  # the cheapest type to compute in that changes no value
        if can_represent(DTYPES["float32"], actual_dtype) and can_represent(DTYPES["float32"], self.dtype):
            self.cheapest_type = np.complex64 if self.is_complex else np.float32
        self._must_round_expected = self.dtype.is_float_or_complex and not can_represent(self.dtype, expected_dtype)

    @property
    def is_expected_precise(self) -> bool:
        """Whether the expected values are so much more precise than the judged dtype that they count as exact."""
        expected_dtype = dtype_of(self.expected.dtype)
        return expected_dtype.is_float_or_complex and expected_dtype.eps < self.dtype.eps / _PRECISE_FROM

    def windows(self) -> Iterator[Window]:
        return windows(self.actual.shape)

    def read_expected(self, window: Window) -> Array:
        """Return the expected values in a window, rounded to the judged dtype."""
        values = self.expected[window]
        return round_to(values.astype(self.double_type), self.dtype) if self._must_round_expected else values

    def read(self, window: Window, as_type: type[np.inexact]) -> tuple[Array, Array]:
        """Return the actual and the rounded expected values in a window, with any NaNs and Infs."""
        return np.asarray(self.actual[window], as_type), np.asarray(self.read_expected(window), as_type)

    def fits(self, other: Array | None) -> TypeGuard[Array]:
        """Return whether `other` is an array of the pair's shape, and is complex only if the pair is."""
        return other is not None and other.shape == self.shape and (self.is_complex or not np.iscomplexobj(other))

    def tile(self, window: Window) -> Tile:
        """Return the tile at a window, in double precision. Distances between integers are exact."""
        tile = finite_tile(window, *self.read(window, self.double_type))
        if self.dtype.is_float_or_complex or self.is_complex:
            return tile
        distance = _integer_distance(self.actual[window], self.expected[window])
        return tile._replace(distance=np.where(np.isfinite(distance), distance, 0.0))

    def tiles(self) -> Iterator[Tile]:
        return map(self.tile, self.windows())


def _coarser(actual: DType, expected: DType) -> DType:
    """Return the less precise of two float types. If either is an integer type, return `actual`."""
    return expected if actual.is_float_or_complex and expected.eps > actual.eps else actual


def finite_tile(window: Window, actual: Array, expected: Array) -> Tile:
    """Make a tile of these values: replace NaNs and Infs by zero, and flag those that do not match.

    The real and the imaginary part of a complex value are treated separately.
    """
    if actual.dtype.kind == "c":
        real = finite_tile(window, actual.real, expected.real)
        imag = finite_tile(window, actual.imag, expected.imag)
        actual, expected = real.actual + 1j * imag.actual, real.expected + 1j * imag.expected
        return Tile(window, actual, expected, np.abs(actual - expected), real.unmatched | imag.unmatched)
    both_finite = np.isfinite(actual) & np.isfinite(expected)
    unmatched = ~both_finite
    if unmatched.any():
        both_nan = np.isnan(actual) & np.isnan(expected)
        unmatched &= (actual != expected) & ~both_nan
        actual, expected = np.where(both_finite, actual, 0.0), np.where(both_finite, expected, 0.0)
    return Tile(window, actual, expected, np.abs(actual - expected), unmatched)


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
