"""Allowing larger errors where many elements have them, in one tile (a cache-sized box of elements).

Rounding moves many elements, so a noisy op leaves many errors of about one size. An isolated error keeps its ordinary
limit, which follows from the expected values alone. An element's *error ratio* is its error divided by that limit.

A `pair` has the whole actual and expected arrays. `pair.compute_precision` is the result's dtype, or a less precise
dtype in which the op may be computed.
"""

import numpy as np

from optrace.metrics.default.noise import TileNoise
from optrace.metrics.default.scale import UPPER_QUARTILE, quantile_of_nonzero, spread_sample
from optrace.metrics.default.tolerance import ERROR_FACTOR_OF_16_BIT_SUMS, rounding_limits
from optrace.metrics.tiles import ArrayPair, Tile
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array

_MAX_ERROR_OVER_QUARTILE = 16  # After many roundings, the largest error is this many times the errors' upper quartile.
_MAX_SMALL_NOISE = 1 / 5  # If the error ratios have this root mean square, a ratio of 1 is five standard deviations.
_MIN_NOISE_SAMPLES = 256  # Fewer errors than this do not show that noise is everywhere.
# This many errors show that an op is noisy. The largest of them may also be this many times as large as the smallest.
_SEVERAL = 8
_QUANTILE_OF_LARGE_VALUES = 0.95  # The values at this quantile are large, and yet are not outliers.
# If the upper and lower quartile of the sizes differ by a larger factor, rows have separate scales. A tiny value is
# then no sign of cancellation.
_MAX_QUARTILE_RATIO = 1000
_TINY_VALUE_FACTOR = 3  # A value is tiny if large values may have more than this many times its allowed error.
_CANCELLATION_FACTOR = 1.5  # Summands that cancel may be this many times as large as the large values.
# Cancellation in float32 leaves errors of up to this share of the large values. They need no evidence.
NEGLIGIBLE_ERROR = 16 * DTYPES["float32"].eps
_FLOAT64_DIGITS = 53
# A matmul only adds up products. An op that does more also rounds intermediate values, so this raises its limits.
_FACTOR_FOR_INTERMEDIATE_VALUES = 1.7


def widen_for_noise(
    pair: ArrayPair,
    tile: Tile,
    sizes: Array,
    allowed_errors: Array,
    noise: TileNoise | None,
    max_cancelled_sizes: Array | float,
) -> Array:
    """Return `allowed_errors`, raised for the noise that the tile's errors show.

    `tile.distance` has each element's error. `sizes` has the absolute expected values, with zero for attention masks.
    `noise` estimates a correct kernel's errors from the op's result in float64, and is None without that result.
    `max_cancelled_sizes` says how large the values may have been that cancelled to give each element.
    """
    if pair.may_sum_in_16_bits:
        allowed_errors = allowed_errors * ERROR_FACTOR_OF_16_BIT_SUMS
    error_ratios = tile.distance / allowed_errors
    limits = noise.limits_for_widespread_errors() if noise else np.zeros(())
    # Cancellation harms only small values. So it counts only if the largest quarter of the values are accurate.
    is_large = sizes >= max(quantile_of_nonzero(sizes, UPPER_QUARTILE), pair.dtype.smallest_normal)
    if _are_small_on_average(error_ratios[is_large]):
        does_more_than_sum_products = noise is not None and noise.does_more_than_sum_products
        for_cancellation = _limits_for_cancellation(
            pair, tile, sizes, allowed_errors, does_more_than_sum_products, max_cancelled_sizes
        )
        limits = np.maximum(limits, for_cancellation)
    for_noise = allowed_errors * _factor_for_widespread_noise(error_ratios[sizes > 0])
    widened: Array = np.maximum(for_noise, limits_justified_by_several_errors(tile, error_ratios, limits))
    return widened


def _are_small_on_average(error_ratios: Array) -> bool:
    """Return whether the root mean square of the error ratios is far below 1."""
    return bool(np.square(error_ratios).sum() < _MAX_SMALL_NOISE**2 * error_ratios.size)


def _factor_for_widespread_noise(error_ratios: Array) -> float:
    """Return a factor of at least 1 by which the allowed errors are raised.

    If many intermediate values were rounded, nearly every element has a small error, and a few have far larger ones.
    """
    if error_ratios.size < _MIN_NOISE_SAMPLES or not _are_small_on_average(error_ratios):
        return 1.0
    rank = int(UPPER_QUARTILE * error_ratios.size)
    return max(1.0, _MAX_ERROR_OVER_QUARTILE * float(np.partition(error_ratios, rank)[rank]))


def _limits_for_cancellation(
    pair: ArrayPair,
    tile: Tile,
    sizes: Array,
    allowed_errors: Array,
    does_more_than_sum_products: bool,
    max_cancelled_sizes: Array | float,
) -> Array:
    """Return limits that let tiny values have the error of the tile's large values.

    A tiny value has such an error if it is what remains when large summands cancel. GELU's `1 + erf(x)` in a channel
    that is always negative is an example. If all values have one sign, nothing is taken to have cancelled.
    """
    has_both_signs = pair.is_complex or tile.expected.min() < 0 < tile.expected.max()
    lower_quartile = quantile_of_nonzero(sizes, 1 - UPPER_QUARTILE)
    has_common_scale = quantile_of_nonzero(sizes, UPPER_QUARTILE) < _MAX_QUARTILE_RATIO * lower_quartile
    if not has_both_signs or not (has_common_scale or does_more_than_sum_products):
        return np.zeros(())
    large_size = quantile_of_nonzero(sizes, _QUANTILE_OF_LARGE_VALUES)
    # `typical_rtol` is the error that rounding may make in a sum, as a share of the size of its summands.
    error_per_size = _CANCELLATION_FACTOR * rounding_limits(pair.compute_precision).typical_rtol
    is_tiny = _TINY_VALUE_FACTOR * allowed_errors < error_per_size * large_size
    cancelled_sizes = np.maximum(max_cancelled_sizes, _size_shown_by_lost_digits(pair, tile, allowed_errors))
    errors = np.maximum(error_per_size * cancelled_sizes, NEGLIGIBLE_ERROR * large_size)
    limits: Array = np.minimum(errors, error_per_size * large_size) * is_tiny
    if does_more_than_sum_products:
        return _FACTOR_FOR_INTERMEDIATE_VALUES * np.maximum(limits, allowed_errors)
    return limits


def _size_shown_by_lost_digits(pair: ArrayPair, tile: Tile, allowed_errors: Array) -> float:
    """Return the size of the values that have cancelled, as far as the digits of the wrong elements show it.

    A difference of two large values, as in `exp(x) - 1`, is a multiple of the gap between values of that large size. So
    its last binary digits are zeros. Either the actual or the expected values may be such differences.
    """
    is_wrong = tile.distance > allowed_errors
    largest_unit = 0.0
    for values in (tile.actual.real[is_wrong], tile.expected.real[is_wrong]):
        mantissas, exponents = np.frexp(spread_sample(values[values != 0]))
        if mantissas.size >= _SEVERAL:
            digits = np.ldexp(mantissas, _FLOAT64_DIGITS).astype(np.int64)
            last_nonzero_digits = np.ldexp(digits & -digits, exponents - _FLOAT64_DIGITS)
            largest_unit = max(largest_unit, quantile_of_nonzero(last_nonzero_digits, 1 - UPPER_QUARTILE))
    return largest_unit / pair.compute_precision.eps


def limits_justified_by_several_errors(tile: Tile, error_ratios: Array, limits: Array) -> Array:
    """Return `limits`, scaled down unless several elements have errors that come near to their limits."""
    shares_of_limit = (tile.distance / limits)[error_ratios > 1 / 4]
    if shares_of_limit.size < _SEVERAL or not limits.any():
        return np.zeros(())
    common_share = float(np.partition(shares_of_limit, -_SEVERAL)[-_SEVERAL])
    return limits * min(1.0, _SEVERAL * common_share)
