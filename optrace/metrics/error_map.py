"""A picture of where in an array the error lies, small enough to put in a report.

An element's error ratio is its error divided by the largest error that rounding can explain, so a ratio above 1 is
wrong.
"""

import math
from typing import NamedTuple

import numpy as np

from optrace.metrics.default.extra_results import ExtraResults
from optrace.metrics.default.tile_score import score_tile
from optrace.metrics.tiles import ArrayPair, TileSlices
from optrace.model.elements import Array
from optrace.model.errors import UsageError

_GRID_ROWS = 48
_GRID_COLUMNS = 64
_MAX_RATIO = 1e9  # stands for anything larger, an unmatched NaN included, since JSON has no infinity
_HISTOGRAM_EDGES = (0.0, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1e3, _MAX_RATIO)


class ErrorMap(NamedTuple):
    """The error ratios of an array, as a coarse grid and as a histogram."""

    grid: list[list[float]]  # the worst ratio in each cell
    shape: tuple[int, int]  # the rows and columns of elements that the grid covers
    edges: list[float]  # the upper edge of each bin of the histogram
    counts: list[int]  # how many ratios are in each bin; the first bin has the equal elements


def error_map(actual: Array, expected: Array, *, dtype: str | None = None, precise: Array | None = None) -> ErrorMap:
    """Return the map of two arrays' error ratios. Its columns are the last axis, and its rows are all the others.

    `dtype` is the precision to judge at. `precise` is the reference implementation's result from float64 inputs.
    """
    if actual.shape != expected.shape:
        raise UsageError(f"cannot map shape {list(actual.shape)} against {list(expected.shape)}")
    pair = ArrayPair(actual, expected, dtype)
    extra_results = ExtraResults(precise) if pair.has_same_shape_and_kind(precise) else None
    height, width = _matrix_shape(pair.actual.shape)
    grid_height, grid_width = min(height, _GRID_ROWS), min(width, _GRID_COLUMNS)
    grid = np.zeros((grid_height, grid_width))
    counts = np.zeros(len(_HISTOGRAM_EDGES), np.int64)
    for slices in pair.tile_slices():
        with np.errstate(all="ignore"):
            ratios = np.minimum(score_tile(pair, slices, extra_results).error_ratios, _MAX_RATIO).ravel()
        rows, columns = np.divmod(_row_major_positions(slices, pair.actual.shape), width)
        cells = rows * grid_height // height * grid_width + columns * grid_width // width
        np.maximum.at(grid.reshape(-1), cells, ratios)
        counts += np.bincount(np.searchsorted(_HISTOGRAM_EDGES, ratios), minlength=len(_HISTOGRAM_EDGES))
    return ErrorMap(grid.tolist(), (height, width), list(_HISTOGRAM_EDGES), counts.tolist())


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the height and width of the matrix that an array is drawn as. A vector is cut into several rows."""
    size = math.prod(shape)
    if not size:
        return 0, 0
    width = shape[-1]
    if width == size:
        width = max(min(size, _GRID_COLUMNS), math.ceil(size / _GRID_ROWS))
    return math.ceil(size / width), width


def _row_major_positions(slices: TileSlices, shape: tuple[int, ...]) -> Array:
    """Return the position in the whole array of each element that `slices` selects."""
    axis_indices = [np.arange(axis_slice.start, axis_slice.stop) for axis_slice in slices]
    return np.ravel(np.ravel_multi_index(np.ix_(*axis_indices), shape))
