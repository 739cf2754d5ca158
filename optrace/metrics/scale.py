"""How large the values around an element typically are.

A sum that cancels to nearly zero still carries the rounding error of its terms. The terms are unknown, but
the other results in its row and column were made from terms like them.
"""

import numpy as np

from optrace.metrics.rounding import Array
from optrace.model.dtypes import DType

MASK = 2.0**13  # just under 1e4, the mildest value in common use as an attention mask
QUANTILE = 0.75  # about one standard deviation of normal values, and blind to a quarter of outliers
LUCK = 1e6  # one line in this many may look smaller than it is, even after the allowance for chance
LONG = 8  # a line that can speak for itself


def magnitudes(values: Array, dtype: DType, out: Array | None = None) -> Array:
    """Absolute values, with zero for masks: what was filled in says nothing about what was computed.

    A mask is at the end of the dtype's range, or is hugely negative with nothing like it on the positive side.
    """
    sizes: Array = np.abs(values, out=out)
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
    for axis in _axes(sizes.shape) if overall else ():
        scale = np.minimum(scale * _line_factors(sizes / scale, axis), sizes.max())
    return scale


def _axes(shape: tuple[int, ...]) -> list[int]:
    """The axes along which sizes are compared: the last two and any other long one. Short ones come last."""
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    chosen = axes[:2] + [axis for axis in axes[2:] if shape[axis] >= LONG]
    return sorted(chosen, key=lambda axis: shape[axis] < LONG) if len(axes) > 1 else []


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
    """The quantile of each sorted line's nonzero values, and its rank among them. A lone outlier is above it."""
    count = (lines > 0).sum(-1, keepdims=True)
    rank = (QUANTILE * (count - 1)).astype(np.intp) + 1
    place = np.minimum(lines.shape[-1] - count + rank, lines.shape[-1]) - 1
    return np.take_along_axis(lines, place, -1), rank


def is_typical(size: float, sizes: Array) -> bool:
    """Whether counting alone shows that the typical size is at least `size` all over a tile."""
    axes = _axes(sizes.shape)
    if not axes:
        return bool(np.count_nonzero(sizes >= size) > (1 - QUANTILE) * sizes.size + 1)
    # Where a small row crosses a small column their factors multiply, so each has a share of the slack.
    usual = max(float(sizes.sum()) / sizes.size, size)
    large = (sizes >= usual * (size / usual) ** (1 / len(axes))).view(np.uint8)
    return all(_fewest(large, axis) > (1 - QUANTILE) * sizes.shape[axis] + 1 for axis in axes)


def _fewest(flags: Array, axis: int) -> int:
    return int(flags.sum(axis, np.min_scalar_type(flags.shape[axis])).min())
