"""Allowing larger errors where many elements have them, in one tile (a cache-sized box of elements).

An element's *allowance* is the largest error that it may have. Rounding moves many elements, so a noisy op leaves many
errors of about one size. An error that stands alone keeps the ordinary allowance. *Room* is a larger error that some
cause could explain. The *tail* of the errors is the few largest of them.

An `ArrayPair` has the whole actual and expected arrays. Its `dtype` is that of the result, and its `precision` is that
dtype or a coarser one that the case allows.
"""

import numpy as np

from optrace.metrics.default.noise import TileNoise
from optrace.metrics.default.scale import QUANTILE, size_quantile
from optrace.metrics.default.tolerance import COARSE_SUM_FACTOR, limits_of
from optrace.metrics.tiles import ArrayPair, Tile
from optrace.model.elements import Array

_TAIL_IN_QUARTILES = 16  # The largest error of a chain of roundings is this many times the upper quartile.
_MILD_NOISE = 1 / 5  # the largest root mean square of mild noise, in allowances: five standard deviations fit in one
_MIN_NOISE_SAMPLES = 256  # Fewer errors than this do not show that noise is everywhere.
_COMPANY = 8  # This many errors show that an op is noisy. The largest may be this many times the least of them.
_LARGE_SHARE = 0.95  # The values at this quantile are large, and yet are not outliers.
_WIDEST_COMMON_SPREAD = 1000  # If the quartiles of the sizes are further apart, each row has a scale of its own.
_TINY_FROM = 3  # Ordinary normal values have allowances within this factor of the large ones'.
_CANCELLATION_FACTOR = 1.5  # Terms that cancel may be this many times the large values.
_HIDDEN_TERMS_FACTOR = 1.7  # An op that is known to have intermediate values gets this many times the room.


def widen_for_noise(pair: ArrayPair, tile: Tile, sizes: Array, allowances: Array, noise: TileNoise | None) -> Array:
    """Return the allowances, widened for the noise that the tile's errors show.

    `sizes` has the absolute expected values, with zero for attention masks. There is a `noise` if the reference has
    given a result from float64 inputs. `tile.distance` has each element's error.
    """
    if pair.may_sum_coarsely:  # The case allows running sums in 16 bits.
        allowances = allowances * COARSE_SUM_FACTOR
    ratios = tile.distance / allowances
    room = noise.room_in_company() if noise else np.zeros(())  # for errors that several elements have alike
    # Only the largest quarter of the values is looked at: `QUANTILE` is the upper quartile.
    if _is_mild(ratios[sizes >= max(size_quantile(sizes, QUANTILE), pair.dtype.smallest_normal)]):
        # An op has hidden terms if it does more than sum products, so that values may cancel inside it.
        has_hidden_terms = noise is not None and noise.has_hidden_terms
        room = np.maximum(room, _room_for_cancellation(pair, tile, sizes, allowances, has_hidden_terms))
    widened: Array = np.maximum(allowances * _tail_factor(ratios[sizes > 0]), room_in_use(tile, ratios, room))
    return widened


def _is_mild(ratios: Array) -> bool:
    """Return whether errors, each divided by its allowance, are small on the whole."""
    return bool(np.square(ratios).sum() < _MILD_NOISE**2 * ratios.size)


def _tail_factor(ratios: Array) -> float:
    """Return a factor of at least 1 for the allowances, given each element's error divided by its allowance.

    Where many intermediate values were rounded, mild noise is everywhere, and such noise has a long tail.
    """
    if ratios.size < _MIN_NOISE_SAMPLES or not _is_mild(ratios):
        return 1.0
    rank = int(QUANTILE * ratios.size)
    return max(1.0, _TAIL_IN_QUARTILES * float(np.partition(ratios, rank)[rank]))


def _room_for_cancellation(
    pair: ArrayPair, tile: Tile, sizes: Array, allowances: Array, has_hidden_terms: bool
) -> Array:
    """Return room for tiny values to have the error of the tile's large ones, as they do if such terms cancelled.

    GELU's `1 + erf(x)` in a channel that is always negative is an example. Values of one sign have not cancelled.
    """
    has_both_signs = pair.is_complex or tile.expected.min() < 0 < tile.expected.max()
    has_common_scale = size_quantile(sizes, QUANTILE) < _WIDEST_COMMON_SPREAD * size_quantile(sizes, 1 - QUANTILE)
    if not has_both_signs or not (has_common_scale or has_hidden_terms):
        return np.zeros(())
    large_error = _CANCELLATION_FACTOR * limits_of(pair.precision).typical_rtol * size_quantile(sizes, _LARGE_SHARE)
    room: Array = large_error * (_TINY_FROM * allowances < large_error)
    return _HIDDEN_TERMS_FACTOR * np.maximum(room, allowances) if has_hidden_terms else room


def room_in_use(tile: Tile, ratios: Array, room: Array) -> Array:
    """Return as much of `room` as several elements come near to using. `ratios` are errors over allowances."""
    shares = (tile.distance / room)[ratios > 1 / 4]
    if shares.size < _COMPANY or not room.any():
        return np.zeros(())
    common_share = float(np.partition(shares, -_COMPANY)[-_COMPANY])
    return room * min(1.0, _COMPANY * common_share)
