"""Measuring how much noise rounding leaves in one tile (a cache-sized box of elements) of an op's result.

The *trusted* result is the expected one, or the recorded one. The *precise* result is the reference's from float64
inputs, and stands for the truth. An *error* here is a distance from it. *Noise* is the usual size of the error of a
correct kernel. It has three sources:

1. The rounding of the result itself.
2. Whatever made the expected result, or the recorded one, miss the precise one.
3. The rounding of the *terms* that were added up to make an element, which may be far larger than the element.
   Their size is learnt from *nudged* results: precise ones from slightly changed inputs.

*Simulated* results, if there are any, show all three at once: they are precise ones with every step rounded at random.

An element's *allowance* is the largest error that it may have if nothing is known but the expected values. Its *room*
is the error that it may have once the noise is known.
The *overall error* is the mean relative error of the largest quarter of the elements. An error is *in company* if
several other elements have errors like it, and *lone* if not. Rounding *crosses a threshold* if it moves a value inside
the op to the other side of a comparison, as at a ReLU, so that the result jumps.

An `ArrayPair` has the whole actual and expected arrays. Its `dtype` is that of the result, and its `precision` is that
dtype or a coarser one that the case allows.
"""

import math
from functools import cached_property

import numpy as np

from optrace.metrics.default.bias import fit_bias
from optrace.metrics.default.evidence import ExtraResults
from optrace.metrics.default.nudges import distance_from_nudged, is_sum_of_products, term_sizes
from optrace.metrics.default.scale import LONG_LINE_LENGTH, QUANTILE, size_quantile, typical_sizes
from optrace.metrics.default.simulation.noise import SimulatedNoise
from optrace.metrics.default.tolerance import COARSE_SUM_FACTOR, accumulates_in, limits_of
from optrace.metrics.rounding import spacing
from optrace.metrics.tiles import ArrayPair, Tile
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array

_MANY_ELEMENTS = LONG_LINE_LENGTH  # With this many elements, an array or a row shows how large its errors usually are.
_MEANINGLESS_SHARE = 0.25  # A result that is off by this share of a value does not say what the value is.
_TERMS_OVER_TRUSTED = 8  # Large terms explain at most this many times the error that the trusted result has.
_ONLY_NOISE_FACTOR = 6  # Where the truth is zero, the trusted result may have little noise just by chance.
_MOST_RECORDED_NOISE = 16  # in allowances; a recording that is further from the truth is wrong, and not noisy
_TAIL_IN_QUARTILES = 24  # The largest error of a noisy op is this many times the upper quartile of its errors.
_SUM_ORDER_FACTOR = 4  # Where sums are kept in the dtype itself, a worse order may make this much more noise.
_TAIL_OF_TERMS = 12  # The largest error that rounded terms make is this many times their noise.
_ROUNDS_TERMS_FROM = 1.2  # A result with this many times the error of one rounding has been rounded more than once.
_MOST_LOST_IN_A_SUM = 2048  # in eps; adding 50,000 probabilities in turn loses half of this
_LOSS_OVER_TRUSTED = 128  # A plain sum loses up to this many times as much as one with 16 partial sums.
_LONE_ERROR_FACTOR = 6  # An element's error may be this many times the noise of its terms.

# The most overall error, as a multiple of the noise.
_LIMIT_FOR_SUMS = 1.45  # A sum of products in 16 bits has nothing to round but its terms and its result.
_LIMIT_FOR_OTHER_OPS = 2.5
_LIMIT_IF_TERMS_ARE_UNKNOWN = 8  # This also applies in float32, where the order of a sum matters this much.
_MEAN_ROUNDING_ERROR = 0.18  # in eps, as a share of the rounded value
_MEAN_OVER_DEVIATION = 0.8  # the mean absolute value of normal noise, in standard deviations
_CHANCE = 3  # standard deviations by which the measured error of a few elements may exceed a limit


class TileNoise:
    """The errors of one tile, and the noise that explains them. `evidence` has been cut to the tile.

    `tile` has the `actual` and `expected` values. `evidence` has the precise, the recorded and the nudged results.
    `sizes` has the absolute expected values, against which errors are measured. `least_terms` has a larger size to use
    at each element where underflow, or a crossed threshold, is known to make more error.
    """

    def __init__(
        self,
        pair: ArrayPair,
        tile: Tile,
        evidence: ExtraResults,
        sizes: Array,
        allowances: Array,
        least_terms: Array | float,
    ) -> None:
        self._pair = pair
        self._tile = tile
        self._evidence = evidence
        self._allowances = allowances
        # Attention masks, NaN and Inf say nothing about noise. The tile has zeros in place of the last two.
        is_measured = np.isfinite(evidence.precise) & ((sizes > 0) | (tile.expected == 0) & (tile.actual != 0))
        self.precise = np.where(is_measured, evidence.precise, tile.expected)
        self.errors = np.abs(tile.actual - self.precise)
        self._is_measured = is_measured
        self._units = np.maximum(np.maximum(sizes, least_terms), pair.precision.smallest_normal)
        self._is_large = is_measured & (sizes >= size_quantile(sizes, QUANTILE))
        self._terms = np.zeros(sizes.shape)
        if evidence.nudged:
            self._terms = term_sizes(evidence.precise, evidence.nudged) * is_measured
        self._expected_errors = np.abs(tile.expected - self.precise)
        self.is_expected_meaningful = self._find_meaningful(self._expected_errors, tile.expected)
        self._trusted_noise = np.maximum(self._expected_errors * self.is_expected_meaningful, self._recorded_noise())
        self.is_only_noise = self._is_truth_zero(tile.expected) or self._is_truth_zero(evidence.recorded)
        if self.is_only_noise:
            self._trusted_noise *= _ONLY_NOISE_FACTOR
        self._term_noise = self._terms * self._noise_per_term()
        self._simulated = None
        if evidence.simulation:
            self._simulated = SimulatedNoise(tile.actual, self.precise, evidence.simulation, allowances, pair.dtype.eps)

    def room_in_company(self) -> Array:
        """Return the error that each element may have if other elements have errors like it."""
        by_trusted = _TAIL_IN_QUARTILES * self._earlier_noise
        term_noise = self._term_noise_in_company()
        # `typical_sizes` gives the usual size in each element's row and column.
        by_terms = _TAIL_OF_TERMS * np.maximum(term_noise, typical_sizes(term_noise))
        # `accumulates_in` is true of float32 and float64, in which kernels keep their running sums.
        factor = _SUM_ORDER_FACTOR if accumulates_in(self._pair.precision) else 1
        most_by_trusted = np.inf if self.is_only_noise else self._meaningless_errors()
        room: Array = np.maximum(np.minimum(factor * by_trusted, most_by_trusted), factor * by_terms)
        return room

    @cached_property
    def has_hidden_terms(self) -> bool:
        """Whether the op is known to do more than sum products. It may then cancel values that no input shows."""
        return bool(self._evidence.nudged) and not is_sum_of_products(self._evidence.nudged)

    @cached_property
    def _earlier_noise(self) -> Array:
        """The trusted result's noise at each element or around it, without that of the last rounding."""
        last_rounding = spacing(self._tile.expected, self._pair.dtype) / 2  # half the gap between neighbouring values
        # An accurate element must still count as a small error, and not as zero, which `typical_sizes` leaves out.
        noise = np.maximum(self._trusted_noise - last_rounding, self._trusted_noise / 1024)
        around: Array = np.maximum(noise, typical_sizes(noise))
        return around

    def _term_noise_in_company(self) -> Array:
        """Return the noise that rounded terms make. A kernel that rounds them in 16 bits shows that everywhere."""
        if not self._has_many_narrow_elements() or not self._term_noise.any():
            return self._term_noise
        precision = self._pair.precision
        rounds_its_terms = self._overall(self.errors) > _ROUNDS_TERMS_FROM * _MEAN_ROUNDING_ERROR * precision.eps
        # `limits_of` gives the relative errors that correct arithmetic in a dtype stays within.
        return self._terms * limits_of(precision).noise if rounds_its_terms else self._lone_term_noise()

    def _lone_term_noise(self) -> Array:
        """Return the noise of the terms, limited in 16 bits wherever the trusted result shows no sign of it."""
        if not self._has_many_narrow_elements():
            return self._term_noise
        limited: Array = np.minimum(self._term_noise, _TERMS_OVER_TRUSTED * self._earlier_noise)
        return limited

    def _has_many_narrow_elements(self) -> bool:
        """Return whether the precision is below float32's, and there are enough elements to show the usual error."""
        return not accumulates_in(self._pair.precision) and self._pair.actual.size >= _MANY_ELEMENTS

    def explains_bias(self, bias: float) -> bool:
        """Return whether rounding could give all elements this relative error.

        In 16 bits, a simulated result may show that. In float32, a worse order of a long sum loses small terms.
        """
        if self._simulated:
            return self._simulated.explains_bias(bias)
        precision = self._pair.precision
        most = _LIMIT_IF_TERMS_ARE_UNKNOWN * self._trusted_error()
        if bias * self._loss_in_long_sums > 0:
            most = max(most, abs(self._loss_in_long_sums))
        return accumulates_in(precision) and abs(bias) <= min(most, _MOST_LOST_IN_A_SUM * precision.eps)

    @cached_property
    def _loss_in_long_sums(self) -> float:
        """The largest common relative error that a plain loop may have, judging by that of the trusted result."""
        weights = self._is_measured / self._units
        # `fit_bias(a, b)` is the factor for which `factor * a` is nearest to `b`.
        trusted_bias = fit_bias(self.precise * weights, (self._tile.expected - self.precise) * weights)
        most = _MOST_LOST_IN_A_SUM * self._pair.precision.eps
        return float(np.clip(_LOSS_OVER_TRUSTED * trusted_bias, -most, most))

    def _meaningless_errors(self) -> Array:
        """Return the error at which each element would no longer say what its value is."""
        errors: Array = self._allowances * (_MEANINGLESS_SHARE / limits_of(self._pair.precision).value_rtol)
        return errors

    def lone_error_ratios(self) -> Array:
        """Return each element's error, divided by what it may have even if all the other elements are exact."""
        share = 1.0 if self.is_expected_meaningful.any() else _MEANINGLESS_SHARE
        by_terms = _LONE_ERROR_FACTOR * self._lone_term_noise()
        room = np.maximum(self._allowances, by_terms) + share * self._expected_errors
        if self._simulated:
            room = np.maximum(room, self._simulated.room())
        ratios: Array = self.errors / room
        if self._evidence.nudged and self._expected_errors.any():
            # An element also passes if it is within its allowance of a nudged result.
            return np.fmin(ratios, distance_from_nudged(self._tile.actual, self._evidence.nudged) / self._allowances)
        return ratios

    def is_explained_by_terms(self) -> bool:
        """Return whether the rounding of its terms, or the trusted result's error, covers every element's error."""
        room = self._allowances / 2 + self._expected_errors + _LONE_ERROR_FACTOR * self._term_noise
        return bool((self.errors <= room).all())

    def fits_a_wrong_scale(self) -> bool:
        """Return whether simulated results show that the errors come from a wrong factor inside the op."""
        return self._simulated is not None and self._simulated.fits_a_wrong_scale()

    def times_trusted_error(self) -> float:
        """Return the tile's overall error, as a multiple of the trusted result's or else of one rounding."""
        return self._overall(self.errors) / self._trusted_error()

    def is_too_noisy(self, has_jumps: bool) -> bool:
        """Return whether the tile's overall error is more than a correct kernel has.

        `has_jumps` says that small changes of the inputs make the result jump, or move very steeply.
        """
        if simulated := self._simulated:
            if simulated.explains_errors():
                return False
            if simulated.is_far_noisier(self._trusted_errors(), has_jumps):
                return True
        return self._times_estimated_error() > 1

    def _times_estimated_error(self) -> float:
        """Return the tile's overall error, as a multiple of the most that the terms and the trusted result explain."""
        shares = self.errors[self._is_large] / self._units[self._is_large]
        if not shares.any():
            return 0.0
        noise = math.hypot(self._trusted_error(), _MEAN_OVER_DEVIATION * self._overall(self._term_noise))
        if accumulates_in(self._pair.precision):
            by_long_sums = abs(self._loss_in_long_sums) / _LIMIT_IF_TERMS_ARE_UNKNOWN
            noise = max(noise, by_long_sums, limits_of(self._pair.precision).noise)
        effective_count = float(shares.sum() ** 2 / np.square(shares).sum())  # few, if few errors are large
        return self._overall(self.errors) / (noise * self._overall_limit() * (1 + _CHANCE / math.sqrt(effective_count)))

    def _overall_limit(self) -> float:
        """Return the largest overall error of a correct kernel, as a multiple of the noise."""
        if self._pair.may_sum_coarsely:  # The case allows running sums in 16 bits.
            return _LIMIT_FOR_OTHER_OPS * COARSE_SUM_FACTOR
        if accumulates_in(self._pair.precision) or not self._evidence.nudged:
            return _LIMIT_IF_TERMS_ARE_UNKNOWN
        return _LIMIT_FOR_OTHER_OPS if self.has_hidden_terms else _LIMIT_FOR_SUMS

    def _trusted_error(self) -> float:
        """Return the overall error of the trusted result, or that of rounding the truth once if that is larger."""
        return max(self._overall(self._trusted_errors()), _MEAN_ROUNDING_ERROR * self._pair.precision.eps)

    def _trusted_errors(self) -> Array:
        """Return the trusted result's noise at each element, or any larger error of it that the kernel has too."""
        errors: Array = np.maximum(self._trusted_noise, np.minimum(self._expected_errors, self.errors))
        return errors

    def _overall(self, errors: Array) -> float:
        """Return the mean relative error of the large elements. Small ones may be what cancellation has left."""
        shares = errors[self._is_large] / self._units[self._is_large]
        return float(shares.mean()) if shares.size else 0.0

    def _is_truth_zero(self, result: Array | None) -> bool:
        """Return whether a result is nothing but noise, because the true values are zero."""
        if result is None or not self._is_measured.any():
            return False
        return bool(np.abs(self.precise * self._is_measured).max() < self._pair.precision.eps * np.abs(result).max())

    def _find_meaningful(self, errors: Array, result: Array) -> Array:
        """Flag the errors of a result that may come from rounding.

        A function can also differ from its float64 run because it draws random numbers, reads bits, or takes a
        constant from its dtype. Such errors are about as large as the values.
        """
        if self._is_truth_zero(result):
            return np.ones(errors.shape, bool)
        limits = limits_of(self._pair.precision)
        is_meaningful: Array = errors <= np.maximum(self._meaningless_errors(), limits.typical_rtol * self._terms)
        is_mostly_meaningful = 2 * np.count_nonzero(~is_meaningful) <= np.count_nonzero(errors)
        return is_meaningful if is_mostly_meaningful else np.zeros_like(is_meaningful)

    def _recorded_noise(self) -> Array:
        """Return the noise that the recorded result shows.

        An error that the kernel shares with the recording is left out, since both may have the same fault.
        """
        recorded = self._evidence.recorded
        if recorded is None:
            return np.zeros(())
        distances = np.minimum(np.abs(recorded - self.precise), np.abs(recorded - self._tile.actual))
        errors = np.where(np.isfinite(distances) & self._is_measured, distances, 0.0)
        if self._is_truth_zero(recorded):
            return errors
        term_allowances = limits_of(self._pair.precision).typical_rtol * self._terms
        noise: Array = errors * (errors <= _MOST_RECORDED_NOISE * np.maximum(self._allowances, term_allowances))
        return noise

    def _noise_per_term(self) -> float:
        """Return the noise that terms of size 1 explain. Large terms excuse nothing if the trusted result is exact.

        A result that was computed in a far wider dtype does not count as exact, since it shows no rounding at all.
        """
        pair = self._pair
        float32 = DTYPES["float32"]
        in_accumulator = limits_of(pair.precision if accumulates_in(pair.precision) else float32).noise
        if pair.actual.size < _MANY_ELEMENTS:
            least = in_accumulator  # So few trusted values may all be nearly exact by luck.
        elif self._trusted_noise.any() or pair.is_expected_precise:  # "Precise" here means of a far wider dtype.
            least = in_accumulator / 16
        else:
            return 0.0
        # `input_dtype` is the most precise dtype among the op's float inputs.
        if pair.input_dtype.eps > pair.precision.eps and pair.input_dtype.size == 2:
            return limits_of(pair.input_dtype).noise
        # Each element counts by its error over its allowance, so that the largest values do not decide alone.
        terms = float(np.linalg.norm((self._terms / self._allowances).ravel()))
        trusted_error = float(np.linalg.norm((self._trusted_noise / self._allowances).ravel()))
        as_trusted = _TERMS_OVER_TRUSTED * trusted_error / terms if terms else 0.0
        return min(max(as_trusted, least), limits_of(pair.precision).noise)
