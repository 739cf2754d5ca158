"""The real or the imaginary values of two arrays, as metrics such as `diff1` and `cosine` read them.

Values are read one tile (a cache-sized box of elements) at a time, with zero in place of NaN and Inf. They are divided
by their largest absolute value before they are summed, so that sums neither overflow nor underflow.
"""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from optrace.metrics.tiles import ArrayPair, Tile
from optrace.model.criteria import Criteria
from optrace.model.elements import Array

TileField: TypeAlias = Literal["actual", "expected", "distance"]

_MAX_CACHED_SIZE = 2**12  # elements; the metrics read a part several times, so a small one is converted only once


class PairPart:
    """The real or the imaginary values of a pair of arrays, with the thresholds that apply to them.

    `pair` has the actual and the expected array. Each of its tiles has three *fields*: the `actual` values, the
    `expected` ones, and the `distance` between them.
    """

    def __init__(self, pair: ArrayPair, thresholds: Criteria, is_imaginary: bool = False) -> None:
        self.pair = pair
        self.thresholds = thresholds
        self.is_imaginary = is_imaginary

    def tiles(self) -> Iterable[Tile]:
        if self.pair.actual.size <= _MAX_CACHED_SIZE:
            return self._cached_tiles
        return map(self.select, self.pair.tiles())

    @cached_property
    def _cached_tiles(self) -> list[Tile]:
        return [self.select(tile) for tile in self.pair.tiles()]

    def select(self, tile: Tile) -> Tile:
        """Return the real or the imaginary values of one of the pair's tiles, whichever this part stands for."""
        if not self.pair.is_complex:
            return tile
        take_part = np.imag if self.is_imaginary else np.real
        actual, expected = take_part(tile.actual), take_part(tile.expected)
        return tile._replace(actual=actual, expected=expected, distance=np.abs(actual - expected))

    @cached_property
    def max_abs(self) -> dict[TileField, float]:
        """The largest magnitude of the actual values, of the expected values, and of the distances between them."""
        peaks = np.zeros(3)
        for tile in self.tiles():
            tile_peaks = [np.abs(tile.actual).max(), np.abs(tile.expected).max(), tile.distance.max()]
            peaks = np.maximum(peaks, tile_peaks)
        actual, expected, distance = peaks.tolist()
        return {"actual": actual, "expected": expected, "distance": distance}

    def values_over_max_abs(self, tile: Tile, field: TileField) -> Array:
        """Return one field of a tile, divided by that field's largest absolute value in all tiles."""
        unit = self.max_abs[field] or 1.0
        values: Array = getattr(tile, field) / unit
        return values

    def norm_over_max_abs(self, field: TileField, order: Literal[1, 2]) -> float:
        """Return the 1-norm or 2-norm of one field over all tiles, divided by that field's largest absolute value."""
        total = sum(float((np.abs(self.values_over_max_abs(tile, field)) ** order).sum()) for tile in self.tiles())
        return math.sqrt(total) if order == 2 else total
