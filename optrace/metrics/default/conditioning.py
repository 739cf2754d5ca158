"""Widening the allowances of an ill-conditioned op by the reference's own rounding error.

An element's *allowance* is the largest error that it may have. The *precise* result is the reference's from float64
inputs. The *reference error* is the distance from the expected result to the precise one, and the *kernel error* is
the distance from the actual result to the precise one.

An element gets a wider allowance in two ways:

1. It may have as much rounding noise as the reference error shows that this op makes.
2. It is *excused*, which means that it passes outright, if it is at least as near to the precise value as the
   reference is.

A reference may also differ from its float64 run for other reasons: it draws random numbers, reads bits, or takes a
constant from its dtype. So a larger reference error needs more evidence before it counts as rounding.
"""

from typing import NamedTuple

import numpy as np

from optrace.metrics.default.scale import typical_sizes
from optrace.metrics.default.tolerance import accumulates_in, limits_of
from optrace.metrics.rounding import round_to
from optrace.metrics.tiles import Tile
from optrace.model.dtypes import DType
from optrace.model.elements import Array

# Two independent errors differ by 6.5 standard deviations at this many times the upper quartile of one.
_NOISE_IN_QUARTILES = 8
_WORST_ERROR_FACTOR = 3  # another implementation's worst error may be this many times the reference's
_SUM_ORDER_FACTOR = 3  # where sums are kept in the dtype itself, a worse order may make this much more noise
_GROWTH_WITHOUT_EVIDENCE = 4  # an allowance may grow by this factor even if the kernel shows no noise of its own
_MEANINGLESS_SHARE = 0.25  # a reference that is off by this share of a value does not say what the value is


class Widening(NamedTuple):
    """What the precise result changes in the judging of one tile."""

    allowances: Array  # may be below the ordinary allowances, so the caller takes the larger of the two
    correction: Array  # the change to each expected value that is accepted as undoing the reference's rounding


class _ErrorsFromPrecise(NamedTuple):
    """How far each element of a tile is from the precise result."""

    reference_to_precise: Array  # precise - expected
    reference_error: Array
    kernel_error: Array
    meaningless_above: Array  # a reference error above this leaves the expected value meaningless


def replace_overflows(actual: Array, expected: Array, precise: Array, dtype: DType) -> Array:
    """Return the expected values, with the precise value wherever the reference overflowed and the kernel did not."""
    only_reference_overflowed = ~np.isfinite(expected) & np.isfinite(actual)
    return np.where(only_reference_overflowed, round_to(precise, dtype), expected)


def widen_allowances(tile: Tile, precise: Array, allowances: Array, dtype: DType) -> Widening:
    """Return how the precise result widens a tile's ordinary `allowances`."""
    errors = _errors_from_precise(tile, precise, allowances, dtype)
    meaningless_count = np.count_nonzero(errors.reference_error > errors.meaningless_above)
    is_mostly_meaningless = 2 * meaningless_count > np.count_nonzero(errors.reference_error)
    if is_mostly_meaningless:
        # Either the reference is useless here, or its two runs are unrelated.
        return _excuse_only_precise_values(tile, errors, allowances)
    return _widen_by_reference_noise(tile, errors, allowances, dtype)


def _errors_from_precise(tile: Tile, precise: Array, allowances: Array, dtype: DType) -> _ErrorsFromPrecise:
    reference_to_precise = precise - tile.expected
    both_zero = (tile.expected == 0) & (tile.actual == 0)  # this includes the places where the arrays had NaN or Inf
    reference_to_precise[~np.isfinite(reference_to_precise) | both_zero] = 0
    if np.abs(precise).max() < dtype.eps * np.abs(tile.expected).max():
        meaningless_above = np.array(np.inf)  # the true result is zero, so both results are nothing but noise
    else:
        # An allowance divided by `value_rtol` is the size of the value, or about that of the values around it.
        meaningless_above = allowances * (_MEANINGLESS_SHARE / limits_of(dtype).value_rtol)
    return _ErrorsFromPrecise(
        reference_to_precise,
        reference_error=np.abs(reference_to_precise),
        kernel_error=np.abs(tile.actual - precise),
        meaningless_above=meaningless_above,
    )


def _excuse_only_precise_values(tile: Tile, errors: _ErrorsFromPrecise, allowances: Array) -> Widening:
    """Excuse the elements that are much nearer to the precise value than the reference is, and widen nothing else."""
    excused = errors.kernel_error <= allowances + _MEANINGLESS_SHARE * errors.reference_error
    replaces_reference = excused & (errors.reference_error > errors.meaningless_above)
    correction = (tile.actual - tile.expected) * replaces_reference
    return Widening(_allowances_that_pass(excused, tile, allowances), correction)


def _widen_by_reference_noise(tile: Tile, errors: _ErrorsFromPrecise, allowances: Array, dtype: DType) -> Widening:
    """Allow noise like the reference's, and excuse the elements that are no less accurate than the reference."""
    reference_error = errors.reference_error
    largest_noise = _GROWTH_WITHOUT_EVIDENCE * allowances
    if _is_kernel_noisy_too(reference_error, tile.distance, allowances):
        largest_noise = np.maximum(largest_noise, errors.meaningless_above)
        excused = errors.kernel_error <= allowances + reference_error
    else:
        is_meaningful = reference_error <= errors.meaningless_above
        excused = errors.kernel_error <= allowances + reference_error * is_meaningful
    is_noise = reference_error <= largest_noise
    for_noise = np.minimum(_noise_allowances(reference_error * is_noise, tile, allowances, dtype), largest_noise)
    correction = np.where(is_noise, errors.reference_to_precise, (tile.actual - tile.expected) * excused)
    return Widening(np.maximum(for_noise, _allowances_that_pass(excused, tile, allowances)), correction)


def _allowances_that_pass(excused: Array, tile: Tile, allowances: Array) -> Array:
    """Return an allowance above the element's error where it is excused, and zero elsewhere."""
    passing: Array = excused * (tile.distance + allowances)
    return passing


def _is_kernel_noisy_too(reference_error: Array, kernel_distance: Array, allowances: Array) -> bool:
    """Return whether the kernel departs from the reference in at least a quarter of the places where float64 does.

    Rounding noise moves other implementations too. A value on which kernel and reference agree is not noise.
    """
    threshold = allowances / 2
    precise_departs = reference_error > threshold
    both_depart = precise_departs & (kernel_distance > threshold)
    return bool(0 < precise_departs.sum() <= 4 * both_depart.sum())


def _noise_allowances(reference_noise: Array, tile: Tile, allowances: Array, dtype: DType) -> Array:
    """Return how far apart two results may be at each element, if both have noise like the reference's."""
    # The last rounding is in the ordinary allowance already. An accurate element must still count as a small error,
    # and not as zero, which `typical_sizes` would leave out.
    earlier_noise = np.maximum(reference_noise - np.abs(dtype.eps / 2 * tile.expected), reference_noise / 1024)
    # Where only a few elements are ill-conditioned, the reference may have been lucky with any one of them.
    worst_ratio = (earlier_noise / allowances).max()
    spread = np.maximum(
        _NOISE_IN_QUARTILES * typical_sizes(earlier_noise), _WORST_ERROR_FACTOR * worst_ratio * allowances
    )
    if accumulates_in(dtype):
        spread *= _SUM_ORDER_FACTOR
    noise_allowances: Array = 2 * reference_noise + spread
    return noise_allowances
