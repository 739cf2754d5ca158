"""A cheap test that passes most honest tiles without working out the allowance of each element."""

import math

import numpy as np

from optrace.metrics.rounding import Array
from optrace.metrics.scale import is_typical, magnitudes, sample
from optrace.metrics.tiles import TILE_SIZE, Pair, Window, finite_tile
from optrace.metrics.tolerance import limits_of


class Screen:
    """Finds the typical size that a tile's errors would need, then checks by counting that it has it."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.limits = limits_of(pair.dtype)
        # Fresh temporaries of a tile's size come from the system as new pages, and cost more than the sums.
        self._scratch = np.empty((3, min(pair.actual.size, TILE_SIZE)), pair.narrow)

    def max_error(self, window: Window) -> float | None:
        """The largest error of a tile that plainly passes, or None if it needs a closer look."""
        if not self.pair.dtype.inexact:
            actual, expected = self.pair.actual[window], self.pair.expected[window]
            return 0.0 if actual.dtype == expected.dtype and (actual == expected).all() else None
        actual, expected = self.pair.read(window, self.pair.narrow)
        error = self._max_error(actual, expected)
        if error is None or math.isfinite(error):
            return error
        tile = finite_tile(window, actual, expected)
        error = None if tile.unmatched.any() else self._max_error(tile.actual, tile.expected)
        return None if error == math.inf else error

    def _max_error(self, actual: Array, expected: Array) -> float | None:
        scratch = self._scratch[:, : actual.size].reshape(3, *actual.shape)
        distance = np.abs(np.subtract(actual, expected, out=scratch[0]), out=scratch[0].real)
        error = float(distance.max())
        if not 0 < error < math.inf:
            return error
        sizes = magnitudes(expected, self.pair.dtype, scratch[1].real)
        return error if self._passes(distance, sizes, scratch[2].real) else None

    def _passes(self, distance: Array, sizes: Array, spare: Array) -> bool:
        limits = self.limits
        excess = np.subtract(distance, np.multiply(sizes, limits.own, out=spare), out=spare)
        needed = max(float(excess.max()) - limits.floor, 0.0) / limits.nearby
        return self._unbiased(sample(distance), sample(sizes), needed) and (
            not needed or is_typical(needed, sizes)
        )

    def _unbiased(self, distance: Array, sizes: Array, scale: float) -> bool:
        """Whether the errors are too small to be a bias even if they all point one way."""
        relative = distance / (sizes + (scale + self.pair.dtype.smallest_normal))
        return bool(relative.sum() <= self.limits.uniform / 2 * np.count_nonzero(sizes))
