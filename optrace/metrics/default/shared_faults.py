"""Finding the faults that no single element shows, in one tile (a cache-sized box of elements).

There are three: a *bias* (a relative error that the elements have in common), a wrong last rounding to the result's
dtype, and more *noise* (random error) than rounding makes. The *float64 result* is the reference implementation's
result from float64 inputs. A *trusted* result is one that is known to be correct: the expected or the recorded one.
"""

from typing import NamedTuple

import numpy as np

from optrace.metrics.default.bias import least_squares_factor, unexplained_bias
from optrace.metrics.default.last_rounding import find_narrower_dtype_used, has_too_many_flips, is_truncated
from optrace.metrics.default.noise import TileNoise
from optrace.metrics.default.scale import MIN_ELEMENTS_FOR_STATISTICS
from optrace.metrics.rounding import gap_between_values, round_to
from optrace.metrics.tiles import ArrayPair, Tile
from optrace.model.elements import Array

TRUNCATED = "values are truncated, and not rounded to the nearest"


class SharedFault(NamedTuple):
    """A fault of a whole tile: its description for the user, and the metrics that measure it."""

    description: str
    metrics: dict[str, float]


def find_shared_fault(
    pair: ArrayPair, tile: Tile, sizes: Array, error_scales: Array, noise: TileNoise | None
) -> SharedFault | None:
    """Return the tile's bias or its wrong last rounding, if it has one.

    `tile` has the `actual` and `expected` values, and the `distance` between them. `sizes` has the absolute expected
    values, with zero for attention masks. `error_scales` has about the error that each element may have. `noise`
    measures errors against the float64 result, and is None without that result.

    `pair.compute_precision` is the result's dtype, or a less precise dtype in which the op may be computed.
    """
    is_computed = sizes > 0  # Zeros and the huge values of attention masks are filled in, so they show no rounding.
    if bias := _find_bias(pair, tile, is_computed / error_scales, noise):
        return SharedFault(describe_bias(bias), {"bias": bias})
    # If the op may compute or sum in a lower precision, a correct result can look as if it was rounded wrongly.
    is_plain_precision = pair.compute_precision == pair.dtype and not pair.may_sum_in_16_bits
    # A plain matmul may round its factors to 16 bits. But only autocast is a reason to round its float32 result too.
    is_plain_product = noise is not None and noise.only_sums_products and pair.arithmetic.is_at_precision_of_products
    if is_plain_precision or (is_plain_product and not pair.arithmetic.autocast_dtype):
        return _find_wrong_last_rounding(pair, tile, is_computed, noise)
    return None


def describe_bias(bias: float) -> str:
    amount = f"{100 * abs(bias):.2g}% too {'large' if bias > 0 else 'small'}"
    return f"values are {amount} on average, which rounding cannot explain"


def find_excess_noise(noise: TileNoise, is_steep_or_jumps: bool) -> SharedFault | None:
    """Return a fault if the tile's errors are larger than a correct kernel's, or fit a wrong factor in the op.

    `is_steep_or_jumps` says that small changes of the inputs make the result jump, or move very steeply.
    """
    noise_ratio = noise.ratio_to_trusted_error()
    if noise.shows_wrong_inner_scale():
        return SharedFault("the errors are those of a wrong scale inside the op", {"noise_ratio": noise_ratio})
    if not noise.is_too_noisy(is_steep_or_jumps):
        return None
    description = f"the error is {noise_ratio:.2g} times the trusted result's, which rounding cannot explain"
    return SharedFault(description, {"noise_ratio": noise_ratio})


def _find_bias(pair: ArrayPair, tile: Tile, weights: Array, noise: TileNoise | None) -> float:
    """Return the bias that rounding cannot explain, or zero. `weights` make large and small elements count alike."""
    errors = tile.actual - tile.expected
    if noise is None:
        # Each element may be the neighbour of its expected value in the dtype, even if all differ in one direction.
        # That does not hold below 16 bits, where neighbours are too far apart.
        if pair.dtype.size >= 2 and (tile.distance <= gap_between_values(tile.expected, pair.dtype)).all():
            return 0.0
        return unexplained_bias(tile.expected * weights, errors * weights, 0.0, pair.compute_precision)
    # A relative error has no meaning if the true values are zero. And the few errors of a tiny tile may all go in one
    # direction by chance, so they count only if one is too large for rounding.
    is_tiny = tile.actual.size < MIN_ELEMENTS_FOR_STATISTICS
    if noise.are_true_values_zero or (is_tiny and noise.is_explained_by_summands()):
        return 0.0
    # Where the expected and the float64 value differ by more than rounding explains, the float64 value is not used. The
    # truth there is the actual value if that is within its allowed error, and otherwise the expected value.
    accepted_errors = errors * (noise.isolated_error_ratios() <= 1)
    truth = np.where(noise.is_expected_near_float64, noise.float64_result, tile.expected + accepted_errors)
    trusted_bias = least_squares_factor(truth * weights, (tile.expected - truth) * weights)
    # If only the factors of products are rounded, a bias counts unless the simulation of that rounding has it too.
    rounds_only_factors = pair.arithmetic.is_at_precision_of_products and not pair.arithmetic.autocast_dtype
    precision = pair.dtype if rounds_only_factors and noise.is_simulated else pair.compute_precision
    bias = unexplained_bias(truth * weights, (tile.actual - truth) * weights, trusted_bias, precision)
    return 0.0 if noise.explains_bias(bias) else bias


def _find_wrong_last_rounding(
    pair: ArrayPair, tile: Tile, is_computed: Array, noise: TileNoise | None
) -> SharedFault | None:
    """Return a fault if the values that `is_computed` flags were truncated, or rounded to a less precise dtype."""
    actual, expected = tile.actual[is_computed], tile.expected[is_computed]
    truth = noise.float64_result[is_computed] if noise else expected
    if is_truncated(actual, truth, pair.dtype) and not is_truncated(expected, truth, pair.dtype):
        bias = least_squares_factor(truth, actual - truth)
        return SharedFault(TRUNCATED, {"bias": bias})
    if pair.dtype.size < 2 and actual.size:
        errors = np.minimum(np.abs(actual - expected), np.abs(actual - round_to(truth, pair.dtype)))
        if has_too_many_flips(errors, np.abs(expected)):
            return SharedFault("more values are one step off than rounding can explain", {})
    if narrower := find_narrower_dtype_used(actual, expected, pair.dtype):
        return SharedFault(f"values have only the precision of {narrower}", {})
    return None
