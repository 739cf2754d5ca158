"""How large the values around an element typically are.

A sum that cancels to nearly zero still carries the rounding error of its terms. The terms are unknown, but
the other results in its row and column were made from terms like them.
"""

import math

import numpy as np

from optrace.metrics.rounding import Array
from optrace.model.dtypes import DType

MASK = 2.0**13  # just under 1e4, the mildest value in common use as an attention mask
QUANTILE = 0.75  # about one standard deviation of normal values, and blind to a quarter of outliers
LUCK = 1e3  # one line in this many may look smaller than it is, even after the allowance for chance
SAMPLE = 16


def magnitudes(values: Array, dtype: DType) -> Array:
    """Absolute values, with zero for masks: what was filled in says nothing about what was computed.

    A mask is at the end of the dtype's range, or is hugely negative with nothing like it on the positive side.
    """
    sizes: Array = np.abs(values)
    if not sizes.max() < MASK:
        sizes[sizes > max(MASK, 0.99 * dtype.max)] = 0
        sizes[values.real < -max(MASK, 16 * float((sizes * (values.real > 0)).max()))] = 0
    return sizes


def typical(sizes: Array) -> Array:
    """The usual size at each place: that of the whole tile, times a factor for its line along each axis.

    Zeros are left out, so that sparse and masked outputs are measured by the values they do have.
    """
    overall = _quantile(np.sort(sizes.ravel()))[0].item()
    scale = np.full((1,) * sizes.ndim, overall)
    axes = [axis for axis, length in enumerate(sizes.shape) if length > 1]
    if overall and len(axes) > 1:
        for axis in sorted(reversed(axes), key=lambda axis: sizes.shape[axis] < SAMPLE):
            scale = np.minimum(scale * _line_factors(sizes / scale, axis), sizes.max())
    return scale


def _line_factors(relative: Array, axis: int) -> Array:
    lines = np.sort(relative.swapaxes(axis, -1))
    level, rank = _quantile(lines)
    # A line of few values may be small by chance. It gets the benefit of the doubt, but is never taken
    # to be larger than both the usual and its own largest value.
    factors = np.minimum(level * LUCK ** (1 / np.maximum(rank, 1)), np.maximum(lines[..., -1:], 1))
    return np.where(level > 0, factors, 1.0).swapaxes(axis, -1)


def _quantile(lines: Array) -> tuple[Array, Array]:
    """The quantile of each sorted line's nonzero values, and its rank among them. A lone outlier is above it."""
    count = (lines > 0).sum(-1, keepdims=True)
    rank = (QUANTILE * (count - 1)).astype(np.intp) + 1
    place = np.minimum(lines.shape[-1] - count + rank, lines.shape[-1]) - 1
    return np.take_along_axis(lines, place, -1), rank


def least_typical(values: Array, dtype: DType) -> float:
    """A cheap, low estimate of the smallest `typical` size in a tile, from a few values of each line.

    Geometric means lie below upper quartiles, and a zero or a mask only pulls them down.
    """
    levels = []
    for axis, length in enumerate(values.shape):
        if length > 1:
            sample = values[(slice(None),) * axis + (slice(None, None, -(-length // SAMPLE) | 1),)]
            logs = np.log(magnitudes(sample, dtype)).sum(axis) / sample.shape[axis]
            levels.append((float(logs.min()), float(logs.sum()) / logs.size))
    if not levels:
        return 0.0
    level = min(mean for _, mean in levels) + sum(least - mean for least, mean in levels)
    return math.exp(level) if level < math.log(dtype.max) else 0.0
