"""A cheap test that passes most honest tiles without working out the allowance of each element."""

import math

import numpy as np

from optrace.metrics.default.scale import is_typical, magnitudes, sample
from optrace.metrics.default.tolerance import limits_of
from optrace.metrics.rounding import Array
from optrace.metrics.tiles import TILE_SIZE, ArrayPair, Window, finite_tile

SMALL = 4096  # up to this many elements, a NumPy call costs more than its arithmetic


class QuickPass:
    """Finds the typical size that a tile's errors would need, then checks by counting that it has it."""

    def __init__(self, pair: ArrayPair) -> None:
        self.pair = pair
        self.limits = limits_of(pair.dtype)
        # Fresh temporaries of a tile's size come from the system as new pages, and cost more than the sums.
        self._scratch = np.empty((2, min(pair.actual.size, TILE_SIZE)), pair.narrow)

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
        scratch = self._scratch[:, : actual.size].reshape(2, *actual.shape)
        difference = np.subtract(actual, expected, out=scratch[0])
        error = _largest(difference)
        if not 0 < error < math.inf:
            return error
        sizes = magnitudes(expected, self.pair.dtype, scratch[1].real)
        scale = self._sufficient_scale(error, difference, sizes)
        return error if scale is not None and self._unbiased(difference, expected, sizes, scale) else None

    def _sufficient_scale(self, error: float, difference: Array, sizes: Array) -> float | None:
        """A typical size that covers the errors, and that the tile has throughout."""
        if sizes.size > SMALL and is_typical(error / self.limits.nearby, sizes):
            return error / self.limits.nearby
        # Errors within an element's own allowance need no help from its neighbours.
        distance = np.abs(difference)
        beyond = distance > self.limits.own * sizes
        if not np.count_nonzero(beyond):
            return 0.0
        scale = float((distance * beyond).max()) / self.limits.nearby
        return scale if is_typical(scale, sizes) else None

    def _unbiased(self, difference: Array, expected: Array, sizes: Array, scale: float) -> bool:
        """Whether a rough estimate of the bias is well within its limit."""
        sizes = sample(sizes)
        units = sizes + (scale + self.pair.dtype.smallest_normal)
        lean = np.vdot(np.sign(sample(expected)), sample(difference) / units).real
        return bool(abs(lean) < self.limits.uniform / 2 * np.add.reduce(sizes / units))


def _largest(values: Array) -> float:
    if values.size <= SMALL or values.dtype.kind == "c":
        return float(np.abs(values).max())
    return abs(max(float(values.max()), -float(values.min())))  # two reads cost less than a write
