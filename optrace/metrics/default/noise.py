"""Estimating how much noise rounding leaves in one tile (a cache-sized box of elements) of an op's result.

An *error* here is a distance from the reference's result in float64, which counts as the truth. *Noise* is the usual
size of a correct kernel's errors. The estimate has three sources:

1. The rounding of the result itself.
2. The errors of the *trusted* results, which count as correct: the expected one and the recorded one.
3. The rounding of the summands that were added up to make an element, which may be far larger than the element. Their
   size is learnt from *nudged* results: float64 results from slightly changed inputs.

A *simulation*, if there is one, measures the noise directly: it runs the reference with random rounding errors.

An error is *widespread* if several elements have errors of about that size, and *isolated* if not. Rounding moves many
elements, so a widespread error is allowed to be larger.
"""

import math
from functools import cached_property

import numpy as np

from optrace.metrics.default.bias import least_squares_factor
from optrace.metrics.default.extra_results import ExtraResults
from optrace.metrics.default.nudges import distance_to_nearest_nudged_result, summand_sizes
from optrace.metrics.default.scale import (
    MIN_ELEMENTS_FOR_STATISTICS,
    UPPER_QUARTILE,
    quantile_of_nonzero,
    typical_sizes_by_row_and_column,
)
from optrace.metrics.default.simulation.noise import SimulatedNoise
from optrace.metrics.default.tolerance import ERROR_FACTOR_OF_16_BIT_SUMS, is_float32_or_wider, rounding_limits
from optrace.metrics.rounding import gap_between_values
from optrace.metrics.tiles import ArrayPair, Tile
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_MAX_PLAUSIBLE_RELATIVE_ERROR = 0.25  # A result that is further off says nothing about the true value.
_MAX_SUMMAND_NOISE_OVER_TRUSTED = 8  # Large summands explain at most this many times a trusted result's error.
_NOISE_FACTOR_IF_TRUTH_IS_ZERO = 6  # Where the truth is zero, a trusted result may have little noise just by chance.
_MAX_RECORDED_NOISE = 16  # A recorded value with more than this many times its allowed error is wrong, and not noisy.
_MAX_ERROR_OVER_QUARTILE = 24  # The largest error of a noisy op is this many times the upper quartile of its errors.
_MANY_SUMS = 256  # The errors of this many sums show how much error the kernel usually makes in one.
_SUM_ORDER_FACTOR = 4  # In float32 and float64, a worse order of a sum may make this many times as much noise.
_MIN_ERROR_OF_SEVERAL_ROUNDINGS = 1.2  # as a multiple of the error of one rounding

# A *bias* is a relative error that all elements have in common. A *plain loop*, which adds values one by one, causes a
# bias because it loses the small summands of a long sum.
_MAX_BIAS_OF_SUM = 2048  # in eps; a plain loop that adds 50,000 probabilities has half of this bias
_MAX_BIAS_OVER_TRUSTED = 128  # A plain loop has up to this many times the bias of a loop with 16 partial sums.

# These limit the error of one element, as a multiple of the noise of its summands.
_MAX_WIDESPREAD_ERROR_OVER_NOISE = 12
_MAX_ISOLATED_ERROR_OVER_NOISE = 6
_MAX_ERROR_OVER_NOISE_OF_SUM = 16  # This gives the ordinary limit of a value that is as large as the summands.

# These limit the mean relative error of a tile, as a multiple of its noise.
_LIMIT_FOR_SUMS = 1.45  # A sum of products in 16 bits has nothing to round but its summands and its result.
_LIMIT_FOR_OTHER_OPS = 2.5
_LIMIT_IF_SUMMANDS_ARE_UNKNOWN = 8  # It also applies in float32, where the order of a sum adds this much error.

_MEAN_ROUNDING_ERROR = 0.18  # the mean relative error of one rounding, in eps
_MEAN_OVER_DEVIATION = 0.8  # the mean absolute value of normal noise, in standard deviations
_CHANCE_DEVIATIONS = 3  # The mean error of a few elements may exceed its limit by this many standard deviations.


class TileNoise:
    """The errors of one tile, and the noise that can explain them.

    `pair` has the whole actual and expected arrays. Its `compute_precision` is the result's dtype, or a less precise
    dtype in which the op may be computed. All other arguments cover only the tile.

    `sizes` has the absolute expected values, with zero for attention masks. Relative errors are measured against these
    sizes, or against `min_summand_sizes` where those are larger. `allowed_errors` has the ordinary limit of each
    element, which follows from the expected values alone.
    """

    def __init__(
        self,
        pair: ArrayPair,
        tile: Tile,
        extra_results: ExtraResults,
        sizes: Array,
        allowed_errors: Array,
        min_summand_sizes: Array | float,
    ) -> None:
        self._pair = pair
        self._tile = tile
        self._extra_results = extra_results
        self._allowed_errors = allowed_errors
        self.only_sums_products = extra_results.only_sums_products
        # Attention masks, NaN and Inf say nothing about noise. The tile has zeros in place of the last two.
        is_nonzero_and_unmasked = (sizes > 0) | (tile.expected == 0) & (tile.actual != 0)
        is_measured = np.isfinite(extra_results.float64_result) & is_nonzero_and_unmasked
        self.float64_result = np.where(is_measured, extra_results.float64_result, tile.expected)
        self.errors = np.abs(tile.actual - self.float64_result)
        self._is_measured = is_measured
        self._error_scales = np.maximum(np.maximum(sizes, min_summand_sizes), pair.compute_precision.smallest_normal)
        self._is_large = is_measured & (sizes >= quantile_of_nonzero(sizes, UPPER_QUARTILE))
        self.summand_sizes = np.zeros(sizes.shape)
        if extra_results.nudged:
            self.summand_sizes = summand_sizes(extra_results.float64_result, extra_results.nudged) * is_measured
        self._expected_errors = np.abs(tile.expected - self.float64_result)
        self.is_expected_near_float64 = self._flag_plausible_errors(self._expected_errors, tile.expected)
        self._trusted_noise = np.maximum(self._expected_errors * self.is_expected_near_float64, self._recorded_noise())
        self.are_true_values_zero = any(map(self._is_noise_around_zero, (tile.expected, extra_results.recorded)))
        if self.are_true_values_zero:
            self._trusted_noise *= _NOISE_FACTOR_IF_TRUTH_IS_ZERO
        self._summand_noise = self.summand_sizes * self._noise_per_unit_summand()
        self.is_simulated = extra_results.simulation is not None
        self._simulated = None
        if extra_results.simulation:
            self._simulated = SimulatedNoise(
                tile.actual, self.float64_result, extra_results.simulation, allowed_errors, pair.dtype.eps
            )

    def limits_for_widespread_errors(self) -> Array:
        """Return the error that each element may have if several elements have errors of about that size."""
        by_trusted = _MAX_ERROR_OVER_QUARTILE * self._noise_before_last_rounding
        summand_noise = self._widespread_summand_noise()
        summand_noise = np.maximum(summand_noise, typical_sizes_by_row_and_column(summand_noise))
        by_summands = _MAX_WIDESPREAD_ERROR_OVER_NOISE * summand_noise
        factor = _SUM_ORDER_FACTOR if is_float32_or_wider(self._pair.compute_precision) else 1
        max_by_trusted = np.inf if self.are_true_values_zero else self._max_plausible_errors()
        limits: Array = np.maximum(np.minimum(factor * by_trusted, max_by_trusted), factor * by_summands)
        return limits

    @cached_property
    def does_more_than_sum_products(self) -> bool:
        """Whether the op is known to do more than add up products. Its intermediate values may then cancel."""
        return bool(self._extra_results.nudged) and not self.only_sums_products

    @cached_property
    def _noise_before_last_rounding(self) -> Array:
        """The noise that the trusted results had before their last rounding, which is to the result's dtype.

        Each element gets at least the typical noise of its row and column.
        """
        last_rounding = gap_between_values(self._tile.expected, self._pair.dtype) / 2
        # An accurate element gets a small error in place of zero, because typical sizes ignore zeros.
        noise = np.maximum(self._trusted_noise - last_rounding, self._trusted_noise / 1024)
        own_or_typical: Array = np.maximum(noise, typical_sizes_by_row_and_column(noise))
        return own_or_typical

    def _widespread_summand_noise(self) -> Array:
        """Return the noise from rounded summands that may explain widespread errors.

        A kernel may round its summands to 16 bits even if the trusted result does not. That much noise is allowed only
        if the kernel's mean error shows more than one rounding.
        """
        if not self._has_many_low_precision_elements() or not self._summand_noise.any():
            return self._summand_noise
        precision = self._pair.compute_precision
        error_of_several_roundings = _MIN_ERROR_OF_SEVERAL_ROUNDINGS * _MEAN_ROUNDING_ERROR * precision.eps
        if self._mean_relative_error(self.errors) > error_of_several_roundings:
            # The field `noise` is the standard deviation of a value's rounding error, as a share of the value.
            return self.summand_sizes * rounding_limits(precision).noise
        return self._isolated_summand_noise()

    def _isolated_summand_noise(self) -> Array:
        """Return the noise from rounded summands. Below float32, it is limited by the trusted results' noise."""
        if not self._has_many_low_precision_elements():
            return self._summand_noise
        max_noise = _MAX_SUMMAND_NOISE_OVER_TRUSTED * self._noise_before_last_rounding
        limited: Array = np.minimum(self._summand_noise, max_noise)
        return limited

    def _noise_of_running_sums(self) -> Array:
        """Return the noise that a long sum in float32 has, however much its summands cancel.

        The gradient of a bias in front of a batch norm is an example: all that is left of it is this noise.
        """
        if not (self.only_sums_products and self._summand_noise.any()):
            return np.zeros(())
        noise_per_summand = rounding_limits(self._dtype_of_running_sums()).noise
        has_summands = self.summand_sizes > 0
        if is_float32_or_wider(self._pair.compute_precision) and np.count_nonzero(has_summands) >= _MANY_SUMS:
            # Many sums show how much noise the kernel has. One error that is far above the others is not noise.
            errors_per_summand = self.errors[has_summands] / self.summand_sizes[has_summands]
            noise_per_summand = min(noise_per_summand, float(np.quantile(errors_per_summand, UPPER_QUARTILE)))
        noise: Array = self.summand_sizes * noise_per_summand
        return noise

    def _dtype_of_running_sums(self) -> DType:
        precision = self._pair.compute_precision
        return precision if is_float32_or_wider(precision) else DTYPES["float32"]

    def _has_many_low_precision_elements(self) -> bool:
        """Return whether the precision is below float32's, and there are enough elements to show the usual error."""
        has_many_elements = self._pair.actual.size >= MIN_ELEMENTS_FOR_STATISTICS
        return has_many_elements and not is_float32_or_wider(self._pair.compute_precision)

    def explains_bias(self, bias: float) -> bool:
        """Return whether rounding could cause this bias: a relative error that all elements have in common.

        In 16 bits, only a simulation can show that. In float32, a long sum in a bad order loses its small summands.
        """
        if self._simulated:
            return self._simulated.explains_bias(bias)
        precision = self._pair.compute_precision
        max_bias = _LIMIT_IF_SUMMANDS_ARE_UNKNOWN * self._mean_trusted_error()
        if bias * self._bias_of_plain_sum > 0:
            max_bias = max(max_bias, abs(self._bias_of_plain_sum))
        return is_float32_or_wider(precision) and abs(bias) <= min(max_bias, _MAX_BIAS_OF_SUM * precision.eps)

    @cached_property
    def _bias_of_plain_sum(self) -> float:
        """The largest bias that summing in a plain loop may cause, estimated from the bias of the expected result."""
        weights = self._is_measured / self._error_scales
        signed_errors = self._tile.expected - self.float64_result
        trusted_bias = least_squares_factor(self.float64_result * weights, signed_errors * weights)
        max_bias = _MAX_BIAS_OF_SUM * self._pair.compute_precision.eps
        return float(np.clip(_MAX_BIAS_OVER_TRUSTED * trusted_bias, -max_bias, max_bias))

    def _max_plausible_errors(self) -> Array:
        """Return, for each element, the error beyond which a result says nothing about the true value."""
        allowed_relative_error = rounding_limits(self._pair.compute_precision).value_rtol
        errors: Array = self._allowed_errors * (_MAX_PLAUSIBLE_RELATIVE_ERROR / allowed_relative_error)
        return errors

    def isolated_error_ratios(self) -> Array:
        """Return each element's error, divided by the error that it may have even if all other elements are exact."""
        # A kernel may have as much error as the expected result. But if that result is too far off for rounding, as in
        # a random op, only a share of its error is allowed.
        share_of_expected_error = 1.0 if self.is_expected_near_float64.any() else _MAX_PLAUSIBLE_RELATIVE_ERROR
        by_summands = _MAX_ISOLATED_ERROR_OVER_NOISE * self._isolated_summand_noise()
        by_summands = np.maximum(by_summands, _MAX_ERROR_OVER_NOISE_OF_SUM * self._noise_of_running_sums())
        limits = np.maximum(self._allowed_errors, by_summands) + share_of_expected_error * self._expected_errors
        if self._simulated:
            limits = np.maximum(limits, self._simulated.explainable_errors())
        ratios: Array = self.errors / limits
        if self._extra_results.nudged and self._expected_errors.any():
            # The expected result has errors, so rounding may move a value across a threshold, as a nudge does. An
            # element therefore also passes if it is within its allowed error of a nudged result.
            distances = distance_to_nearest_nudged_result(self._tile.actual, self._extra_results.nudged)
            return np.fmin(ratios, distances / self._allowed_errors)
        return ratios

    def is_explained_by_summands(self) -> bool:
        """Return whether the rounding of summands and the expected result's own error cover every element's error."""
        limits = self._allowed_errors / 2 + self._expected_errors + _MAX_ISOLATED_ERROR_OVER_NOISE * self._summand_noise
        return bool((self.errors <= limits).all())

    def shows_wrong_inner_scale(self) -> bool:
        """Return whether a simulation shows that the errors come from a wrong factor inside the op."""
        return self._simulated is not None and self._simulated.shows_wrong_inner_scale()

    def ratio_to_trusted_error(self) -> float:
        """Return the kernel's mean relative error, as a multiple of `_mean_trusted_error`."""
        return self._mean_relative_error(self.errors) / self._mean_trusted_error()

    def is_too_noisy(self, is_steep_or_jumps: bool) -> bool:
        """Return whether the tile's mean error is larger than a correct kernel's.

        `is_steep_or_jumps` says that small changes of the inputs make the result jump, or move very steeply.
        """
        if simulated := self._simulated:
            if simulated.explains_errors():
                return False
            if simulated.is_far_noisier(self._trusted_errors(), is_steep_or_jumps):
                return True
        return self._error_over_limit() > 1

    def _error_over_limit(self) -> float:
        """Return the kernel's mean relative error, divided by the most that the estimated noise can explain."""
        relative_errors = self.errors[self._is_large] / self._error_scales[self._is_large]
        if not relative_errors.any():
            return 0.0
        summand_noise = np.maximum(self._summand_noise, self._noise_of_running_sums())
        by_summands = _MEAN_OVER_DEVIATION * self._mean_relative_error(summand_noise)
        noise = math.hypot(self._mean_trusted_error(), by_summands)
        if is_float32_or_wider(self._pair.compute_precision):
            by_long_sums = abs(self._bias_of_plain_sum) / _LIMIT_IF_SUMMANDS_ARE_UNKNOWN
            noise = max(noise, by_long_sums, rounding_limits(self._pair.compute_precision).noise)
        # If a few large errors dominate the mean, then only those count as samples.
        effective_count = float(relative_errors.sum() ** 2 / np.square(relative_errors).sum())
        limit = noise * self._max_error_over_noise() * (1 + _CHANCE_DEVIATIONS / math.sqrt(effective_count))
        return self._mean_relative_error(self.errors) / limit

    def _max_error_over_noise(self) -> float:
        """Return the largest mean relative error of a correct kernel, as a multiple of the noise."""
        if self._pair.may_sum_in_16_bits:
            return _LIMIT_FOR_OTHER_OPS * ERROR_FACTOR_OF_16_BIT_SUMS
        if is_float32_or_wider(self._pair.compute_precision) or not self._extra_results.nudged:
            return _LIMIT_IF_SUMMANDS_ARE_UNKNOWN
        return _LIMIT_FOR_OTHER_OPS if self.does_more_than_sum_products else _LIMIT_FOR_SUMS

    def _mean_trusted_error(self) -> float:
        """Return the mean relative error of the trusted results, or that of one rounding if that is larger."""
        # If only products are rounded to 16 bits, the result may be far more precise, as beside a residual.
        precision = self._pair.dtype if self._pair.arithmetic.multiplies_in_16_bits else self._pair.compute_precision
        one_rounding = _MEAN_ROUNDING_ERROR * precision.eps
        return max(self._mean_relative_error(self._trusted_errors()), one_rounding)

    def _trusted_errors(self) -> Array:
        """Return the trusted results' noise, or the error that both the kernel and the expected result have, if larger.

        An error that the expected result has too is no fault of the kernel.
        """
        errors: Array = np.maximum(self._trusted_noise, np.minimum(self._expected_errors, self.errors))
        return errors

    def _mean_relative_error(self, errors: Array) -> float:
        """Return the mean relative error of the largest quarter of the elements.

        Smaller elements are left out, because cancellation may give them large relative errors.
        """
        relative_errors = errors[self._is_large] / self._error_scales[self._is_large]
        return float(relative_errors.mean()) if relative_errors.size else 0.0

    def _is_noise_around_zero(self, result: Array | None) -> bool:
        """Return whether the true values are zero, so that `result` is nothing but noise."""
        if result is None or not self._is_measured.any():
            return False
        largest_true_size = np.abs(self.float64_result * self._is_measured).max()
        largest_size = np.abs(result).max(where=self._is_measured & np.isfinite(result), initial=0)
        return bool(largest_true_size < self._pair.compute_precision.eps * largest_size)

    def _flag_plausible_errors(self, errors: Array, result: Array) -> Array:
        """Flag the errors of a result that are small enough to come from rounding. If most are not, flag none.

        A function can also differ from its float64 run because it draws random numbers, reads the bits of a float, or
        takes a constant from its dtype. Such errors are about as large as the values.
        """
        if self._is_noise_around_zero(result):
            return np.ones(errors.shape, bool)
        # `typical_rtol` is the error that rounding may make in a sum, as a share of the size of its summands.
        allowed_by_summands = rounding_limits(self._pair.compute_precision).typical_rtol * self.summand_sizes
        is_plausible: Array = errors <= np.maximum(self._max_plausible_errors(), allowed_by_summands)
        is_mostly_plausible = 2 * np.count_nonzero(~is_plausible) <= np.count_nonzero(errors)
        return is_plausible if is_mostly_plausible else np.zeros_like(is_plausible)

    def _recorded_noise(self) -> Array:
        """Return the noise that the recorded result shows.

        An error that the kernel shares with the recording is left out, since both may have the same fault.
        """
        recorded = self._extra_results.recorded
        if recorded is None:
            return np.zeros(())
        distances = np.minimum(np.abs(recorded - self.float64_result), np.abs(recorded - self._tile.actual))
        errors = np.where(np.isfinite(distances) & self._is_measured, distances, 0.0)
        if self._is_noise_around_zero(recorded):
            return errors
        allowed_by_summands = rounding_limits(self._pair.compute_precision).typical_rtol * self.summand_sizes
        noise: Array = errors * (errors <= _MAX_RECORDED_NOISE * np.maximum(self._allowed_errors, allowed_by_summands))
        return noise

    def _noise_per_unit_summand(self) -> float:
        """Return the noise that summands of size 1 explain. It is zero if the trusted results are exact.

        Exact results show that the op needs no rounding. An expected result in a far wider dtype is an exception: it is
        always exact, and so shows nothing.
        """
        pair = self._pair
        accumulator_noise = rounding_limits(self._dtype_of_running_sums()).noise
        if pair.actual.size < MIN_ELEMENTS_FOR_STATISTICS:
            min_noise = accumulator_noise  # With so few elements, the trusted results may be nearly exact by luck.
        elif self._trusted_noise.any() or pair.has_far_wider_expected_dtype:
            min_noise = accumulator_noise / 16
        else:
            return 0.0
        # If even the most precise input has only 16 bits, a sum of products may round them to that input's dtype.
        widest = pair.widest_input_dtype
        if widest.size == 2 and widest.eps > pair.compute_precision.eps and self.only_sums_products:
            return rounding_limits(widest).noise
        # Each element is divided by its allowed error, so that the largest values do not decide alone.
        summand_norm = float(np.linalg.norm((self.summand_sizes / self._allowed_errors).ravel()))
        trusted_error = float(np.linalg.norm((self._trusted_noise / self._allowed_errors).ravel()))
        noise_by_trusted = _MAX_SUMMAND_NOISE_OVER_TRUSTED * trusted_error / summand_norm if summand_norm else 0.0
        return min(max(noise_by_trusted, min_noise), rounding_limits(pair.compute_precision).noise)
