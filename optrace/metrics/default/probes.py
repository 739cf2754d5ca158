"""Probes: further runs of an op on changed inputs, which show the values that cancel inside it.

An `InputNudge` is one random change of the inputs, and has an opposite. An element may be small because its inputs are
small. Or it may be small because larger values cancelled, as in a saturated softmax, and then it has their rounding
error. In the second case it grows when the inputs get other signs or shrink, and in the first it does not.

The probed function is the reference in float64. If there is none, it is the kernel itself.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from optrace.metrics.default.nudges import InputNudge, NudgedResults
from optrace.metrics.tiles import Window
from optrace.model.dtypes import DType
from optrace.model.elements import Array

# A nudge has a seed, a relative step, and a kind. The default kind scales each element by a random factor near 1.
UNCHANGED = InputNudge(0, 0.0)
_OTHER_SIGNS = (InputNudge(0, 1, "signs"), InputNudge(0, -1, "signs"))
_SHRUNK = (InputNudge(0, 1, "shrink"), InputNudge(0, -1, "shrink"))
_SEEDS = (0, 1)
_RANDOM_SIGNS_FROM = 1 / 4  # Half of all random signs differ between two runs.


def probe_nudges(precision: DType) -> tuple[InputNudge, ...]:
    """Return the changes of the inputs with which an op of this precision is probed."""
    step = _step_for(precision)
    steps = (InputNudge(seed, signed_step) for seed in _SEEDS for signed_step in (step, -step))
    return (UNCHANGED, *steps, *_OTHER_SIGNS, *_SHRUNK)


def _step_for(precision: DType) -> float:
    """Return a relative step that is far larger than rounding, while its square is as small as rounding."""
    return math.sqrt(precision.eps) / 2


@dataclass(frozen=True)
class ProbeOutputs:
    """One output of the probed function, for each of `probe_nudges(precision)`."""

    results: NudgedResults  # the output for each nudge
    precision: DType

    def read(self, window: Window, as_type: type[np.inexact]) -> Self:
        """Return the part of each result that the slices in `window` select, with zeros in place of NaN and Inf."""
        parts = {nudge: np.atleast_1d(values)[window].astype(as_type) for nudge, values in self.results.items()}
        finite_parts = {nudge: np.where(np.isfinite(part), part, 0) for nudge, part in parts.items()}
        return type(self)(finite_parts, self.precision)

    @property
    def step(self) -> float:
        """The relative size of the two opposite changes of the inputs from which slopes and bends are measured."""
        return _step_for(self.precision)

    def slopes(self) -> Array:
        """Return how far each element moves for a relative change of the inputs."""
        return _root_mean_square([up - down for up, down in self._opposite_steps()]) / (2 * self.step)

    def bends(self) -> Array:
        """Return how far each element is from moving in a straight line. That shows noise, and crossed thresholds."""
        unchanged = self.results[UNCHANGED]
        bends: Array = np.maximum.reduce([np.abs(up + down - 2 * unchanged) for up, down in self._opposite_steps()])
        return bends

    def changes_wholly(self) -> bool:
        """Return whether the result becomes another one when the inputs change a little, as pure noise does."""
        unchanged = self.results[UNCHANGED]
        if unchanged.any():
            return bool(np.linalg.norm(self.bends()) > np.linalg.norm(unchanged))
        # Noise that is too small for the dtype becomes zeros with random signs. Zeros that were filled in keep theirs.
        up, down = self._opposite_steps()[0]
        has_other_sign = np.signbit(up.real) != np.signbit(down.real)
        return bool(has_other_sign.mean() > _RANDOM_SIGNS_FROM)

    def sizes_with_other_signs(self) -> Array:
        """Return how large each element is when the inputs' elements get random signs."""
        return _root_mean_square([self.results[nudge] for nudge in _OTHER_SIGNS])

    def sizes_with_shrunk_inputs(self) -> Array:
        """Return how large each element is when the inputs get random signs, and large ones are scaled down."""
        return _root_mean_square([self.results[nudge] for nudge in _SHRUNK])

    def _opposite_steps(self) -> list[tuple[Array, Array]]:
        """Return pairs of results: one for a small change of the inputs, and one for the opposite change."""
        return [
            (self.results[InputNudge(seed, self.step)], self.results[InputNudge(seed, -self.step)]) for seed in _SEEDS
        ]


def _root_mean_square(arrays: list[Array]) -> Array:
    sizes: Array = np.hypot.reduce(np.abs(arrays)) / math.sqrt(len(arrays))
    return sizes
