"""A picture of where the error lies, small enough to put in a report."""

from typing import NamedTuple

import numpy as np

from optrace.metrics.default.criterion import examine
from optrace.metrics.rounding import Array
from optrace.metrics.tiles import ArrayPair, Window
from optrace.model.errors import UsageError

ROWS, COLUMNS = 48, 64
CEILING = 1e9  # stands for anything larger, an unmatched NaN included, since JSON has no infinity
EDGES = (0.0, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1e3, CEILING)


class ErrorMap(NamedTuple):
    """Ratios of error to what the default criterion allows: an element above 1 is wrong."""

    grid: list[list[float]]  # the worst ratio in each cell
    shape: tuple[int, int]  # the rows and columns of elements that the grid covers
    edges: list[float]
    counts: list[int]  # of ratios up to each edge and above the one before; the first is of equal elements


def error_map(actual: Array, expected: Array, *, dtype: str | None = None, precise: Array | None = None) -> ErrorMap:
    """Columns are the last axis, and rows all the others. A vector is wrapped like text."""
    if actual.shape != expected.shape:
        raise UsageError(f"cannot map shape {list(actual.shape)} against {list(expected.shape)}")
    pair = ArrayPair(actual, expected, dtype)
    height, width = _layout(pair.actual.shape)
    grid, counts = np.zeros((min(height, ROWS), min(width, COLUMNS))), np.zeros(len(EDGES), np.int64)
    for window in pair.windows():
        with np.errstate(all="ignore"):
            ratios = np.minimum(examine(pair, window, pair.fitted(precise)).ratios, CEILING).ravel()
        row, column = np.divmod(_positions(window, pair.actual.shape), width)
        cells = row * len(grid) // height * grid.shape[1] + column * grid.shape[1] // width
        np.maximum.at(grid.reshape(-1), cells, ratios)
        counts += np.bincount(np.searchsorted(EDGES, ratios), minlength=len(EDGES))
    return ErrorMap(grid.tolist(), (height, width), list(EDGES), counts.tolist())


def _layout(shape: tuple[int, ...]) -> tuple[int, int]:
    size = int(np.prod(shape))
    if not size:
        return 0, 0
    width = shape[-1] if size > shape[-1] else max(min(size, COLUMNS), -(-size // ROWS))
    return -(-size // width), width


def _positions(window: Window, shape: tuple[int, ...]) -> Array:
    """Where each element of a window comes in the whole array, in row-major order."""
    return np.ravel(np.ravel_multi_index(np.ix_(*(np.arange(cut.start, cut.stop) for cut in window)), shape))
