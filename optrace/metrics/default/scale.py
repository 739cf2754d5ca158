"""The typical size at each element of a tile: how large the values around it usually are.

A sum that cancels to nearly zero still has the rounding error of its summands. The summands are unknown, but the other
results in its row and column were made from summands like them.

A *tile* is a cache-sized box of elements, and a *line* is its elements along one axis, such as a row or a column. The
*size* of a value is its absolute value. A *mask* is a huge value that was filled in and not computed, as attention does
with -1e9. Zeros and masks are left out, so that sparse and masked outputs are measured by the values that they do have.
"""

import math
from functools import lru_cache

import numpy as np

from optrace.model.dtypes import DType
from optrace.model.elements import Array

MASK_MAGNITUDE = 2.0**13  # just under 1e4, the smallest value in common use as an attention mask
# For normally distributed values, this quantile of the sizes is about one standard deviation. It ignores outliers.
UPPER_QUARTILE = 0.75
MIN_ELEMENTS_FOR_STATISTICS = 8  # This many elements are enough to show how large their values usually are.

# The values of a line may be small by chance. So its upper quartile is raised, until only one line in this many is
# still underestimated.
_CHANCE_ODDS = 1e6
_COUNTED_PER_LINE = 48  # how many elements of each line `is_typical_size_at_least` looks at; must fit in a uint8
_SAMPLE_SIZE = 1024


def sizes_ignoring_masks(values: Array, dtype: DType, out: Array | None = None) -> Array:
    """Return the absolute values, with zero for each mask. If all values are masks, none is set to zero."""
    sizes: Array = np.abs(values, out=out)
    if not sizes.max() < MASK_MAGNITUDE:
        np.minimum(sizes, dtype.max, out=sizes)  # the modulus of a complex number can overflow
        is_mask = _find_masks(values, sizes)
        if not is_mask.all():
            sizes *= ~is_mask
    return sizes


def _find_masks(values: Array, sizes: Array) -> Array:
    """Flag the values that seem to be masks.

    These are huge negative values that are far larger than every positive value, and values of the largest size if that
    size occurs often.
    """
    is_mask: Array = values.real < -max(MASK_MAGNITUDE, 16 * float(values.real.max()))
    is_largest = sizes == sizes.max()
    if np.count_nonzero(is_largest) > max(1, sizes.size // 64):
        is_mask |= is_largest
    return is_mask


def quantile_of_nonzero(sizes: Array, share: float) -> float:
    """Return the size that this share of the nonzero sizes is below, judging by a sample."""
    sample = np.sort(spread_sample(sizes[sizes > 0]))
    return float(sample[int(share * (sample.size - 1))]) if sample.size else 0.0


def typical_sizes_by_row_and_column(sizes: Array) -> Array:
    """Return the typical size at each element: that of the whole tile, times a factor for each line through it.

    The result broadcasts to the shape of `sizes`.
    """
    typical = _starting_sizes(sizes)
    largest = sizes.max()
    if not largest:
        return typical
    for axis in _line_axes(sizes.shape):
        typical = np.clip(typical * _line_factors(sizes / typical, axis), math.ulp(0.0), largest)
    return typical


def _starting_sizes(sizes: Array) -> Array:
    """Return the typical size before any line is looked at: one for the tile, or one for each of its small matrices."""
    lengths = [length for length in sizes.shape if length > 1]
    is_batch_of_small_matrices = len(lengths) > 2 and max(lengths[-2:]) < 2 * MIN_ELEMENTS_FOR_STATISTICS
    if is_batch_of_small_matrices:
        # Their rows are too short to show a typical size, so each whole matrix is read as one line.
        matrices = sizes.reshape(-1, lengths[-2] * lengths[-1])
        return np.broadcast_to(typical_sizes_by_row_and_column(matrices), matrices.shape).reshape(sizes.shape)
    quantile, _ = _nonzero_quantiles(np.sort(sizes, axis=None))
    return quantile.reshape((1,) * sizes.ndim)


@lru_cache(maxsize=256)
def _line_axes(shape: tuple[int, ...]) -> list[int]:
    """Return the axes whose lines get a factor: the last two, and any other long axis. Short axes are listed last."""
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    if len(axes) < 2:
        return []  # The only line is the whole tile.
    chosen = axes[:2] + [axis for axis in axes[2:] if shape[axis] >= MIN_ELEMENTS_FOR_STATISTICS]
    return sorted(chosen, key=lambda axis: shape[axis] < MIN_ELEMENTS_FOR_STATISTICS)


def _line_factors(relative_sizes: Array, axis: int) -> Array:
    """Return how many times larger each line along `axis` is than the typical size found so far.

    `relative_sizes` has the sizes divided by that typical size.
    """
    lines = np.array(relative_sizes.swapaxes(axis, -1), order="C")
    lines.sort()
    quantiles, ranks = _nonzero_quantiles(lines)
    # A line of few values may be small by chance, so its factor is raised. A factor below 1 rises to 1 at most. A
    # factor above 1 rises at most to its own square, and never past the line's largest value.
    raised = quantiles * _CHANCE_ODDS ** (1 / ranks)
    line_maxima = lines[..., -1:]
    ceilings = np.maximum(np.minimum(quantiles * quantiles, line_maxima), 1)
    factors = np.where(quantiles > 0, np.minimum(raised, ceilings), 1.0)
    return factors.swapaxes(axis, -1)


def _nonzero_quantiles(sorted_lines: Array) -> tuple[Array, Array]:
    """Return the upper quartile of the nonzero values along the last axis, and its rank among them, counted from 1.

    The rank is rounded down, so a single outlier is always above the quartile.
    """
    length = sorted_lines.shape[-1]
    nonzero_counts = (sorted_lines > 0).sum(-1, keepdims=True)
    ranks = (UPPER_QUARTILE * (nonzero_counts - 1)).astype(np.intp) + 1
    zero_counts = length - nonzero_counts
    indices = np.minimum(zero_counts + ranks, length) - 1
    return np.take_along_axis(sorted_lines, indices, -1), ranks


def is_typical_size_at_least(size: float, sizes: Array) -> bool:
    """Return whether counting shows that the typical size is at least `size` at every element.

    Counting is much faster than sorting. False means only that the count could not show it.
    """
    sample = spread_sample(sizes)
    nonzero_count = int(np.count_nonzero(sample))
    if np.count_nonzero(sample >= size) < (1 - UPPER_QUARTILE) * nonzero_count + 1:
        return False
    axes = _line_axes(sizes.shape)
    if not axes:
        return True
    # Where a row of small values crosses a column of small values, their factors multiply. So the ratio of `size` to
    # the tile's mean size is split evenly among the axes.
    mean_size = max(float(sample.sum()) / nonzero_count, size)
    size_per_line = mean_size * (size / mean_size) ** (1 / len(axes))
    return all(_is_each_line_at_least(size_per_line, sizes, axis) for axis in axes)


def _is_each_line_at_least(size: float, sizes: Array, axis: int) -> bool:
    """Return whether the upper quartile of each line along `axis`, raised to allow for chance, is at least `size`."""
    line_starts = sizes.swapaxes(axis, 0)[:_COUNTED_PER_LINE]
    rank = UPPER_QUARTILE * sizes.shape[axis] + 1
    large_counts = _count_along_first_axis(line_starts >= size / _CHANCE_ODDS ** (1 / rank))
    if large_counts.min() >= (1 - UPPER_QUARTILE) * len(line_starts) + 1:
        return True  # Zeros would only lower the count that is needed, so they need not be counted.
    nonzero_counts = _count_along_first_axis(line_starts > 0)
    return bool((large_counts >= (1 - UPPER_QUARTILE) * nonzero_counts + 1).all())


def _count_along_first_axis(flags: Array) -> Array:
    """Count the true flags. Adding them as bytes spares the cast to int64 that `sum` makes."""
    counts: Array = np.add.reduce(flags.view(np.uint8), 0, np.uint8)
    return counts


def spread_sample(values: Array) -> Array:
    """Return about a thousand values from all over a tile, or all the values of a small one."""
    if values.size < 2 * _SAMPLE_SIZE:
        return values.ravel()
    odd_step = (values.size // _SAMPLE_SIZE) | 1  # an even step would often visit only a few of the columns
    return values.flat[::odd_step]
