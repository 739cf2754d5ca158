"""Two arrays of any strides and dtypes, read a cache-sized tile at a time."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from optrace.metrics.rounding import Array, dtype_of, holds, rounded
from optrace.model.dtypes import DTYPES, DType, dtype_named

Window: TypeAlias = tuple[slice, ...]

TILE_SIZE = 2**17
TILE_ROWS = 32  # enough of a column to tell how large its values are


def windows(shape: tuple[int, ...]) -> Iterator[Window]:
    """Cut a shape into boxes of nearly equal size. Strides play no part, so they cannot change a verdict."""
    return product(*_cuts(shape))


@lru_cache(maxsize=256)
def _cuts(shape: tuple[int, ...]) -> list[list[slice]]:
    if 0 in shape:
        return [[]]
    cuts: list[list[slice]] = []
    taken, room = 1, TILE_SIZE // min(TILE_ROWS, math.prod(shape[:-1]))
    for length in reversed(shape):
        pieces = -(-length // room)
        cuts.append([slice(length * i // pieces, length * (i + 1) // pieces) for i in range(pieces)])
        taken *= -(-length // pieces)
        room = TILE_SIZE // taken
    return cuts[::-1]


class Tile(NamedTuple):
    """Finite values to compare. Where either side has a NaN or an Inf, both are zero here."""

    window: Window
    actual: Array
    expected: Array
    distance: Array
    unmatched: Array  # where a NaN or an Inf faces something else


class ArrayPair:
    """An actual and an expected array of one shape, and the dtype at whose precision they are judged."""

    def __init__(self, actual: Array, expected: Array, dtype: str | None = None) -> None:
        self.shape = actual.shape
        self.actual: Array = actual if actual.ndim else actual[None]
        self.expected: Array = expected if actual.ndim else expected[None]
        ours, theirs = dtype_of(actual.dtype), dtype_of(expected.dtype)
        self.dtype = dtype_named(dtype) if dtype else _coarser(ours, theirs)
        self.complex = "complex" in (ours.kind, theirs.kind)
        self.wide: type[np.inexact] = np.complex128 if self.complex else np.float64
        self.narrow = self.wide  # the cheapest type to compute in that loses nothing
        if holds(DTYPES["float32"], ours) and holds(DTYPES["float32"], self.dtype):
            self.narrow = np.complex64 if self.complex else np.float32
        self._rounds = self.dtype.inexact and not holds(self.dtype, theirs)

    def windows(self) -> Iterator[Window]:
        return windows(self.actual.shape)

    def read_expected(self, window: Window) -> Array:
        """The expected values as the judged dtype would hold them."""
        values = self.expected[window]
        return rounded(values.astype(self.wide), self.dtype) if self._rounds else values

    def read(self, window: Window, held_as: type[np.inexact]) -> tuple[Array, Array]:
        return np.asarray(self.actual[window], held_as), np.asarray(self.read_expected(window), held_as)

    def fitted(self, precise: Array | None) -> Array | None:
        """A third array to read through the same windows, unless it cannot be a result of the same op."""
        if precise is None or precise.shape != self.shape or (np.iscomplexobj(precise) and not self.complex):
            return None
        return np.atleast_1d(precise)

    def tile(self, window: Window) -> Tile:
        tile = finite_tile(window, *self.read(window, self.wide))
        if self.dtype.inexact or self.complex:
            return tile
        exact = _integer_distance(self.actual[window], self.expected[window])
        return tile._replace(distance=np.where(np.isfinite(exact), exact, 0.0))

    def tiles(self) -> Iterator[Tile]:
        return map(self.tile, self.windows())


def _coarser(actual: DType, expected: DType) -> DType:
    return expected if actual.inexact and expected.eps > actual.eps else actual


def finite_tile(window: Window, actual: Array, expected: Array) -> Tile:
    """Set the NaNs and Infs aside, noting those that do not match. Complex parts count separately."""
    if actual.dtype.kind == "c":
        real = finite_tile(window, actual.real, expected.real)
        imag = finite_tile(window, actual.imag, expected.imag)
        actual, expected = real.actual + 1j * imag.actual, real.expected + 1j * imag.expected
        return Tile(window, actual, expected, np.abs(actual - expected), real.unmatched | imag.unmatched)
    finite = np.isfinite(actual) & np.isfinite(expected)
    unmatched = ~finite
    if unmatched.any():
        unmatched &= (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
        actual, expected = np.where(finite, actual, 0.0), np.where(finite, expected, 0.0)
    return Tile(window, actual, expected, np.abs(actual - expected), unmatched)


def _integer_distance(actual: Array, expected: Array) -> Array:
    """Subtract in two halves, since a float64 cannot tell large 64-bit integers apart."""
    (high, low), (other_high, other_low) = _halves(actual), _halves(expected)
    distance: Array = np.abs((high - other_high) + (low - other_low))
    return distance


def _halves(values: Array) -> tuple[Array, Array]:
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return values.astype(np.float64), np.zeros(())
    low = values & 0xFFFFFFFF
    return (values - low).astype(np.float64), low.astype(np.float64)
