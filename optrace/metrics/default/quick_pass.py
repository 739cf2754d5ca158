"""A cheap test that passes most correct tiles without working out the allowed error of each element.

A *tile* is a cache-sized box of elements. An element may err by a share of its own size (absolute value), or by a share
of the *typical size* of the values in its row and column. Finding typical sizes takes sorting. So this test works
backwards: it finds the typical size that the tile's errors would need, and checks by counting that the values are at
least that large.

Every passing result goes through this code, so it avoids temporary arrays and extra passes over the data.
"""

import math

import numpy as np

from optrace.metrics.default.last_rounding import are_whole_numbers, has_too_many_flips
from optrace.metrics.default.scale import is_typical_size_at_least, sizes_ignoring_masks, spread_sample
from optrace.metrics.default.tolerance import rounding_limits
from optrace.metrics.tiles import TILE_SIZE, ArrayPair, TileSlices, tile_without_nan_or_inf
from optrace.model.elements import Array

_FEWEST_TO_SHOW_TRUNCATION = 64  # Fewer elements cannot show that a kernel truncates (rounds towards zero).
_SMALL_TILE_SIZE = 4096  # Up to this many elements, a NumPy call costs more than its arithmetic.


class QuickPass:
    """The cheap test, for the tiles of one actual and one expected array. It passes a tile or leaves it undecided.

    `pair.compute_precision` is the result's dtype, or a less precise dtype in which the op may be computed.
    """

    def __init__(self, pair: ArrayPair) -> None:
        self._pair = pair
        # An element may err by `value_rtol` of its own size, or by `typical_rtol` of the typical size.
        self._limits = rounding_limits(pair.compute_precision)
        # Two buffers are reused for all tiles, since getting new memory from the system for each tile is slow.
        self._buffers = np.empty((2, min(pair.actual.size, TILE_SIZE)), pair.narrowest_exact_type)

    def max_error(self, slices: TileSlices) -> float | None:
        """Return the largest error of the tile at `slices` if the tile clearly passes, or else None."""
        pair = self._pair
        if not pair.dtype.is_float_or_complex:
            actual, expected = pair.actual[slices], pair.expected[slices]
            return 0.0 if actual.dtype == expected.dtype and (actual == expected).all() else None
        actual, expected = pair.read(slices, pair.narrowest_exact_type)
        max_error = self._max_float_error(actual, expected)
        if max_error is None or math.isfinite(max_error):
            return max_error
        # The tile has NaNs or Infs. If they all match, try again without them.
        tile = tile_without_nan_or_inf(slices, actual, expected)
        if tile.has_unmatched_nan_or_inf.any():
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
        if max_error.is_integer() and are_whole_numbers(spread_sample(expected)):
            # The op seems to give whole numbers. They may have to be exact, since rounding does not change them.
            return None
        # These are the absolute values, with zero for the huge values of an attention mask.
        sizes = sizes_ignoring_masks(expected, self._pair.dtype, out=buffers[1].real)
        if self._pair.dtype.size < 2 and has_too_many_flips(np.abs(spread_sample(errors)), spread_sample(sizes)):
            return None
        typical_size = self._sufficient_typical_size(max_error, errors, sizes)
        if typical_size is not None and self._is_clearly_unbiased(errors, expected, sizes, typical_size):
            return max_error
        return None

    def _sufficient_typical_size(self, max_error: float, errors: Array, sizes: Array) -> float | None:
        """Return a typical size that would allow all the errors, or None if the real one may be smaller anywhere."""
        needed_size = max_error / self._limits.typical_rtol
        if sizes.size > _SMALL_TILE_SIZE and is_typical_size_at_least(needed_size, sizes):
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
        # Dividing by these gives large and small elements about equal weight.
        divisors = sampled_sizes + (typical_size + self._pair.dtype.smallest_normal)
        total_error_away_from_zero = np.vdot(np.sign(spread_sample(expected)), spread_sample(errors) / divisors).real
        total_size = np.add.reduce(sampled_sizes / divisors)
        # `many_line_bias` is the relative error that rounding can give to many rows or columns at once.
        limit = self._limits.many_line_bias * total_size
        # A kernel that truncates shrinks the values by less than the limit, so the bound on that side is tighter.
        could_be_truncated = self._pair.dtype.size <= 2 and sizes.size >= _FEWEST_TO_SHOW_TRUNCATION
        return bool(-limit / (5 if could_be_truncated else 2) < total_error_away_from_zero < limit / 2)


def _largest_magnitude(values: Array) -> float:
    if values.size <= _SMALL_TILE_SIZE or values.dtype.kind == "c":
        return float(np.abs(values).max())
    return abs(max(float(values.max()), -float(values.min())))  # Reading twice costs less than writing a copy.
