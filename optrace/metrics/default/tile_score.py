"""Scoring one tile (a cache-sized box of elements) of a kernel's result by whether rounding can explain its errors.

An element's *error ratio* is its error divided by its allowed error, so an element whose ratio is above 1 is wrong. A
*shared fault* shows only in many elements together, as when all are 1% too large.

A `pair` has the whole actual and expected arrays. `pair.compute_precision` is the result's dtype, or a less precise
dtype in which the op may be computed. A `tile` has a part of both arrays, and the `distance` between their elements.
"""

import math
from typing import NamedTuple

import numpy as np

from optrace.metrics.default.cancellation import CancellationAndJumps
from optrace.metrics.default.extra_results import ExtraResults
from optrace.metrics.default.last_rounding import gives_only_whole_numbers
from optrace.metrics.default.noise import TileNoise
from optrace.metrics.default.nudges import distance_to_nearest_nudged_result
from optrace.metrics.default.probes import ProbeOutputs
from optrace.metrics.default.scale import (
    MASK_MAGNITUDE,
    UPPER_QUARTILE,
    quantile_of_nonzero,
    sizes_ignoring_masks,
    spread_sample,
)
from optrace.metrics.default.shared_faults import SharedFault, find_excess_noise, find_shared_fault
from optrace.metrics.default.tolerance import allowed_errors_of, rounding_limits, upper_bound_of_allowed_errors
from optrace.metrics.default.widening import widen_for_noise
from optrace.metrics.rounding import gap_between_values, round_to
from optrace.metrics.tiles import ArrayPair, Tile, TileSlices, tile_without_nan_or_inf
from optrace.model.elements import Array

_MIN_SIZE_FOR_ROUGH_SCORE = 2**16  # elements; the exact score of a smaller array takes only a few milliseconds

# If n expected integers differ by 1 from the op's result in float64, n times this many of the kernel's may do so too.
_MAX_DIFFERENCES_OVER_EXPECTED = 3


class TileScore(NamedTuple):
    """The errors of one tile. The tile passes if no error ratio is above 1 and there is no shared fault."""

    max_error: float
    error_ratios: Array
    shared_fault: SharedFault | None = None
    # This is the kernel's error divided by the error of a result known to be correct, or 0 without a float64 result.
    ratio_to_trusted_error: float = 0.0
    # This many tiny elements pass only on the guess that they are what is left of large values that cancelled.
    doubtful_count: int = 0


def score_tile(
    pair: ArrayPair, slices: TileSlices, extra_results: ExtraResults | None = None, probes: ProbeOutputs | None = None
) -> TileScore:
    """Return the error ratio of every element in the tile that `slices` selects, and any shared fault.

    `extra_results` has the reference implementation's result from float64 inputs, and its *nudged* results, which come
    from slightly changed inputs. `probes` has the op's results on inputs that were changed more. The probes show values
    that cancel, or cross a threshold, inside the op.
    """
    extra_results = extra_results.read(slices, pair.double_precision_type) if extra_results else None
    if not pair.dtype.is_float_or_complex:
        tile = pair.tile(slices)
        score = _score_integers(pair, tile, extra_results)
    else:
        tile = _read_floats(pair, slices, extra_results)
        probes = probes.read(slices, pair.double_precision_type) if probes else None
        score = _score_floats(pair, tile, extra_results, probes)
    score.error_ratios[tile.has_unmatched_nan_or_inf | np.isnan(score.error_ratios)] = np.inf
    return score._replace(max_error=math.inf) if tile.has_unmatched_nan_or_inf.any() else score


def score_if_mostly_wrong(pair: ArrayPair, slices: TileSlices) -> TileScore | None:
    """Return a rough score if the array is large and most errors in the tile exceed any possible limit, or else None.

    Such a tile fails however large the values in each row and column are. So one typical size of the values serves for
    all of its elements, which avoids the sorting that takes most of the time of `score_tile`. An op that may keep its
    sums in 16 bits gets no rough score, because its limits are wider than those used here.
    """
    if pair.actual.size < _MIN_SIZE_FOR_ROUGH_SCORE or not pair.dtype.is_float_or_complex or pair.may_sum_in_16_bits:
        return None
    actual, expected = pair.read(slices, pair.narrowest_exact_type)
    sizes = np.abs(expected)
    largest = float(sizes.max())
    if not largest < MASK_MAGNITUDE:  # NaNs, Infs and the huge values of attention masks need `score_tile`.
        return None
    errors = np.abs(actual - expected)
    max_error = float(errors.max())
    if math.isnan(max_error):
        errors[np.isnan(errors)] = max_error = math.inf
    upper_bounds = upper_bound_of_allowed_errors(spread_sample(sizes), largest, pair.compute_precision)
    is_surely_wrong = spread_sample(errors) > upper_bounds
    if is_surely_wrong.mean() <= 1 / 2:
        return None
    limits = rounding_limits(pair.compute_precision)
    # A value may err by `value_rtol` of its own size, or by `typical_rtol` of the typical size in the tile.
    typical_size = quantile_of_nonzero(spread_sample(sizes), UPPER_QUARTILE)
    by_typical_size = limits.typical_rtol * typical_size + limits.subnormal_atol
    return TileScore(max_error, errors / np.maximum(limits.value_rtol * sizes, by_typical_size))


def _read_floats(pair: ArrayPair, slices: TileSlices, extra_results: ExtraResults | None) -> Tile:
    """Return the tile, with two harmless kinds of difference removed from its expected values.

    Where only the expected result overflowed, the float64 result replaces it. And where one array masks an element with
    -Inf and the other with the dtype's lowest number, the two are made equal. That is not done below 16 bits, where
    the lowest number may be an ordinary value.
    """
    actual, expected = pair.read(slices, pair.double_precision_type)
    if extra_results:
        only_expected_overflowed = ~np.isfinite(expected) & np.isfinite(actual)
        expected = np.where(only_expected_overflowed, round_to(extra_results.float64_result, pair.dtype), expected)
    if pair.dtype.size >= 2 and not pair.is_complex:
        is_masked_in_both = np.maximum(actual, expected) <= -0.99 * pair.dtype.max
        expected = np.where(is_masked_in_both & np.isneginf(np.minimum(actual, expected)), actual, expected)
    return tile_without_nan_or_inf(slices, actual, expected)


def _score_integers(pair: ArrayPair, tile: Tile, extra_results: ExtraResults | None) -> TileScore:
    """Score a tile of integers. Every wrong element gets a ratio above 1, which grows with its error."""
    is_wrong = tile.distance > 0
    if extra_results and extra_results.nudged:
        is_wrong &= ~_flag_rounded_other_way(pair, tile, extra_results)
    return TileScore(float(tile.distance.max()), np.where(is_wrong, 2 + tile.distance, 0.0))


def _flag_rounded_other_way(pair: ArrayPair, tile: Tile, extra_results: ExtraResults) -> Array:
    """Flag the integers that were rounded from a value so near a boundary that either neighbour is right."""
    # The expected result shows how many values lie so near a boundary that a correct kernel may round them either way.
    expected_off_by_one_count = np.count_nonzero(np.abs(tile.expected - extra_results.float64_result) == 1)
    difference_count = np.count_nonzero(tile.actual != extra_results.float64_result)
    is_explained: Array = distance_to_nearest_nudged_result(tile.actual, extra_results.nudged) == 0
    if pair.dtype.size > 1:  # A byte may hold two values of 4 bits, so it may be further off.
        is_explained &= tile.distance == 1
    if difference_count <= _MAX_DIFFERENCES_OVER_EXPECTED * expected_off_by_one_count:
        is_explained |= (tile.distance <= 2) & (np.abs(tile.actual - extra_results.float64_result) <= 1)
    return is_explained


def _score_floats(
    pair: ArrayPair, tile: Tile, extra_results: ExtraResults | None, probes: ProbeOutputs | None
) -> TileScore:
    """Score a tile of floats. If an error is too large, first raise the limits for any noise and cancellation."""
    sizes = sizes_ignoring_masks(tile.expected, pair.dtype)  # absolute values, with zero for attention masks
    allowed_errors = allowed_errors_of(tile.expected, sizes, pair.compute_precision)
    # A result jumps if rounding moves a value inside the op across a threshold, as at a ReLU.
    cancellation = CancellationAndJumps(pair, tile, sizes, probes, extra_results) if probes else None
    # Each element counts as a sum of values that are at least this large, and so may have their rounding error.
    min_summand_sizes = cancellation.min_summand_sizes if cancellation else 0.0
    # The noise is the usual error of a correct kernel, measured against the float64 result.
    noise = TileNoise(pair, tile, extra_results, sizes, allowed_errors, min_summand_sizes) if extra_results else None
    ratios = tile.distance / allowed_errors
    doubtful_count = 0
    if ratios.max() > 1:
        allowed_errors, ratios, doubtful_count = _raise_limits(pair, tile, sizes, allowed_errors, noise, cancellation)
    if tile.distance.max() >= 1 and gives_only_whole_numbers(tile.actual, tile.expected, pair.dtype):
        is_wrong = _flag_wrong_whole_numbers(pair, tile, extra_results)
        ratios = np.where(is_wrong, np.maximum(ratios, 2 * tile.distance), ratios)
    if ratios.max() > 1:  # A wrong element is reported in place of any shared fault, so none is looked for.
        return TileScore(float(tile.distance.max()), ratios)
    fault = find_shared_fault(pair, tile, sizes, np.maximum(allowed_errors, tile.distance), noise)
    if noise and not fault:
        fault = find_excess_noise(noise, is_steep_or_jumps=cancellation is not None and cancellation.is_steep_or_jumps)
    ratio_to_trusted_error = noise.ratio_to_trusted_error() if noise else 0.0
    return TileScore(float(tile.distance.max()), ratios, fault, ratio_to_trusted_error, doubtful_count)


def _raise_limits(
    pair: ArrayPair,
    tile: Tile,
    sizes: Array,
    allowed_errors: Array,
    noise: TileNoise | None,
    cancellation: CancellationAndJumps | None,
) -> tuple[Array, Array, int]:
    """Return the allowed errors raised for noise and cancellation, the new error ratios, and the `doubtful_count`."""
    allowed_by_probes = cancellation.explainable_errors(allowed_errors) if cancellation else 0.0
    # An element also passes if it is near enough to the float64 result.
    ratios_from_float64 = noise.isolated_error_ratios() if noise else math.inf

    def limits_and_ratios(max_cancelled_sizes: Array | float) -> tuple[Array, Array]:
        limits = widen_for_noise(pair, tile, sizes, allowed_errors, noise, max_cancelled_sizes)
        limits = np.maximum(limits, allowed_by_probes)
        return limits, np.fmin(tile.distance / limits, ratios_from_float64)

    if cancellation:
        return *limits_and_ratios(cancellation.max_cancelled_sizes()), 0
    if noise and noise.only_sums_products:  # In such an op, nothing but its summands can cancel.
        return *limits_and_ratios(noise.summand_sizes), 0
    # Nothing shows yet whether values cancel in this op, so the tiny ones get the benefit of the doubt.
    limits, ratios = limits_and_ratios(math.inf)
    if ratios.max() > 1:
        return limits, ratios, 0
    _, ratios_if_nothing_cancels = limits_and_ratios(0.0)
    return limits, ratios, int(np.count_nonzero(ratios_if_nothing_cancels > 1))


def _flag_wrong_whole_numbers(pair: ArrayPair, tile: Tile, extra_results: ExtraResults | None) -> Array:
    """Flag the whole numbers that differ, although the dtype holds them exactly and so no rounding moves them."""
    is_wrong: Array = (tile.distance > 0) & (gap_between_values(tile.expected, pair.compute_precision) <= 1)
    if extra_results is None:
        return is_wrong
    if (extra_results.float64_result % 1 > 0).any():
        return np.zeros_like(is_wrong)  # The results are whole only because they were rounded.
    is_wrong &= tile.actual != extra_results.float64_result
    # If even the expected result differs from the float64 one, some values lie on a rounding boundary. A value is then
    # right if slightly changed inputs give it.
    if extra_results.nudged and (tile.expected != extra_results.float64_result).any():
        is_wrong &= distance_to_nearest_nudged_result(tile.actual, extra_results.nudged) > 0
    return is_wrong
