"""A cheap test that passes most honest tiles without working out the allowance of each element."""

import math

import numpy as np

from optrace.metrics.rounding import Array
from optrace.metrics.scale import is_typical, magnitudes
from optrace.metrics.tiles import TILE_SIZE, Pair, Window
from optrace.metrics.tolerance import limits_of

BIAS_SAMPLE = 1024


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
        scratch = self._scratch[:, : actual.size].reshape(3, *actual.shape)
        distance = np.abs(np.subtract(actual, expected, out=scratch[0]), out=scratch[0].real)
        error = float(distance.max())
        if not math.isfinite(error):
            return None
        if error and not self._passes(
            distance, magnitudes(expected, self.pair.dtype, scratch[1].real), scratch[2].real
        ):
            return None
        return error

    def _passes(self, distance: Array, sizes: Array, spare: Array) -> bool:
        limits = self.limits
        excess = np.subtract(distance, np.multiply(sizes, limits.own, out=spare), out=spare)
        needed = max(float(excess.max()) - limits.floor, 0.0) / limits.nearby
        return self._unbiased(distance, sizes, needed) and (not needed or is_typical(needed, sizes))

    def _unbiased(self, distance: Array, sizes: Array, scale: float) -> bool:
        """Whether the errors are too small to be a bias even if they all point one way."""
        step = sizes.size // BIAS_SAMPLE | 1
        distance, sizes = distance.reshape(-1)[::step], sizes.reshape(-1)[::step]
        relative = distance / (sizes + (scale + self.pair.dtype.smallest_normal))
        return bool(relative.sum() <= self.limits.uniform / 2 * np.count_nonzero(sizes))
