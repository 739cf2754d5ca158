"""Learning how an op responds to its inputs, by running it in double precision on inputs that were changed a little.

A *nudge* multiplies each float input element by a random factor, mostly near 1. The *precise* result is the one from
float64 inputs, and a *nudged* result is the precise result of nudged inputs. Each nudge has an opposite, which changes
every element by the same amount in the other direction.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from optrace.model.elements import Array

_SEEDS = (0, 1)
_SMALL_STEP = 2.0**-17  # 64 eps of float32, so that a reference that works in float32 inside still feels it
_LARGE_STEP = 2.0**-2
_SHRUNK_SIZE = 0.5  # At this root mean square, values do not saturate a softmax or a tanh.
_LARGEST_CURVATURE = 0.01  # Slopes that differ by this share count as equal: float32 inside a reference blurs them.


class InputNudge(NamedTuple):
    """A random change of a call's float inputs, drawn from `seed`. Negating `step` gives the opposite change.

    The kind "scale" multiplies each element by `1 + step * z`, where `z` has variance 1. The kind "signs" gives each
    element a random sign. The kind "shrink" does so too, and also scales an input down if its values are large.
    The kind "common factor" multiplies every element by `1 + step`.

    Two kinds leave the inputs alone. "rounding" asks for errors in the function's intermediate values, as a correct
    kernel has in the dtype whose eps is `step`. "thresholds" asks for large errors in only those values that the
    function compares or rounds.
    """

    seed: int
    step: float
    kind: Literal["scale", "signs", "shrink", "common factor", "rounding", "thresholds"] = "scale"

    @property
    def is_simulated(self) -> bool:
        """Whether the change is to the function's intermediate values, and not to its inputs."""
        return self.kind in ("rounding", "thresholds")

    def apply(self, name: str, values: Array) -> Array:
        """Return the changed values of the input called `name`. Inputs of different names get different draws."""
        if self.is_simulated:
            return values
        if self.kind == "common factor":
            return np.asarray(values * (1 + self.step))
        generator = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        draws = generator.uniform(-(3**0.5), 3**0.5, values.shape)
        if self.kind == "scale":
            return np.asarray(values * (1 + self.step * draws))
        if not ((values.real < 0).any() and (values.real > 0).any()):
            return values  # An op may need an input, such as a variance or a mask, to keep its one sign.
        signed: Array = values * np.sign(self.step * draws)
        if self.kind == "signs":
            return signed
        size = math.sqrt(np.square(np.abs(values[np.isfinite(values)])).mean())
        return signed * min(1.0, _SHRUNK_SIZE / size)


SMALL_NUDGES = tuple(InputNudge(seed, step) for seed in _SEEDS for step in (_SMALL_STEP, -_SMALL_STEP))
LARGE_NUDGES = (InputNudge(_SEEDS[0], _LARGE_STEP), InputNudge(_SEEDS[0], -_LARGE_STEP))

NudgedResults: TypeAlias = Mapping[InputNudge, Array]


def term_sizes(precise: Array, nudged: NudgedResults) -> Array:
    """Return how far each element moves for a relative change of the inputs, given the results of `SMALL_NUDGES`.

    For a sum, that is about the root sum of squares of its terms, however much they cancel. An element gets zero if
    opposite nudges do not move it in opposite directions, as at a tie or a threshold, or if it is random.
    """
    slopes = np.zeros((len(_SEEDS), *precise.shape))
    bends = np.zeros_like(slopes)
    for seed in _SEEDS:
        up, down = nudged[InputNudge(seed, _SMALL_STEP)], nudged[InputNudge(seed, -_SMALL_STEP)]
        slopes[seed] = np.abs(up - down)
        bends[seed] = np.abs(up + down - 2 * precise)
    slope, bend = np.hypot.reduce(slopes), np.hypot.reduce(bends)
    return np.where(bend < slope / 16, slope / (2 * _SMALL_STEP * len(_SEEDS) ** 0.5), 0.0)


def distance_from_nudged(values: Array, nudged: NudgedResults) -> Array:
    """Return how far each value is from the nearest result of a small nudge, which may round the other way."""
    distances: Array = np.fmin.reduce([np.abs(values - nudged[nudge]) for nudge in SMALL_NUDGES])
    return distances


def is_sum_of_products(nudged: NudgedResults) -> bool:
    """Return whether the op only adds up inputs and products of two inputs, as a matmul or a convolution does.

    Only such an op has the same slope between two large opposite nudges as between two small ones.
    """
    if not all(nudge in nudged for nudge in LARGE_NUDGES):
        return False
    with np.errstate(all="ignore"):
        near, far = (_slope(nudged, step) for step in (_SMALL_STEP, _LARGE_STEP))
        return bool(np.abs(far - near).sum() < _LARGEST_CURVATURE * np.abs(near).sum())


def _slope(nudged: NudgedResults, step: float) -> Array:
    slope: Array = (nudged[InputNudge(_SEEDS[0], step)] - nudged[InputNudge(_SEEDS[0], -step)]) / (2 * step)
    return slope
