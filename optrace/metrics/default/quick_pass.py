"""A cheap test that passes most correct tiles without working out the allowed error of each element.

A *tile* is a cache-sized box of elements, and a *window* is the slices that select it. An element may err by a share of
its own size, or by a share of the *typical size* of the values in its row and column. Finding typical sizes takes
sorting. This test works backwards: it finds the typical size that the tile's errors would need, and checks by counting
that the values are at least that large.

Every passing result goes through this code, so it avoids temporary arrays and extra passes over the data.

An `ArrayPair` has the whole actual and expected arrays. Its `dtype` is that of the result, and its `precision` is that
dtype or a coarser one that the case allows.
"""

import math

import numpy as np

from optrace.metrics.default.last_rounding import are_whole
from optrace.metrics.default.scale import is_typical_size_at_least, spread_sample, unmasked_sizes
from optrace.metrics.default.tolerance import limits_of
from optrace.metrics.tiles import TILE_SIZE, ArrayPair, Window, finite_tile
from optrace.model.elements import Array

_FEWEST_TO_SHOW_TRUNCATION = 64  # elements
_SMALL_TILE = 4096  # up to this many elements, a NumPy call costs more than its arithmetic


class QuickPass:
    """The cheap test, for the tiles of one pair of arrays. It passes a tile or leaves it undecided.

    The pair's `cheapest_type` is the narrowest NumPy type to compute in that changes no value.
    """

    def __init__(self, pair: ArrayPair) -> None:
        self._pair = pair
        # An element may err by `value_rtol` of its own size, or by `typical_rtol` of the typical size.
        self._limits = limits_of(pair.precision)
        # Two buffers are reused for all tiles. New ones would come from the system as new pages, which is slow.
        self._buffers = np.empty((2, min(pair.actual.size, TILE_SIZE)), pair.cheapest_type)

    def max_error(self, window: Window) -> float | None:
        """Return the largest error of the tile at `window` if the tile clearly passes, or else None."""
        pair = self._pair
        if not pair.dtype.is_float_or_complex:
            actual, expected = pair.actual[window], pair.expected[window]
            return 0.0 if actual.dtype == expected.dtype and (actual == expected).all() else None
        actual, expected = pair.read(window, pair.cheapest_type)
        max_error = self._max_float_error(actual, expected)
        if max_error is None or math.isfinite(max_error):
            return max_error
        # The tile has NaNs or Infs. If they all match, try again without them.
        tile = finite_tile(window, actual, expected)  # It has zeros in their place, and flags those that do not match.
        if tile.unmatched.any():
            return None
        max_error = self._max_float_error(tile.actual, tile.expected)
        return None if max_error == math.inf else max_error

    def _max_float_error(self, actual: Array, expected: Array) -> float | None:
        """Return the largest error if it is not finite or if the tile clearly passes, or else None."""
        buffers = self._buffers[:, : actual.size].reshape(2, *actual.shape)
        errors = np.subtract(actual, expected, out=buffers[0])
        max_error = _largest_magnitude(errors)
        if not 0 < max_error < math.inf:
            return max_error
        if max_error.is_integer() and are_whole(spread_sample(expected)):
            return None  # A sample of the values is all whole numbers, which may have to be exact.
        # These are the absolute values, with zero for the huge values of an attention mask.
        sizes = unmasked_sizes(expected, self._pair.dtype, out=buffers[1].real)
        typical_size = self._sufficient_typical_size(max_error, errors, sizes)
        if typical_size is not None and self._is_clearly_unbiased(errors, expected, sizes, typical_size):
            return max_error
        return None

    def _sufficient_typical_size(self, max_error: float, errors: Array, sizes: Array) -> float | None:
        """Return a typical size that allows all the errors, if the tile has that size everywhere, or else None."""
        needed_size = max_error / self._limits.typical_rtol
        if sizes.size > _SMALL_TILE and is_typical_size_at_least(needed_size, sizes):
            return needed_size
        # An error that the element's own size allows needs no typical size.
        distances = np.abs(errors)
        needs_typical_size = distances > self._limits.value_rtol * sizes
        if not np.count_nonzero(needs_typical_size):
            return 0.0
        needed_size = float((distances * needs_typical_size).max()) / self._limits.typical_rtol
        return needed_size if is_typical_size_at_least(needed_size, sizes) else None

    def _is_clearly_unbiased(self, errors: Array, expected: Array, sizes: Array, typical_size: float) -> bool:
        """Return whether the relative error that a sample of the elements has in common is far under its limit."""
        sampled_sizes = spread_sample(sizes)
        units = sampled_sizes + (typical_size + self._pair.dtype.smallest_normal)  # these give elements equal weight
        total_error_away_from_zero = np.vdot(np.sign(spread_sample(expected)), spread_sample(errors) / units).real
        total_size = np.add.reduce(sampled_sizes / units)
        limit = self._limits.many_line_bias * total_size  # the bias that many rows or columns may have in common
        # Truncation shrinks values by less than the limit, so a smaller loss already needs a closer look.
        could_be_truncated = self._pair.dtype.size <= 2 and sizes.size >= _FEWEST_TO_SHOW_TRUNCATION
        return bool(-limit / (5 if could_be_truncated else 2) < total_error_away_from_zero < limit / 2)


def _largest_magnitude(values: Array) -> float:
    if values.size <= _SMALL_TILE or values.dtype.kind == "c":
        return float(np.abs(values).max())
    return abs(max(float(values.max()), -float(values.min())))  # reading twice costs less than writing a copy
