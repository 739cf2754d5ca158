"""The error that values inside an op can explain, in one tile (a cache-sized box of elements) of its result.

An element's *terms* are the values that were added up to make it. They are *hidden* if they cancel inside the op, so
that the result does not show them. `ProbeOutputs` are the op's results on changed inputs, which do show them. An
element's *allowance* is the error that it may have if nothing is known of its terms, and its *room* is the error that
they explain. The *truth* is the reference's result from float64 inputs or, without that, the expected result.

An element *jumps* when a value inside the op crosses a threshold, as at a ReLU or in a choice of experts. Its *slope*
is how far it moves for a relative change of the inputs. Its *bend* is how far it is from moving in a straight line,
which shows noise and jumps.

An `ArrayPair` has the whole actual and expected arrays. Its `dtype` is that of the result, and its `precision` is that
dtype or a coarser one that the case allows.
"""

from functools import cached_property

import numpy as np

from optrace.metrics.default.evidence import ExtraResults
from optrace.metrics.default.nudges import term_sizes
from optrace.metrics.default.probes import UNCHANGED, ProbeOutputs
from optrace.metrics.default.scale import QUANTILE, size_quantile, typical_sizes
from optrace.metrics.default.tolerance import accumulates_in, limits_of
from optrace.metrics.default.widening import room_in_use
from optrace.metrics.tiles import ArrayPair, Tile
from optrace.model.elements import Array

# These are multiples of the allowance that a value as large as the element's terms would have.
_MOST_MEAN_ERROR = 0.09  # In 16 bits, this is the error of two roundings.
_MOST_MEAN_DISTANCE = 0.115  # This is for two results, neither of which is the truth.
_MOST_MEAN_DISTANCE_OF_VECTORS = 0.28  # PyTorch's CPU kernels keep the sums of some weights' gradients in 16 bits.
_MOST_KERNEL_BEND = 0.27  # A kernel whose own noise is that of two roundings bends this much.
_MOST_ONE_SIDED_ERROR = 0.2
_LARGEST_ERROR = 8  # The terms of a single element are only estimated.

# These are multiples of the allowance of the tile's largest value.
_LARGEST_ERROR_OF_TILE = 0.5
_LARGEST_DISTANCE_OF_TILE = 1.5  # This is for two results, neither of which is the truth.

_CHANCE = 3  # standard deviations by which the mean error of a few elements may exceed its limit
_SENSITIVE_FROM = 2  # A value that moves this many times as much as the inputs do may have cancelled.
_NOISY_SHARE = 1 / 16  # If intermediate values were rounded, at least this share of the elements differ.
_LARGEST_JUMP = 4  # as a multiple of the jumps that the probes make around the element
_LONE_JUMP = 2  # as a multiple of the jumps that the probes make at the element itself

# These limit the distance from a recording that has jumped, given the jumps that the probes make in the kernel.
_LARGEST_JUMP_OF_RECORDING = 6
_NORM_OF_JUMPS = 0.5
_MEDIAN_OF_JUMPS = 0.3


class HiddenTerms:
    """The terms of one tile's elements. `probes` and `evidence` have been cut to the tile.

    `sizes` has the absolute expected values. `evidence` has the reference's results from float64 inputs. Without it,
    the probes are the kernel's own. `tile` has the `actual` and `expected` values, and the `distance` between them.
    """

    def __init__(
        self, pair: ArrayPair, tile: Tile, sizes: Array, probes: ProbeOutputs, evidence: ExtraResults | None
    ) -> None:
        self._tile = tile
        self._sizes = sizes
        self._probes = probes
        self._evidence = evidence
        self._precision = pair.precision
        self._rtol = limits_of(pair.precision).typical_rtol  # the error allowed, as a share of the values around
        self._truth = np.where(np.isfinite(evidence.precise), evidence.precise, 0) if evidence else tile.expected
        # `term_sizes` gives the slopes from `nudged`: the reference's results on slightly changed inputs.
        self._slopes = term_sizes(evidence.precise, evidence.nudged) if evidence else probes.slopes()
        self._bends = probes.bends()
        # A value inside the op may be rounded as a subnormal number, and then be scaled up as the largest result was.
        self._underflow = pair.precision.smallest_normal * max(1.0, sizes.max())
        visible_terms = np.maximum(_around(sizes), np.minimum(_around(self._slopes), sizes.max()))
        has_both_signs = pair.is_complex or tile.expected.min() < 0 < tile.expected.max()
        # Values of one sign do not cancel. Results with simulated rounding show better what cancels.
        is_simulated = evidence is not None and evidence.simulation is not None
        self._cancelled = self._cancelled_terms() if has_both_signs and not is_simulated else np.zeros(())
        self._terms = np.maximum(visible_terms, self._cancelled) + self._underflow

    def room(self, allowances: Array) -> Array:
        """Return the room of each element. It is zero if the errors as a whole do not look like rounding.

        An error gets more room if it is in company, which means that other elements have errors like it.
        """
        if self._has_recording_jumped() and self._do_jumps_go_both_ways(allowances):
            return _LARGEST_JUMP_OF_RECORDING * _around(self._bends)
        units = self._rtol * np.maximum(self._terms, self.least_terms)
        is_noisy = self._is_noise_everywhere or self.has_jumps
        if not (is_noisy and self._are_errors_mild(units)) or self._are_errors_one_sided(units, allowances):
            return np.zeros(())
        most = (_LARGEST_ERROR_OF_TILE if self._evidence else _LARGEST_DISTANCE_OF_TILE) * self._sizes.max()
        in_company = self._rtol * np.minimum(_LARGEST_ERROR * self._terms, most)
        alone = np.minimum(self._rtol * self._terms, in_company)
        if self.has_jumps:
            in_company = np.maximum(in_company, _LARGEST_JUMP * self._jumps_around)
            alone = np.maximum(alone, _LONE_JUMP * self._bends)
        # `room_in_use` grants only as much of the room as several elements come near to using.
        room: Array = np.maximum(alone, room_in_use(self._tile, self._tile.distance / allowances, in_company))
        return room if self._could_zeros_have_cancelled() else room * (self._truth != 0)

    @cached_property
    def least_terms(self) -> Array:
        """The size of terms whose rounding would make as much error as jumps, cancellation and underflow do."""
        by_jumps = 2 * self._jumps_around / self._rtol if self.has_jumps else np.zeros(())
        return np.maximum(by_jumps, self._cancelled) + self._underflow

    def _cancelled_terms(self) -> Array:
        """Return how large each element is when nothing cancels or saturates, up to the tile's largest value."""
        shrunk = self._probes.sizes_with_shrunk_inputs()
        if shrunk.any():
            shrunk *= np.linalg.norm(self._sizes) / np.linalg.norm(shrunk)
        terms = np.maximum(_around(self._probes.sizes_with_other_signs()), _around(shrunk))
        limited: Array = np.minimum(terms, self._sizes.max())
        return limited

    def _has_recording_jumped(self) -> bool:
        """Return whether the kernel differs from a 16-bit recording as if a few values in it had crossed a threshold.

        The probes change the inputs far more than rounding does, and so make far more jumps. A kernel's own noise
        cannot pass for this: its distance from the recording would be as large as its bends, and not a small share.
        """
        if self._evidence is not None or accumulates_in(self._precision) or not self._sizes.any():
            return False
        is_computed = self._sizes > 0
        distances, bends = self._tile.distance[is_computed], self._bends[is_computed]
        do_jumps_dominate = np.linalg.norm(bends) > self._probes.step * np.linalg.norm(self._slopes[is_computed])
        # The number of jumps grows with the size of a change, and their norm with the root of that.
        rounding_over_step = self._precision.eps / self._probes.step
        is_norm_small = np.linalg.norm(distances) <= _NORM_OF_JUMPS * rounding_over_step**0.5 * np.linalg.norm(bends)
        is_median_small = np.median(distances) <= _MEDIAN_OF_JUMPS * rounding_over_step * np.median(bends)
        return bool(do_jumps_dominate and is_norm_small and is_median_small)

    def _do_jumps_go_both_ways(self, allowances: Array) -> bool:
        """Return whether large errors enlarge values about as often as they shrink them. A wrong threshold does not."""
        directions = np.sign(np.abs(self._tile.actual) - self._sizes)[self._tile.distance > allowances]
        return _is_balanced(directions)

    def _could_zeros_have_cancelled(self) -> bool:
        """Return whether the op is sensitive to its inputs where the kernel misses a zero.

        What is left of large terms is sensitive to them. A zero that was filled in, as by a ReLU, is not.
        """
        is_sensitive = self._slopes > _SENSITIVE_FROM * np.abs(self._probes.results[UNCHANGED])
        at_missed_zeros = is_sensitive[(self._truth == 0) & (self._tile.actual != 0)]
        return bool(2 * np.count_nonzero(at_missed_zeros) >= at_missed_zeros.size)

    def _are_errors_mild(self, units: Array) -> bool:
        """Return whether the elements, and the largest quarter of them, have the error of at most a few roundings."""
        is_large = self._sizes >= size_quantile(self._sizes, QUANTILE)  # That is the upper quartile.
        errors = np.abs(self._tile.actual - self._truth) / units
        mean_error = max(errors[is_large].mean(), np.minimum(errors, 1).mean())
        if self._evidence:
            return bool(mean_error <= _MOST_MEAN_ERROR)
        # A kernel's own noise excuses nothing. If it is large, the kernel is at fault and not the recording.
        kernel_bend = np.median((self._bends / units)[self._sizes > 0]) if self._sizes.any() else 0.0
        most_distance = _MOST_MEAN_DISTANCE_OF_VECTORS if errors.ndim == 1 else _MOST_MEAN_DISTANCE
        return bool(mean_error <= most_distance and kernel_bend <= _MOST_KERNEL_BEND)

    def _are_errors_one_sided(self, units: Array, allowances: Array) -> bool:
        """Return whether many errors exceed their allowances, and mostly shrink the values or mostly enlarge them."""
        actual = self._tile.actual
        is_counted = self._tile.distance > allowances
        if self._evidence is None:  # A recorded value that is far larger than the kernel's may be nothing but noise.
            is_counted &= 2 * np.abs(actual) > self._sizes
        errors_away_from_zero = ((actual - self._truth) * np.sign(self._truth).conj()).real
        shares = np.clip(errors_away_from_zero / units, -1, 1)[is_counted]
        return not _is_balanced(shares)

    @cached_property
    def _is_jump(self) -> Array:
        """Flags the elements that bend more than a steep but smooth op, or a kernel's noise, could make them."""
        # `step` is the relative size of the change that the probes make to the inputs.
        is_jump: Array = self._bends > np.maximum(self._probes.step * _around(self._slopes), self._rtol * self._terms)
        return is_jump

    @cached_property
    def _is_noise_everywhere(self) -> bool:
        """Whether many elements differ from the expected ones without a jump."""
        distances = self._tile.distance[(self._sizes > 0) & ~self._is_jump]
        return bool(np.count_nonzero(distances) > max(1, _NOISY_SHARE * distances.size))

    @cached_property
    def has_jumps(self) -> bool:
        """Whether rounding may cross a threshold. It cannot in an op that only applies a threshold to its inputs."""
        if self._evidence is None or not self._is_jump.any():
            return False
        if self._probes.step * size_quantile(self._slopes, QUANTILE) > size_quantile(self._sizes, QUANTILE) / 2:
            return False  # The op is so steep that the probes change its result wholly, and so show no single jump.
        has_expected_jumped = (np.abs(self._tile.expected - self._truth) > self._rtol * self._terms).any()
        return bool(self._is_noise_everywhere or has_expected_jumped)

    @cached_property
    def _jumps_around(self) -> Array:
        # An element with no jump must count as a small one, and not as zero, which `typical_sizes` leaves out.
        return _around(np.maximum(self._bends, self._rtol * self._terms / 64))


def _is_balanced(shares: Array) -> bool:
    """Return whether numbers between -1 and 1 have a mean that is near enough to zero, or that chance explains."""
    return not shares.size or bool(abs(shares.mean()) <= _MOST_ONE_SIDED_ERROR + _CHANCE / shares.size**0.5)


def _around(sizes: Array) -> Array:
    """Return each size, or the typical size in its row and column if that is larger."""
    around: Array = np.maximum(sizes, typical_sizes(sizes))
    return around
