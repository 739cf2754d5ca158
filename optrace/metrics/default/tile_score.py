"""Scoring one tile (a cache-sized box of elements) under the default criterion.

An element's *allowance* is the largest error that rounding can explain there. Its *error ratio* is its error divided
by its allowance, so an element whose ratio is above 1 is wrong. A *bias* is a relative error that the elements have in
common. The *precise* result is the reference's from float64 inputs.
"""

import math
from typing import NamedTuple

import numpy as np

from optrace.metrics.default.bias import fit_bias, unexplained_bias
from optrace.metrics.default.conditioning import replace_overflows, widen_allowances
from optrace.metrics.default.scale import unmasked_sizes
from optrace.metrics.default.tolerance import element_allowances, noise_tail_factor
from optrace.metrics.rounding import spacing
from optrace.metrics.tiles import ArrayPair, Tile, Window, finite_tile
from optrace.model.dtypes import DType
from optrace.model.elements import Array


class TileScore(NamedTuple):
    """The errors of one tile. The tile passes if no error ratio is above 1 and `bias` is zero."""

    max_error: float
    error_ratios: Array
    bias: float  # zero, unless the tile has a bias that rounding cannot explain


def score_tile(pair: ArrayPair, window: Window, precise: Array | None = None) -> TileScore:
    """Work out the error ratio of every element in the tile at `window`, and the tile's bias."""
    if not pair.dtype.inexact:
        return _score_integers(pair.tile(window))
    if precise is None:
        return _score_floats(pair.tile(window), pair.dtype, None)
    precise = precise[window].astype(pair.double_type)
    actual, expected = pair.read(window, pair.double_type)
    expected = replace_overflows(actual, expected, precise, pair.dtype)
    return _score_floats(finite_tile(window, actual, expected), pair.dtype, precise)


def _score_integers(tile: Tile) -> TileScore:
    """Give every difference a ratio above 1, and a larger difference a larger ratio."""
    error_ratios = np.where(tile.distance > 0, 2 + tile.distance, 0.0)
    return _finish_score(tile, error_ratios, bias=0.0)


def _score_floats(tile: Tile, dtype: DType, precise: Array | None) -> TileScore:
    sizes = unmasked_sizes(tile.expected, dtype)
    is_computed = sizes > 0  # zeros and attention masks were filled in, and say nothing about noise or bias
    allowances = element_allowances(tile.expected, sizes, dtype)

    # With each element's allowance as its unit, all elements have equal weight, and no square overflows.
    scaled_expected = tile.expected * is_computed / allowances
    scaled_errors = (tile.actual - tile.expected) / allowances

    final_allowances = allowances * noise_tail_factor(np.abs(scaled_errors[is_computed]))
    precise_bias = 0.0
    if precise is not None:
        widening = widen_allowances(tile, precise, allowances, dtype)
        final_allowances = np.maximum(final_allowances, widening.allowances)
        precise_bias = fit_bias(scaled_expected, widening.correction / allowances)

    scaled_spacings = spacing(tile.expected, dtype) / allowances
    bias = unexplained_bias(scaled_expected, scaled_errors * is_computed, scaled_spacings, precise_bias, dtype)
    return _finish_score(tile, tile.distance / final_allowances, bias)


def _finish_score(tile: Tile, error_ratios: Array, bias: float) -> TileScore:
    """Return the score, with an infinite ratio for each NaN or Inf that does not match, and for each undefined one."""
    error_ratios[tile.unmatched | np.isnan(error_ratios)] = np.inf
    max_error = math.inf if tile.unmatched.any() else float(tile.distance.max())
    return TileScore(max_error, error_ratios, bias)
