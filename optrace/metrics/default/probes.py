"""Probes: further runs of an op on changed inputs, which show the values that cancel inside it.

An element may be small because its inputs are small. Or it may be small because larger values cancelled, as in a
saturated softmax, and then it has their rounding error. When the inputs get random signs or are scaled down, the
element grows only in the second case.

The probed function is the reference implementation in float64 or, if there is no reference, the kernel itself. A
*nudge* (`InputNudge`) describes how the inputs of one run are changed. `compute_precision` is the result's dtype, or a
less precise dtype in which the op may be computed.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from optrace.metrics.default.nudges import InputNudge, NudgedResults
from optrace.metrics.tiles import TileSlices
from optrace.model.dtypes import DType
from optrace.model.elements import Array

# A nudge of the default kind multiplies each element by a random factor that is about `step` away from 1.
# Negating `step` gives the opposite change.
UNCHANGED_INPUTS = InputNudge(seed=0, step=0.0)
_RANDOM_SIGNS = (InputNudge(seed=0, step=1, kind="signs"), InputNudge(seed=0, step=-1, kind="signs"))
_SHRUNK = (InputNudge(seed=0, step=1, kind="shrink"), InputNudge(seed=0, step=-1, kind="shrink"))
_SEEDS = (0, 1)
_MIN_SHARE_OF_CHANGED_SIGNS = 1 / 4  # If signs are random, half of them differ between two runs.


def probe_nudges(compute_precision: DType) -> tuple[InputNudge, ...]:
    """Return the changes of the inputs with which an op of this precision is probed."""
    steps = (nudge for seed in _SEEDS for nudge in opposite_nudges(compute_precision, seed))
    return (UNCHANGED_INPUTS, *steps, *_RANDOM_SIGNS, *_SHRUNK)


def opposite_nudges(compute_precision: DType, seed: int = _SEEDS[0]) -> tuple[InputNudge, InputNudge]:
    """Return two of the `probe_nudges`: a small random change of the inputs, and the opposite change."""
    step = _step_for(compute_precision)
    return InputNudge(seed, step), InputNudge(seed, -step)


def _step_for(compute_precision: DType) -> float:
    """Return a relative step that is far larger than a rounding error, but whose square is about that error's size."""
    return math.sqrt(compute_precision.eps) / 2


@dataclass(frozen=True)
class ProbeOutputs:
    """One output of the probed function, for each of `probe_nudges(compute_precision)`."""

    results: NudgedResults  # the output for each nudge
    compute_precision: DType

    def read(self, slices: TileSlices, as_type: type[np.inexact]) -> Self:
        """Return the part of each result that `slices` selects, with zeros in place of NaN and Inf."""
        parts = {nudge: np.atleast_1d(values)[slices].astype(as_type) for nudge, values in self.results.items()}
        finite_parts = {nudge: np.where(np.isfinite(part), part, 0) for nudge, part in parts.items()}
        return type(self)(finite_parts, self.compute_precision)

    @property
    def step(self) -> float:
        """The relative size of the two opposite changes of the inputs that give slopes and second differences."""
        return _step_for(self.compute_precision)

    def slopes(self) -> Array:
        """Return how far each element moves for a relative change of the inputs."""
        return _root_mean_square([up - down for up, down in self._results_of_opposite_steps()]) / (2 * self.step)

    def second_differences(self) -> Array:
        """Return `|f(x + h) + f(x - h) - 2 f(x)|` for each element. Noise and crossed thresholds make it large."""
        unchanged = self.results[UNCHANGED_INPUTS]
        for_each_seed = [np.abs(up + down - 2 * unchanged) for up, down in self._results_of_opposite_steps()]
        largest: Array = np.maximum.reduce(for_each_seed)
        return largest

    def changes_from_rounded_inputs(self) -> Array:
        """Return about how far each element would move if each input changed by a share of one eps."""
        eps = self.compute_precision.eps
        # The number of jumps is proportional to the change of the inputs, and their norm to the square root of that.
        jumps = self.second_differences() * math.sqrt(eps / self.step)
        changes: Array = np.hypot(self.slopes() * eps, jumps)
        return changes

    def changes_completely(self) -> bool:
        """Return whether slightly changed inputs give an unrelated result, as for an output that is only noise."""
        unchanged = self.results[UNCHANGED_INPUTS]
        if unchanged.any():
            return bool(np.linalg.norm(self.second_differences()) > np.linalg.norm(unchanged))
        # Noise that is too small for the dtype becomes zeros with random signs. A constant zero keeps its sign.
        up, down = self._results_of_opposite_steps()[0]
        has_other_sign = np.signbit(up.real) != np.signbit(down.real)
        return bool(has_other_sign.mean() > _MIN_SHARE_OF_CHANGED_SIGNS)

    def sizes_with_random_signs(self) -> Array:
        """Return how large each element is when the inputs' elements get random signs."""
        return _root_mean_square([self.results[nudge] for nudge in _RANDOM_SIGNS])

    def sizes_with_shrunk_inputs(self) -> Array:
        """Return how large each element is when the inputs get random signs, and large ones are scaled down."""
        return _root_mean_square([self.results[nudge] for nudge in _SHRUNK])

    def _results_of_opposite_steps(self) -> list[tuple[Array, Array]]:
        """Return pairs of results: one for a small change of the inputs, and one for the opposite change."""
        nudges = (opposite_nudges(self.compute_precision, seed) for seed in _SEEDS)
        return [(self.results[up], self.results[down]) for up, down in nudges]


def _root_mean_square(arrays: list[Array]) -> Array:
    sizes: Array = np.hypot.reduce(np.abs(arrays)) / math.sqrt(len(arrays))
    return sizes
