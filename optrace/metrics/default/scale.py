"""How large the values around an element typically are.

A sum that cancels to nearly zero still carries the rounding error of its terms. The terms are unknown, but
the other results in its row and column were made from terms like them.
"""

import math
from functools import lru_cache

import numpy as np

from optrace.metrics.rounding import Array
from optrace.model.dtypes import DType

MASK_MAGNITUDE = 2.0**13  # just under 1e4, the mildest value in common use as an attention mask
QUANTILE = 0.75  # about one standard deviation of normal values, and blind to a quarter of outliers
LUCK = 1e6  # one line in this many may look smaller than it is, even after the allowance for chance
LONG_LINE = 8  # a line that can speak for itself
COUNTED = 48  # how much of each line a quick count looks at


def magnitudes(values: Array, dtype: DType, out: Array | None = None) -> Array:
    """Absolute values, with zero for masks: what was filled in says nothing about what was computed."""
    sizes: Array = np.abs(values, out=out)
    if not sizes.max() < MASK_MAGNITUDE:
        np.minimum(sizes, dtype.max, out=sizes)  # the modulus of a complex number can overflow
        masks = _masks(values, sizes)
        if not masks.all():
            sizes *= ~masks
    return sizes


def _masks(values: Array, sizes: Array) -> Array:
    """Huge values that repeat, or that are negative with nothing like them on the positive side."""
    negative: Array = values.real < -max(MASK_MAGNITUDE, 16 * float(values.real.max()))
    largest = sizes == sizes.max()
    return negative | largest if np.count_nonzero(largest) > max(1, sizes.size // 64) else negative


def typical(sizes: Array) -> Array:
    """The usual size at each place: that of the whole tile, times a factor for its line along each axis.

    Zeros are left out, so that sparse and masked outputs are measured by the values they do have.
    """
    scale, largest = _overall(sizes), sizes.max()
    for axis in _axes(sizes.shape) if largest else ():
        scale = np.clip(scale * _line_factors(sizes / scale, axis), math.ulp(0.0), largest)
    return scale


def _overall(sizes: Array) -> Array:
    """The size to start from. Small matrices say more when each is read as one line than row by row."""
    lengths = [length for length in sizes.shape if length > 1]
    if len(lengths) > 2 and max(lengths[-2:]) < 2 * LONG_LINE:
        lines = sizes.reshape(-1, lengths[-2] * lengths[-1])
        return np.broadcast_to(typical(lines), lines.shape).reshape(sizes.shape)
    return _quantile(np.sort(sizes, None))[0].reshape((1,) * sizes.ndim)


@lru_cache(maxsize=256)
def _axes(shape: tuple[int, ...]) -> list[int]:
    """The axes along which sizes are compared: the last two and any other long one. Short ones come last."""
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    chosen = axes[:2] + [axis for axis in axes[2:] if shape[axis] >= LONG_LINE]
    return sorted(chosen, key=lambda axis: shape[axis] < LONG_LINE) if len(axes) > 1 else []


def _line_factors(relative: Array, axis: int) -> Array:
    lines = np.array(relative.swapaxes(axis, -1), order="C")
    lines.sort()
    level, rank = _quantile(lines)
    # A line of few values may be small by chance, so it gets the benefit of the doubt: up to the usual
    # size or, the more it stands out above that, up to its own largest value.
    ceiling = np.maximum(np.minimum(level * level, lines[..., -1:]), 1)
    factors = np.minimum(level * LUCK ** (1 / rank), ceiling)
    return np.where(level > 0, factors, 1.0).swapaxes(axis, -1)


def _quantile(lines: Array) -> tuple[Array, Array]:
    """The quantile of each sorted line's nonzero values, and its rank. A lone outlier is always above it."""
    count = (lines > 0).sum(-1, keepdims=True)
    rank = (QUANTILE * (count - 1)).astype(np.intp) + 1
    place = np.minimum(lines.shape[-1] - count + rank, lines.shape[-1]) - 1
    return np.take_along_axis(lines, place, -1), rank


def is_typical(size: float, sizes: Array) -> bool:
    """Whether counting alone shows that the typical size is at least `size` all over a tile."""
    some = sample(sizes)
    count = int(np.count_nonzero(some))
    if np.count_nonzero(some >= size) < (1 - QUANTILE) * count + 1:
        return False
    axes, usual = _axes(sizes.shape), max(float(some.sum()) / count, size)
    # Where a small row crosses a small column their factors multiply, so each has a share of the slack.
    return all(_lines_reach(usual * (size / usual) ** (1 / len(axes)), sizes, axis) for axis in axes)


def _lines_reach(size: float, sizes: Array, axis: int) -> bool:
    lines = sizes.swapaxes(axis, 0)[:COUNTED]
    large = _count(lines >= size / LUCK ** (1 / (QUANTILE * sizes.shape[axis] + 1)))
    if large.min() >= (1 - QUANTILE) * len(lines) + 1:
        return True
    nonzero = _count(lines > 0)
    return bool((large >= (1 - QUANTILE) * nonzero + 1).all())


def _count(flags: Array) -> Array:
    counts: Array = np.add.reduce(flags.view(np.uint8), 0, np.uint8)
    return counts


def sample(values: Array) -> Array:
    """About a thousand values from all over a tile. An odd step does not fall in with the rows."""
    return values.ravel() if values.size < 2048 else values.flat[:: values.size // 1024 | 1]
