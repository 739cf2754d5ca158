"""Finding the faults that no single element shows, in one tile (a cache-sized box of elements).

They are a *bias* (a relative error that the elements have in common), a wrong last rounding, and more noise than
rounding makes. The *precise* result is the reference's from float64 inputs. The *trusted* result is the expected one,
or the recorded one. A *step* is the distance between neighbouring values of a dtype.
"""

from typing import NamedTuple

import numpy as np

from optrace.metrics.default.bias import fit_bias, unexplained_bias
from optrace.metrics.default.last_rounding import is_truncated, narrower_dtype_of
from optrace.metrics.default.noise import TileNoise
from optrace.metrics.default.scale import LONG_LINE_LENGTH
from optrace.metrics.rounding import spacing
from optrace.metrics.tiles import ArrayPair, Tile
from optrace.model.elements import Array


class SharedFault(NamedTuple):
    """A fault of a whole tile: the words for it, and the metrics that measure it."""

    description: str
    metrics: dict[str, float]


def find_shared_fault(
    pair: ArrayPair, tile: Tile, sizes: Array, units: Array, noise: TileNoise | None
) -> SharedFault | None:
    """Return the tile's bias or its wrong last rounding, if it has one.

    `sizes` has the absolute expected values, with zero for attention masks. `units` has about the error that each
    element may have. `noise` measures errors against the precise result, and is None without that result.

    `tile` has the `actual` and `expected` values, and the `distance` between them. `pair` has the whole arrays. Its
    `dtype` is the one to judge at, and its `precision` is lower than that if the case allows coarser arithmetic.
    """
    is_computed = sizes > 0  # Zeros and attention masks were filled in, and show nothing.
    if bias := _find_bias(pair, tile, is_computed / units, noise):
        amount = f"{100 * abs(bias):.2g}% too {'large' if bias > 0 else 'small'}"
        return SharedFault(f"values are {amount} on average, which rounding cannot explain", {"bias": bias})
    # `may_sum_coarsely` says that the case allows running sums in 16 bits.
    is_plain_precision = pair.precision == pair.dtype and not pair.may_sum_coarsely
    return _find_wrong_last_rounding(pair, tile, is_computed, noise) if is_plain_precision else None


def find_excess_noise(noise: TileNoise, has_jumps: bool) -> SharedFault | None:
    """Return a fault if the tile's errors are larger than a correct kernel's, or fit a wrong factor in the op.

    `has_jumps` says that small changes of the inputs make the result jump, or move very steeply.
    """
    times = noise.times_trusted_error()
    if noise.fits_a_wrong_scale():
        return SharedFault("the errors are those of a wrong scale inside the op", {"noise_ratio": times})
    if not noise.is_too_noisy(has_jumps):
        return None
    description = f"the error is {times:.2g} times the trusted result's, which rounding cannot explain"
    return SharedFault(description, {"noise_ratio": times})


def _find_bias(pair: ArrayPair, tile: Tile, weights: Array, noise: TileNoise | None) -> float:
    """Return the bias that rounding cannot explain, or zero. With `weights`, all elements count alike."""
    errors = tile.actual - tile.expected
    if noise is None:
        # Every element may be one step off, even if all are off in the same direction.
        is_within_one_step = pair.dtype.size >= 2 and (tile.distance <= spacing(tile.expected, pair.dtype)).all()
        if is_within_one_step:
            return 0.0
        return unexplained_bias(tile.expected * weights, errors * weights, 0.0, pair.precision)
    # No bias is reported if the true values are zero, or if there are few and rounding explains each one's error.
    if noise.is_only_noise or (tile.actual.size < LONG_LINE_LENGTH and noise.is_explained_by_terms()):
        return 0.0
    # Where the expected value is too far from the precise one for rounding, the precise one is not used. The truth is
    # then the actual value if that is within its allowed error, and else the expected one.
    replacements = errors * (noise.lone_error_ratios() <= 1)
    truth = np.where(noise.is_expected_meaningful, noise.precise, tile.expected + replacements)
    trusted_bias = fit_bias(truth * weights, (tile.expected - truth) * weights)
    bias = unexplained_bias(truth * weights, (tile.actual - truth) * weights, trusted_bias, pair.precision)
    return 0.0 if noise.explains_bias(bias) else bias


def _find_wrong_last_rounding(
    pair: ArrayPair, tile: Tile, is_computed: Array, noise: TileNoise | None
) -> SharedFault | None:
    """Return a fault if the values that `is_computed` flags were truncated, or rounded to a less precise dtype."""
    actual, expected = tile.actual[is_computed], tile.expected[is_computed]
    truth = noise.precise[is_computed] if noise else expected
    if is_truncated(actual, truth, pair.dtype) and not is_truncated(expected, truth, pair.dtype):
        bias = fit_bias(truth, actual - truth)
        return SharedFault("values are truncated, and not rounded to the nearest", {"bias": bias})
    if narrower := narrower_dtype_of(actual, expected, pair.dtype):
        return SharedFault(f"values have only the precision of {narrower}", {})
    return None
