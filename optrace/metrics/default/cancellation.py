"""The error that values inside an op can explain, in one tile (a cache-sized box of elements) of its result.

A correct kernel can have errors that are large for the size of its result, for two reasons:

- *Cancellation*: an element is a small sum of large summands, and has their rounding error.
- A *jump*: rounding moves a value inside the op across a threshold, as at a ReLU or in a top-k choice.

Both are found by *probes*, which are runs of the op on changed inputs. Probes give each element's slope, which is how
far it moves for a relative change of the inputs. They also give its second difference `|f(x + h) + f(x - h) - 2 f(x)|`,
which is large where the result is noisy or jumps.

An error is *widespread* if several elements have errors of about that size, and *isolated* if not. Rounding moves many
elements, so a widespread error is allowed to be larger.
"""

from functools import cached_property

import numpy as np

from optrace.metrics.default.extra_results import ExtraResults
from optrace.metrics.default.nudges import summand_sizes
from optrace.metrics.default.probes import UNCHANGED_INPUTS, ProbeOutputs
from optrace.metrics.default.scale import UPPER_QUARTILE, quantile_of_nonzero, typical_sizes_by_row_and_column
from optrace.metrics.default.tolerance import is_float32_or_wider, rounding_limits
from optrace.metrics.default.widening import limits_justified_by_several_errors
from optrace.metrics.tiles import ArrayPair, Tile, last_lines
from optrace.model.elements import Array

# The unit of these limits is the error that a value as large as the element's summands would be allowed. An "error" is
# measured from a reference's result in float64. Without a reference, the "distance" from the expected result is used.
_MAX_MEAN_ERROR = 0.09  # In 16 bits, this is the error of two roundings.
_MAX_MEAN_DISTANCE = 0.115
_MAX_MEAN_DISTANCE_OF_VECTORS = 0.28  # It is higher because PyTorch on a CPU sums some 1-D gradients in 16 bits.
_MAX_KERNEL_NOISE = 0.27  # This is the median second difference of a kernel that rounds twice.
_MAX_MEAN_SIGNED_ERROR = 0.2
_MAX_WIDESPREAD_ERROR = 8  # It is this high because the size of one element's summands is only an estimate.

# The unit of these limits is the allowed error of the tile's largest value.
_MAX_ERROR_IN_TILE = 0.5
_MAX_DISTANCE_IN_TILE = 1.5

_CHANCE_DEVIATIONS = 3  # The mean error of a few elements may exceed its limit by this many standard deviations.
_MIN_SENSITIVITY = 2  # A value whose relative change is this many times that of the inputs may come from cancellation.
_MAX_RELATIVE_NOISE = 1 / 8  # A value whose second difference is a larger share of it may be nothing but noise.
_MIN_NOISY_SHARE = 1 / 16  # If intermediate values were rounded, at least this share of the elements differ.
_MAX_WIDESPREAD_JUMP = 4  # as a multiple of the jumps that the probes cause in the element's row and column
_MAX_ISOLATED_JUMP = 2  # as a multiple of the jump that the probes cause at the element itself

# These limit the kernel's distance from a recorded result in which rounding caused jumps. They are factors on the
# kernel's second differences: on each one, on their norm, and on their median.
_MAX_JUMP_OF_RECORDING = 6
_MAX_NORM_OF_JUMPS = 0.5
_MAX_MEDIAN_OF_JUMPS = 0.3


class CancellationAndJumps:
    """What the probes show about one tile. `probes` and `extra_results` have been cut to that tile.

    `tile` has the `actual` and `expected` values, and the `distance` between them. `sizes` has the absolute expected
    values. `pair.compute_precision` is the result's dtype, or a less precise dtype in which the op may be computed.

    `extra_results` has a reference's results from float64 inputs, and the probes are runs of that reference. If it is
    None, the probes are runs of the kernel itself, and the expected result is a recorded one that counts as true.
    """

    def __init__(
        self, pair: ArrayPair, tile: Tile, sizes: Array, probes: ProbeOutputs, extra_results: ExtraResults | None
    ) -> None:
        self._tile = tile
        self._array_shape = pair.actual.shape
        self._sizes = sizes
        self._probes = probes
        self._extra_results = extra_results
        self._compute_precision = pair.compute_precision
        # This is the allowed error, as a share of the typical size of the values in an element's row and column.
        self._typical_rtol = rounding_limits(pair.compute_precision).typical_rtol
        if extra_results:
            self._truth = np.where(np.isfinite(extra_results.float64_result), extra_results.float64_result, 0)
            # The size of an element's summands is also its slope for a relative change of the inputs.
            self._slopes = summand_sizes(extra_results.float64_result, extra_results.nudged)
        else:
            self._truth = tile.expected
            self._slopes = probes.slopes()
        self._second_differences = probes.second_differences()
        # A value inside the op may be rounded while it is subnormal, and then be multiplied by a factor as large as the
        # largest result.
        self._underflow_size = pair.compute_precision.smallest_normal * max(1.0, sizes.max())
        sizes_by_slope = np.minimum(_own_or_typical_size(self._slopes), sizes.max())
        visible_sizes = np.maximum(_own_or_typical_size(sizes), sizes_by_slope)
        has_both_signs = pair.is_complex or tile.expected.min() < 0 < tile.expected.max()
        # Values of one sign have not cancelled. And if there are runs with simulated rounding, they measure
        # cancellation better than the probes do.
        is_simulated = extra_results is not None and extra_results.simulation is not None
        self._cancelled_sizes = self._find_cancelled_sizes() if has_both_signs and not is_simulated else np.zeros(())
        self._summand_sizes = np.maximum(visible_sizes, self._cancelled_sizes) + self._underflow_size

    def explainable_errors(self, allowed_errors: Array) -> Array:
        """Return the largest error that cancellation and jumps can explain at each element.

        It is zero if the errors as a whole do not look like rounding. `allowed_errors` has the ordinary limits,
        which follow from the expected values alone.
        """
        if self._has_recording_jumped() and self._do_jumps_go_both_ways(allowed_errors):
            return _MAX_JUMP_OF_RECORDING * _own_or_typical_size(self._second_differences)
        # For each element, this is the error that a value as large as its summands would be allowed.
        error_units = self._typical_rtol * np.maximum(self._summand_sizes, self.min_summand_sizes)
        is_noisy = self._is_noise_everywhere or self.has_jumps
        if not (is_noisy and self._are_errors_small_on_average(error_units)):
            return np.zeros(())
        if self._are_errors_one_sided(error_units, allowed_errors):
            return np.zeros(())
        tile_limit = (_MAX_ERROR_IN_TILE if self._extra_results else _MAX_DISTANCE_IN_TILE) * self._sizes.max()
        if_widespread = self._typical_rtol * np.minimum(_MAX_WIDESPREAD_ERROR * self._summand_sizes, tile_limit)
        if_isolated = np.minimum(self._typical_rtol * self._summand_sizes, if_widespread)
        if self.has_jumps:
            if_widespread = np.maximum(if_widespread, _MAX_WIDESPREAD_JUMP * self._nearby_jump_sizes)
            if_isolated = np.maximum(if_isolated, _MAX_ISOLATED_JUMP * self._second_differences)
        justified = limits_justified_by_several_errors(self._tile, self._tile.distance / allowed_errors, if_widespread)
        explainable_errors: Array = np.maximum(if_isolated, justified)
        return explainable_errors if self._could_zeros_have_cancelled() else explainable_errors * (self._truth != 0)

    @cached_property
    def min_summand_sizes(self) -> Array:
        """The error from jumps, cancellation and underflow, given as the size of summands that would err as much."""
        for_jumps = 2 * self._nearby_jump_sizes / self._typical_rtol if self.has_jumps else np.zeros(())
        return np.maximum(for_jumps, self._cancelled_sizes) + self._underflow_size

    def max_cancelled_sizes(self) -> Array:
        """Return how large the values may have been that cancelled to give each element.

        An element that stays tiny in all probes is tiny because its inputs are. But if the probes give only noise or
        zeros, the element may be zero in theory, and it has no limit here. A kernel's zeros at the end of the array are
        an exception, because they are the usual sign of a loop that stops too early.
        """
        unchanged_sizes = np.abs(self._probes.results[UNCHANGED_INPUTS])
        noise = _own_or_typical_size(self._second_differences)
        is_steady = (unchanged_sizes > 0) & (noise < _MAX_RELATIVE_NOISE * _own_or_typical_size(unchanged_sizes))
        sizes = np.where(is_steady, self._find_cancelled_sizes(), np.inf)
        if self._extra_results is None:
            is_always_zero = np.logical_and.reduce([result == 0 for result in self._probes.results.values()])
            for index in last_lines(self._tile.slices, self._array_shape):
                if is_always_zero[index].all():
                    sizes[index] = 0.0
        return sizes

    def _find_cancelled_sizes(self) -> Array:
        """Return how large each element is when nothing cancels or saturates, up to the tile's largest value."""
        shrunk = self._probes.sizes_with_shrunk_inputs()
        if shrunk.any():
            shrunk *= np.linalg.norm(self._sizes) / np.linalg.norm(shrunk)
        with_random_signs = self._probes.sizes_with_random_signs()
        cancelled_sizes = np.maximum(_own_or_typical_size(with_random_signs), _own_or_typical_size(shrunk))
        limited: Array = np.minimum(cancelled_sizes, self._sizes.max())
        return limited

    def _has_recording_jumped(self) -> bool:
        """Return whether the kernel differs from a recorded 16-bit result as if rounding had caused a few jumps.

        The probes change the inputs far more than rounding does, and so cause far more jumps. The distance from the
        recorded result must therefore be a small share of the second differences. A kernel that is just noisy does not
        meet this test, because its distance is as large as its second differences.
        """
        if self._extra_results is not None or is_float32_or_wider(self._compute_precision) or not self._sizes.any():
            return False
        is_computed = self._sizes > 0
        distances, jumps = self._tile.distance[is_computed], self._second_differences[is_computed]
        do_jumps_dominate = np.linalg.norm(jumps) > self._probes.step * np.linalg.norm(self._slopes[is_computed])
        # The number of jumps is proportional to the change of the inputs, and their norm to the square root of that
        # change. `step` is the relative change that the probes make.
        rounding_over_step = self._compute_precision.eps / self._probes.step
        max_norm = _MAX_NORM_OF_JUMPS * rounding_over_step**0.5 * np.linalg.norm(jumps)
        is_norm_small = np.linalg.norm(distances) <= max_norm
        is_median_small = np.median(distances) <= _MAX_MEDIAN_OF_JUMPS * rounding_over_step * np.median(jumps)
        return bool(do_jumps_dominate and is_norm_small and is_median_small)

    def _do_jumps_go_both_ways(self, allowed_errors: Array) -> bool:
        """Return whether large errors enlarge values about as often as they shrink them.

        Jumps from rounding go both ways. A kernel with a wrong threshold errs in one direction.
        """
        directions = np.sign(np.abs(self._tile.actual) - self._sizes)[self._tile.distance > allowed_errors]
        return _is_balanced(directions)

    def _could_zeros_have_cancelled(self) -> bool:
        """Return whether the true zeros that the kernel gets wrong are mostly sensitive to the inputs.

        A zero that comes from cancellation changes when the inputs change. A zero that was filled in, as by a ReLU,
        does not.
        """
        is_sensitive = self._slopes > _MIN_SENSITIVITY * np.abs(self._probes.results[UNCHANGED_INPUTS])
        at_missed_zeros = is_sensitive[(self._truth == 0) & (self._tile.actual != 0)]
        return bool(2 * np.count_nonzero(at_missed_zeros) >= at_missed_zeros.size)

    def _are_errors_small_on_average(self, error_units: Array) -> bool:
        """Return whether the mean error is that of a few roundings, both in all elements and in the largest quarter."""
        is_large = self._sizes >= quantile_of_nonzero(self._sizes, UPPER_QUARTILE)
        errors = np.abs(self._tile.actual - self._truth) / error_units
        mean_error = max(errors[is_large].mean(), np.minimum(errors, 1).mean())
        if self._extra_results:
            return bool(mean_error <= _MAX_MEAN_ERROR)
        # Without a reference, the second differences show the kernel's own noise. If that noise is large, the distance
        # comes from the kernel, and not from the recorded result.
        kernel_noise = 0.0
        if self._sizes.any():
            kernel_noise = np.median((self._second_differences / error_units)[self._sizes > 0])
        max_distance = _MAX_MEAN_DISTANCE_OF_VECTORS if errors.ndim == 1 else _MAX_MEAN_DISTANCE
        return bool(mean_error <= max_distance and kernel_noise <= _MAX_KERNEL_NOISE)

    def _are_errors_one_sided(self, error_units: Array, allowed_errors: Array) -> bool:
        """Return whether the errors beyond `allowed_errors` mostly shrink the values, or mostly enlarge them."""
        actual = self._tile.actual
        is_counted = self._tile.distance > allowed_errors
        if self._extra_results is None:
            # A recorded value that is far larger than the kernel's may be nothing but noise.
            is_counted &= 2 * np.abs(actual) > self._sizes
        errors_away_from_zero = ((actual - self._truth) * np.sign(self._truth).conj()).real
        signed_errors = np.clip(errors_away_from_zero / error_units, -1, 1)[is_counted]
        return not _is_balanced(signed_errors)

    @cached_property
    def _is_jump(self) -> Array:
        """Flags the elements whose second difference is too large for a steep but smooth op, or for rounding noise."""
        by_slope = self._probes.step * _own_or_typical_size(self._slopes)
        is_jump: Array = self._second_differences > np.maximum(by_slope, self._typical_rtol * self._summand_sizes)
        return is_jump

    @cached_property
    def _is_noise_everywhere(self) -> bool:
        """Whether many elements differ from the expected ones without a jump."""
        distances = self._tile.distance[(self._sizes > 0) & ~self._is_jump]
        return bool(np.count_nonzero(distances) > max(1, _MIN_NOISY_SHARE * distances.size))

    @cached_property
    def has_jumps(self) -> bool:
        """Whether rounding may cause jumps. It cannot if a simulation shows that the op has no threshold."""
        simulation = self._extra_results.simulation if self._extra_results else None
        return self.is_steep_or_jumps and (simulation is None or simulation.has_thresholds)

    @cached_property
    def is_steep_or_jumps(self) -> bool:
        """Whether rounding may move the result very far. It cannot if the op compares only its exact inputs."""
        if self._extra_results is None or not self._is_jump.any():
            return False
        usual_change = self._probes.step * quantile_of_nonzero(self._slopes, UPPER_QUARTILE)
        if usual_change > quantile_of_nonzero(self._sizes, UPPER_QUARTILE) / 2:
            return False  # The op is so steep that the probes change its result completely, and so show no single jump.
        expected_errors = np.abs(self._tile.expected - self._truth)
        has_expected_jumped = (expected_errors > self._typical_rtol * self._summand_sizes).any()
        return bool(self._is_noise_everywhere or has_expected_jumped)

    @cached_property
    def _nearby_jump_sizes(self) -> Array:
        """The size of the jump at each element, or the typical one in its row and column if that is larger."""
        # An element with no jump gets a small size in place of zero, because typical sizes ignore zeros.
        return _own_or_typical_size(np.maximum(self._second_differences, self._typical_rtol * self._summand_sizes / 64))


def _is_balanced(signed_errors: Array) -> bool:
    """Return whether numbers between -1 and 1 have a mean that is near enough to zero, or that chance explains."""
    if not signed_errors.size:
        return True
    return bool(abs(signed_errors.mean()) <= _MAX_MEAN_SIGNED_ERROR + _CHANCE_DEVIATIONS / signed_errors.size**0.5)


def _own_or_typical_size(sizes: Array) -> Array:
    """Return each size, or the typical size in its row and column if that is larger."""
    larger: Array = np.maximum(sizes, typical_sizes_by_row_and_column(sizes))
    return larger
