"""Measuring a kernel's errors against those of simulated correct kernels, in one tile (a cache-sized box of elements).

A *simulated* result is the reference's from float64 inputs, with a random rounding error added to every intermediate
value. The *truth* is that result with no such errors, and an *error* is a difference from the truth. An element's
*spread* is the root mean square of its errors in the simulated results. Its *allowance* is the error that it may have
if nothing is known but the expected values.

The *overall error* of a result is the norm of its errors, each divided by its element's allowance or spread. So neither
the largest nor the noisiest elements decide alone. Elements that no simulated result moves are left out.
`fit_bias(a, b)` is the factor for which `factor * a` is nearest to `b`.
"""

import math

import numpy as np

from optrace.metrics.default.bias import fit_bias
from optrace.metrics.default.simulation.runs import Simulation
from optrace.model.elements import Array

_LARGEST_ERROR = 14  # in spreads; it is this high because eight runs give only a rough spread
_USUAL_ERROR = 0.6  # in spreads: the upper quartile of the errors of a kernel that rounds a quarter of its steps
_LARGEST_BY_CHANCE = 4  # times the root mean square of a measure over the simulated results
_CHANCE = 2  # The overall error of n elements may exceed its limit by this share, divided by the root of n.

# These are multiples of an overall error. Kernels with the reference's formula reach 1.1 times the simulated one.
_TIMES_SIMULATED = 1.5
_TIMES_SIMULATED_IF_STEEP = 4  # Flash attention's backward pass on large scores reaches 3 times the simulated error.
_TIMES_TRUSTED = 1.5
_TIMES_ONE_ROUNDING = 6  # A kernel may use another formula, which has more steps and in which some terms cancel.

_ONE_ROUNDING = 0.21  # in eps: the root mean square of the relative error that one rounding makes
_SEVERAL_ROUNDINGS_FROM = 1.2  # times the error of one rounding
_WRONG_SCALE_FROM = 1.4  # A wrong scale explains this many times as much of the errors as it leaves.
_FEWEST_TO_SHOW_A_SCALE = 32  # elements
_ROUNDED_CONSTANT = 0.55  # in eps: rounding a constant changes it by less than this


class SimulatedNoise:
    """The errors of the kernel's `actual` values and of the simulated ones. All arrays have been cut to the tile.

    `eps` is the distance from 1 to the next value of the result's dtype. `simulation` has the simulated `results`, and
    the `slopes`: how far each element moves when all inputs grow by the same share.
    """

    def __init__(self, actual: Array, truth: Array, simulation: Simulation, allowances: Array, eps: float) -> None:
        self._truth = truth
        self._errors = actual - truth
        self._simulated_errors = _finite(np.array(simulation.results) - truth)
        self._slopes = _finite(simulation.slopes)
        self._has_thresholds = simulation.has_thresholds
        self._eps = eps
        self._spreads = np.sqrt(np.square(np.abs(self._simulated_errors)).mean(0))
        self._weights = (self._spreads > 0) / np.maximum(allowances, self._spreads)
        self._overall_errors = [self._overall(errors) for errors in self._simulated_errors]
        self._one_rounding = self._overall(_ONE_ROUNDING * eps * truth)
        self._chance = 1 + _CHANCE / math.sqrt(max(1, int(np.count_nonzero(self._spreads))))

    def _shows_intermediate_values(self) -> bool:
        """Return whether more than the result was rounded. That is not so in an op that cannot be split into steps."""
        return float(np.mean(self._overall_errors)) > _SEVERAL_ROUNDINGS_FROM * self._one_rounding

    def explains_errors(self) -> bool:
        """Return whether the kernel's overall error is about that of the simulated results, or less."""
        return self._overall(self._errors) <= _TIMES_SIMULATED * max(self._overall_errors) * self._chance

    def explains_bias(self, bias: float) -> bool:
        """Return whether the elements of a simulated result have about as large a relative error in common."""
        truth = self._truth * self._weights
        biases = [fit_bias(truth, errors * self._weights) for errors in self._simulated_errors]
        return abs(bias) <= _by_chance(biases)

    def room(self) -> Array:
        """Return the error that each element may have.

        Rounding leaves errors everywhere. So a kernel that is accurate at most of the noisy elements gets less room.
        """
        is_noisy = _LARGEST_ERROR * self._spreads * self._weights > 1
        if not is_noisy.any() or not self.explains_errors():
            return np.zeros(())
        usual_error = float(np.quantile(np.abs(self._errors[is_noisy]) / self._spreads[is_noisy], 0.75))
        room: Array = _LARGEST_ERROR * min(1.0, usual_error / _USUAL_ERROR) * self._spreads
        return room

    def is_far_noisier(self, trusted_errors: Array, has_jumps: bool) -> bool:
        """Return whether the kernel's overall error is far above that of one rounding, and of the trusted result.

        `trusted_errors` are those of the recording, or of the reference in 16 bits. `has_jumps` says that small changes
        of the inputs make the result jump, or move very steeply.
        """
        # A few simulated results do not show how much error an op can have if rounding may cross a threshold in it.
        if not self._shows_intermediate_values() or (has_jumps and self._has_thresholds):
            return False
        limit = max(_TIMES_TRUSTED * self._overall(trusted_errors), _TIMES_ONE_ROUNDING * self._one_rounding)
        if has_jumps:
            limit = max(limit, _TIMES_SIMULATED_IF_STEEP * max(self._overall_errors))
        return self._overall(self._errors) > limit * self._chance

    def fits_a_wrong_scale(self) -> bool:
        """Return whether the errors are those of a wrong factor inside the op, such as the scale of attention's scores.

        Where the op is steep, such errors are no larger than those of rounding. But they all point the same way.
        """
        if np.count_nonzero(self._weights) < _FEWEST_TO_SHOW_A_SCALE:
            return False
        truth, errors = self._truth * self._weights, self._errors * self._weights
        slopes = self._slopes * self._weights
        slopes = slopes - fit_bias(truth, slopes) * truth  # A factor on the whole result has a test of its own.
        by_chance = _by_chance([_alignment(slopes, simulated * self._weights) for simulated in self._simulated_errors])
        if not _alignment(slopes, errors) > max(_WRONG_SCALE_FROM, by_chance):  # It is NaN if there are no errors.
            return False
        # A constant that was rounded to the dtype is no fault, whether it scales an input or a part of the result.
        most_by_a_constant = _ROUNDED_CONSTANT * self._eps
        change_of_result = abs(np.vdot(slopes, errors)) / np.abs(slopes * truth).sum()
        return bool(min(abs(fit_bias(slopes, errors)), change_of_result) > most_by_a_constant)

    def _overall(self, errors: Array) -> float:
        return float(np.linalg.norm((errors * self._weights).ravel()))


def _by_chance(simulated_measures: list[float]) -> float:
    """Return the largest value that a measure of the errors has in a correct kernel, given its simulated values."""
    return _LARGEST_BY_CHANCE * math.sqrt(np.square(simulated_measures).mean())


def _alignment(direction: Array, errors: Array) -> float:
    """Return the norm of the part of the errors that lies along the direction, divided by the norm of the rest."""
    along = fit_bias(direction, errors) * direction
    return float(np.linalg.norm(along.ravel()) / np.linalg.norm((errors - along).ravel()))


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)
