"""Learning how an op responds to its inputs, by running it in float64 on inputs that were changed.

A *nudge* is one such change. The usual kind multiplies each float input element by a random factor near 1, and has an
opposite that changes every element by the same amount in the other direction. Other kinds change values inside the op.
A *nudged* result is the op's result with the change. The *slope* of one of its elements is how far that moves, divided
by the relative change of the inputs.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from optrace.model.elements import Array

_SEEDS = (0, 1)
_SMALL_STEP = 2.0**-17  # This is 64 eps of float32, so it changes the result even if the op uses float32 inside.
_LARGE_STEP = 2.0**-2
_SHRUNK_SIZE = 0.5  # At this root mean square, values do not saturate a softmax or a tanh.
# As a share of the change that large nudges make, this is the error that float32 inside an op leaves in a prediction.
_MAX_ERROR_OF_PREDICTION = 1e-5

_SimulatedKind: TypeAlias = Literal[
    "rounding", "products", "autocast", "thresholds", "variances", "no float32", "float32 constants"
]
NudgeKind: TypeAlias = Literal["scale", "rounded scale", "signs", "shrink", "common factor"] | _SimulatedKind


class InputNudge(NamedTuple):
    """A change to one run of an op. Its random numbers come from `seed`. Negating `step` gives the opposite change.

    These kinds change the float inputs:

    - "scale" multiplies each element by `1 + step * z`, where `z` is random with variance 1.
    - "rounded scale" does the same, and the input is then rounded to its own dtype, even for a run in float64.
    - "signs" gives each element a random sign.
    - "shrink" gives each element a random sign, and also scales an input down if its values are large.
    - "common factor" multiplies every element by `1 + step`.

    These kinds leave the inputs alone, and ask the op's framework to simulate errors inside the op:

    - "rounding" asks for the rounding errors that intermediate values have in the dtype whose eps is `step`. A
      `step` of twice that eps asks for twice those errors.
    - "products" asks for those errors in only the factors and the results of matrix products.
    - "autocast" asks for those errors in the values that the framework's autocast keeps in that dtype.
    - "thresholds" asks for large errors in only those values that the op compares or rounds.
    - "variances" asks for the fault of dividing each variance of n values by n - 1.
    - "no float32" asks for float64 even in the steps that the op makes in float32.
    - "float32 constants" asks for the error that a constant such as `1 - beta` has if `beta` is a float32.
    """

    seed: int
    step: float
    kind: NudgeKind = "scale"

    @property
    def is_simulated(self) -> bool:
        """Whether the change is to the function's intermediate values, and not to its inputs."""
        return self.kind in get_args(_SimulatedKind)

    def apply(self, name: str, values: Array) -> Array:
        """Return the changed values of the input called `name`. Each name gets its own random numbers."""
        if self.is_simulated:
            return values
        if self.kind == "common factor":
            return np.asarray(values * (1 + self.step))
        generator = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        draws = generator.uniform(-(3**0.5), 3**0.5, values.shape)
        if self.kind in ("scale", "rounded scale"):
            return np.asarray(values * (1 + self.step * draws))
        if not ((values.real < 0).any() and (values.real > 0).any()):
            return values  # An input with only one sign, such as a variance or a mask, may be invalid with the other.
        signed: Array = values * np.sign(self.step * draws)
        if self.kind == "signs":
            return signed
        size = math.sqrt(np.square(np.abs(values[np.isfinite(values)])).mean())
        return signed * (_SHRUNK_SIZE / max(_SHRUNK_SIZE, size))


SMALL_NUDGES = tuple(InputNudge(seed, step) for seed in _SEEDS for step in (_SMALL_STEP, -_SMALL_STEP))
LARGE_NUDGES = tuple(InputNudge(_SEEDS[0], step) for step in (_LARGE_STEP, -_LARGE_STEP, _LARGE_STEP / 2))

NudgedResults: TypeAlias = Mapping[InputNudge, Array]


def summand_sizes(float64_result: Array, nudged: NudgedResults) -> Array:
    """Return how large the values are that were added up to make each element, given the results of `SMALL_NUDGES`.

    That size is measured as the element's slope. For a sum, the slope is about the square root of the sum of the
    squared summands, however much they cancel. An element gets zero if opposite nudges do not move it in opposite
    directions, as at a tie, at a threshold, or in an op that draws random numbers.
    """
    slopes = np.zeros((len(_SEEDS), *float64_result.shape))
    second_differences = np.zeros_like(slopes)
    for seed in _SEEDS:
        up, down = nudged[InputNudge(seed, _SMALL_STEP)], nudged[InputNudge(seed, -_SMALL_STEP)]
        slopes[seed] = np.abs(up - down)
        second_differences[seed] = np.abs(up + down - 2 * float64_result)
    slope, second_difference = np.hypot.reduce(slopes), np.hypot.reduce(second_differences)
    return np.where(second_difference < slope / 16, slope / (2 * _SMALL_STEP * len(_SEEDS) ** 0.5), 0.0)


def distance_to_nearest_nudged_result(values: Array, nudged: NudgedResults) -> Array:
    """Return how far each of a kernel's values is from the nearest result of a small nudge.

    If the op rounds or quantises, a value that lies on a boundary goes the other way in some of those results.
    """
    distances: Array = np.fmin.reduce([np.abs(values - nudged[nudge]) for nudge in SMALL_NUDGES])
    return distances


def is_sum_of_products(float64_result: Array, nudged: NudgedResults) -> bool:
    """Return whether the op only adds up inputs and products of two inputs, as a matmul or a convolution does.

    Only such an op's result is a quadratic function of the step. So its results for no step and for two opposite steps
    predict its result for half a step.
    """
    if not all(nudge in nudged for nudge in LARGE_NUDGES):
        return False
    up, down, half_up = (nudged[nudge] for nudge in LARGE_NUDGES)
    with np.errstate(all="ignore"):
        predicted = (6 * float64_result + 3 * up - down) / 8
        is_finite = np.isfinite(float64_result)  # A mask of -Inf says nothing about the other elements.
        errors, changes = np.abs(half_up - predicted), np.abs(up - down)
        return bool(errors.sum(where=is_finite) < _MAX_ERROR_OF_PREDICTION * changes.sum(where=is_finite))
