"""Measuring a kernel's errors against those of simulated correct kernels, in one tile (a cache-sized box of elements).

The *truth* is the reference implementation's result from float64 inputs, and an *error* is a difference from it. A
*simulated* result is computed in the same way, but with a random rounding error added to every intermediate value.
"""

import math

import numpy as np

from optrace.metrics.default.bias import least_squares_factor
from optrace.metrics.default.simulation.runs import Simulation
from optrace.model.elements import Array

# The unit of these two is the root mean square (RMS) of an element's errors in the simulated results.
_MAX_ERROR = 14  # It is this high because eight runs give only a rough RMS.
_USUAL_ERROR = 0.6  # the upper quartile of the errors of a kernel that rounds a quarter of its intermediate values

# A measure of the errors, such as their common factor, may by chance be this many times its RMS in simulated results.
_MAX_BY_CHANCE = 4
_CHANCE_MARGIN = 2  # The error norm of n elements may exceed its limit by this share, divided by the square root of n.

# These limit the norm of the kernel's errors, as multiples of the error norms of other results. A correct kernel with
# the reference's formula reaches 1.1 times the simulated norm. An op is *steep* if small changes of its inputs move its
# result very far. A *trusted* result is one that is known to be correct.
_TIMES_SIMULATED = 1.5
_TIMES_SIMULATED_IF_STEEP = 4  # Flash attention's backward pass on large scores reaches 3 times the simulated error.
_TIMES_TRUSTED = 1.5
_TIMES_ONE_ROUNDING = 6  # A kernel may use another formula, which has more steps and in which some values cancel.

_ONE_ROUNDING = 0.21  # in eps: the root mean square of the relative error that one rounding makes
_MIN_ERROR_OF_SEVERAL_ROUNDINGS = 1.2  # times the error of one rounding
# A wrong scale (a wrong factor inside the op) must explain this many times as much error as it leaves unexplained.
_MIN_ALIGNMENT_OF_WRONG_SCALE = 1.4
_FEWEST_TO_SHOW_A_SCALE = 32  # elements
_ROUNDED_CONSTANT = 0.55  # in eps: rounding a constant changes it by less than this


class SimulatedNoise:
    """The errors of the kernel's `actual` values and of the simulated results. All arrays have been cut to the tile.

    `allowed_errors` has the ordinary limit of each element. `eps` is that of the result's dtype. `simulation` has the
    simulated `results`, and the `slopes`: how far each element moves when all inputs grow by the same share.
    """

    def __init__(self, actual: Array, truth: Array, simulation: Simulation, allowed_errors: Array, eps: float) -> None:
        self._truth = truth
        self._errors = actual - truth
        self._simulated_errors = _with_nan_and_inf_zeroed(np.array(simulation.results) - truth)
        self._slopes = _with_nan_and_inf_zeroed(simulation.slopes)
        self._has_thresholds = simulation.has_thresholds
        self._eps = eps
        self._simulated_rms = np.sqrt(np.square(np.abs(self._simulated_errors)).mean(0))
        # With these weights, neither the largest nor the noisiest elements decide alone. Elements that no simulated
        # result changes are left out.
        self._weights = (self._simulated_rms > 0) / np.maximum(allowed_errors, self._simulated_rms)
        self._simulated_norms = [self._weighted_norm(errors) for errors in self._simulated_errors]
        self._norm_of_one_rounding = self._weighted_norm(_ONE_ROUNDING * eps * truth)
        self._chance_factor = 1 + _CHANCE_MARGIN / math.sqrt(max(1, int(np.count_nonzero(self._simulated_rms))))

    def _were_intermediate_values_rounded(self) -> bool:
        """Return whether the simulation rounded more than the result. It can do so only if the op has several steps."""
        return float(np.mean(self._simulated_norms)) > _MIN_ERROR_OF_SEVERAL_ROUNDINGS * self._norm_of_one_rounding

    def explains_errors(self) -> bool:
        """Return whether the norm of the kernel's errors is about that of the simulated errors, or less."""
        return self._weighted_norm(self._errors) <= _TIMES_SIMULATED * max(self._simulated_norms) * self._chance_factor

    def explains_bias(self, bias: float) -> bool:
        """Return whether simulated results have a common relative error about as large as `bias`."""
        truth = self._truth * self._weights
        biases = [least_squares_factor(truth, errors * self._weights) for errors in self._simulated_errors]
        return abs(bias) <= _max_by_chance(biases)

    def explainable_errors(self) -> Array:
        """Return the largest error that rounding can explain at each element.

        Rounding leaves errors at all elements that are noisy in the simulation. If a kernel is accurate at the majority
        of those elements, rounding is not the cause of its few large errors, so it gets lower limits.
        """
        is_noisy = _MAX_ERROR * self._simulated_rms * self._weights > 1
        if not is_noisy.any() or not self.explains_errors():
            return np.zeros(())
        usual_error = float(np.quantile(np.abs(self._errors[is_noisy]) / self._simulated_rms[is_noisy], 0.75))
        explainable_errors: Array = _MAX_ERROR * min(1.0, usual_error / _USUAL_ERROR) * self._simulated_rms
        return explainable_errors

    def is_far_noisier(self, trusted_errors: Array, is_steep_or_jumps: bool) -> bool:
        """Return whether the kernel's errors are far larger than both those of one rounding and `trusted_errors`.

        `trusted_errors` are those of the recorded result, or of the reference in 16 bits. `is_steep_or_jumps` says
        that small changes of the inputs make the result jump, or move very steeply.
        """
        # If rounding may cross a threshold in the op, as at a ReLU, a few runs do not show how large its errors can be.
        if not self._were_intermediate_values_rounded() or (is_steep_or_jumps and self._has_thresholds):
            return False
        by_trusted = _TIMES_TRUSTED * self._weighted_norm(trusted_errors)
        limit = max(by_trusted, _TIMES_ONE_ROUNDING * self._norm_of_one_rounding)
        if is_steep_or_jumps:
            limit = max(limit, _TIMES_SIMULATED_IF_STEEP * max(self._simulated_norms))
        return self._weighted_norm(self._errors) > limit * self._chance_factor

    def shows_wrong_inner_scale(self) -> bool:
        """Return whether the errors are those of a wrong factor inside the op, such as the scale of attention's scores.

        Where the op is steep, such errors are no larger than those of rounding. But they are proportional to
        the slopes, and rounding errors are not.
        """
        if np.count_nonzero(self._weights) < _FEWEST_TO_SHOW_A_SCALE:
            return False
        truth, errors = self._truth * self._weights, self._errors * self._weights
        slopes = self._slopes * self._weights
        # A factor on the whole result is not a factor inside the op, so the slopes' part along the truth is removed.
        slopes = slopes - least_squares_factor(truth, slopes) * truth
        simulated_alignments = [_alignment(slopes, simulated * self._weights) for simulated in self._simulated_errors]
        by_chance = _max_by_chance(simulated_alignments)
        # The alignment is NaN if there are no errors.
        if not _alignment(slopes, errors) > max(_MIN_ALIGNMENT_OF_WRONG_SCALE, by_chance):
            return False
        # A constant that was rounded to the dtype is no fault, whether it scales an input or a part of the result.
        max_by_a_constant = _ROUNDED_CONSTANT * self._eps
        change_of_result = abs(np.vdot(slopes, errors)) / np.abs(slopes * truth).sum()
        return bool(min(abs(least_squares_factor(slopes, errors)), change_of_result) > max_by_a_constant)

    def _weighted_norm(self, errors: Array) -> float:
        return float(np.linalg.norm((errors * self._weights).ravel()))


def _max_by_chance(simulated_measures: list[float]) -> float:
    """Return the largest value that a measure of the errors has in a correct kernel, given its simulated values."""
    return _MAX_BY_CHANCE * math.sqrt(np.square(simulated_measures).mean())


def _alignment(direction: Array, errors: Array) -> float:
    """Return the norm of the part of the errors that lies along the direction, divided by the norm of the rest."""
    along = least_squares_factor(direction, errors) * direction
    return float(np.linalg.norm(along.ravel()) / np.linalg.norm((errors - along).ravel()))


def _with_nan_and_inf_zeroed(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)
