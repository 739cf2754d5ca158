"""Scoring one tile (a cache-sized box of elements) under the default criterion.

An element's *allowance* is the largest error that rounding can explain there. Its *error ratio* is its error divided
by its allowance, so an element whose ratio is above 1 is wrong. A *shared fault* shows only in many elements together.
The *precise* result is the reference's from float64 inputs, and a *nudged* one is that of slightly changed inputs.
The *trusted* result is the expected one, or the recorded one. A *flip* is an integer that was rounded the other way.
`ProbeOutputs` are results from inputs that were changed further. They show the `HiddenTerms`: values that cancel in the
op.

An `ArrayPair` has the whole actual and expected arrays. Its `dtype` is that of the result, and its `precision` is that
dtype or a coarser one that the case allows.
"""

import math
from typing import NamedTuple

import numpy as np

from optrace.metrics.default.evidence import ExtraResults
from optrace.metrics.default.hidden_terms import HiddenTerms
from optrace.metrics.default.last_rounding import are_whole_numbers
from optrace.metrics.default.noise import TileNoise
from optrace.metrics.default.nudges import distance_from_nudged
from optrace.metrics.default.probes import ProbeOutputs
from optrace.metrics.default.scale import MASK_MAGNITUDE, QUANTILE, size_quantile, spread_sample, unmasked_sizes
from optrace.metrics.default.shared_faults import SharedFault, find_excess_noise, find_shared_fault
from optrace.metrics.default.tolerance import element_allowances, limits_of, most_allowance
from optrace.metrics.default.widening import widen_for_noise
from optrace.metrics.rounding import round_to, spacing
from optrace.metrics.tiles import ArrayPair, Tile, Window, finite_tile
from optrace.model.elements import Array

_ROUGH_SCORE_FROM = 2**16  # elements; the exact score of a smaller array takes only a few milliseconds
_FLIPS_OVER_TRUSTED = 3  # A kernel may cross this many times as many rounding boundaries as the trusted result does.


class TileScore(NamedTuple):
    """The errors of one tile. The tile passes if no error ratio is above 1 and there is no shared fault."""

    max_error: float
    error_ratios: Array
    shared_fault: SharedFault | None = None
    times_trusted_error: float = 0.0  # the kernel's error over the trusted result's; 0 if there is no precise result


def score_tile(
    pair: ArrayPair, window: Window, evidence: ExtraResults | None = None, probes: ProbeOutputs | None = None
) -> TileScore:
    """Work out the error ratio of every element in the tile at `window`, and look for a shared fault.

    `window` is the slices that select the tile. A `Tile` has the `actual` and `expected` values there, and their
    `distance`. It has zeros in place of NaN and Inf, and flags as `unmatched` those that only one array has. `evidence`
    has the precise and the nudged results.
    """
    # `double_type` is float64 or complex128.
    evidence = evidence.read(window, pair.double_type) if evidence else None
    if not pair.dtype.is_float_or_complex:
        tile = pair.tile(window)
        score = _score_integers(pair, tile, evidence)
    else:
        tile = _read_floats(pair, window, evidence)
        score = _score_floats(pair, tile, evidence, probes.read(window, pair.double_type) if probes else None)
    score.error_ratios[tile.unmatched | np.isnan(score.error_ratios)] = np.inf
    return score._replace(max_error=math.inf) if tile.unmatched.any() else score


def score_if_mostly_wrong(pair: ArrayPair, window: Window) -> TileScore | None:
    """Return a rough score for a large tile in which most errors exceed any possible allowance, or else None.

    Such a tile fails whatever its rows and columns are like. So one typical size serves for all of its elements, which
    spares the sorting that takes most of the time of `score_tile`.
    """
    if pair.actual.size < _ROUGH_SCORE_FROM or not pair.dtype.is_float_or_complex or pair.may_sum_coarsely:
        return None
    actual, expected = pair.read(window, pair.cheapest_type)
    sizes = np.abs(expected)
    largest = float(sizes.max())
    if not largest < MASK_MAGNITUDE:  # There are NaNs, Infs or attention masks, which need the full rules.
        return None
    errors = np.abs(actual - expected)
    max_error = float(errors.max())
    if math.isnan(max_error):
        errors[np.isnan(errors)] = max_error = math.inf
    # `most_allowance` is an upper bound on the allowance of values of these sizes.
    is_surely_wrong = spread_sample(errors) > most_allowance(spread_sample(sizes), largest, pair.precision)
    if is_surely_wrong.mean() <= 1 / 2:
        return None
    limits = limits_of(pair.precision)
    # A value may err by `value_rtol` of its own size, or by `typical_rtol` of the typical size in the tile.
    by_typical_size = limits.typical_rtol * size_quantile(spread_sample(sizes), QUANTILE) + limits.subnormal_atol
    return TileScore(max_error, errors / np.maximum(limits.value_rtol * sizes, by_typical_size))


def _read_floats(pair: ArrayPair, window: Window, evidence: ExtraResults | None) -> Tile:
    """Return the tile, without the differences that lie only in how an overflow or an attention mask is written."""
    actual, expected = pair.read(window, pair.double_type)
    if evidence:
        only_expected_overflowed = ~np.isfinite(expected) & np.isfinite(actual)
        expected = np.where(only_expected_overflowed, round_to(evidence.precise, pair.dtype), expected)
    if pair.dtype.size >= 2 and not pair.is_complex:
        is_masked_in_both = np.maximum(actual, expected) <= -0.99 * pair.dtype.max
        expected = np.where(is_masked_in_both & np.isneginf(np.minimum(actual, expected)), actual, expected)
    return finite_tile(window, actual, expected)


def _score_integers(pair: ArrayPair, tile: Tile, evidence: ExtraResults | None) -> TileScore:
    """Give every difference a ratio above 1, and a larger difference a larger ratio."""
    is_wrong = tile.distance > 0
    if evidence and evidence.nudged:
        is_wrong &= ~_find_flips(pair, tile, evidence)
    return TileScore(float(tile.distance.max()), np.where(is_wrong, 2 + tile.distance, 0.0))


def _find_flips(pair: ArrayPair, tile: Tile, evidence: ExtraResults) -> Array:
    """Flag the integers that were rounded from a value so near a boundary that either neighbour is right."""
    is_one_off: Array = tile.distance == 1
    # The trusted result shows how many values are within the rounding error of the inputs' dtype.
    trusted_flip_count = np.count_nonzero(np.abs(tile.expected - evidence.precise) == 1)
    is_near_truth = np.abs(tile.actual - evidence.precise) <= 1
    has_as_few_flips = np.count_nonzero(tile.actual != evidence.precise) <= _FLIPS_OVER_TRUSTED * trusted_flip_count
    is_explained = is_near_truth if has_as_few_flips else distance_from_nudged(tile.actual, evidence.nudged) == 0
    flips: Array = is_one_off & is_explained
    return flips


def _score_floats(pair: ArrayPair, tile: Tile, evidence: ExtraResults | None, probes: ProbeOutputs | None) -> TileScore:
    """Score a tile of floats. If an error exceeds its allowance, widen the allowances for noise and hidden terms."""
    sizes = unmasked_sizes(tile.expected, pair.dtype)  # absolute values, with zero for attention masks
    allowances = element_allowances(tile.expected, sizes, pair.precision)
    hidden = HiddenTerms(pair, tile, sizes, probes, evidence) if probes else None
    least_terms = hidden.least_terms if hidden else 0.0  # the least size against which an error is measured
    # The noise is the usual error of a correct kernel, as measured against the precise result.
    noise = TileNoise(pair, tile, evidence, sizes, allowances, least_terms) if evidence else None
    ratios = tile.distance / allowances
    if ratios.max() > 1:
        room_for_hidden_terms = hidden.room(allowances) if hidden else 0.0
        allowances = np.maximum(widen_for_noise(pair, tile, sizes, allowances, noise), room_for_hidden_terms)
        ratios = tile.distance / allowances
        if noise:
            # An element also passes if it is near enough to the precise result.
            ratios = np.fmin(ratios, noise.lone_error_ratios())
    if tile.distance.max() >= 1 and are_whole_numbers(tile.actual, tile.expected, pair.dtype):
        ratios = np.where(
            _find_wrong_whole_numbers(pair, tile, evidence), np.maximum(ratios, 2 * tile.distance), ratios
        )
    if ratios.max() > 1:  # A wrong element is reported in place of any shared fault, so none is looked for.
        return TileScore(float(tile.distance.max()), ratios)
    fault = find_shared_fault(pair, tile, sizes, np.maximum(allowances, tile.distance), noise)
    if noise and not fault:
        fault = find_excess_noise(noise, has_jumps=hidden is not None and hidden.has_jumps)
    return TileScore(float(tile.distance.max()), ratios, fault, noise.times_trusted_error() if noise else 0.0)


def _find_wrong_whole_numbers(pair: ArrayPair, tile: Tile, evidence: ExtraResults | None) -> Array:
    """Flag the whole numbers that differ, although the dtype holds them exactly and so no rounding moves them."""
    is_wrong: Array = (tile.distance > 0) & (spacing(tile.expected, pair.precision) <= 1)
    if evidence is None:
        return is_wrong
    if (evidence.precise % 1 > 0).any():
        return np.zeros_like(is_wrong)  # The results are whole only because they were rounded.
    is_wrong &= tile.actual != evidence.precise
    if evidence.nudged and (tile.expected != evidence.precise).any():
        is_wrong &= distance_from_nudged(tile.actual, evidence.nudged) > 0
    return is_wrong
