"""Jitters: small random moves of a call's inputs, which show the gradients at points very near the recorded one.

A jitter moves only the inputs that it names, and may move zeros too. A case's `source` is the object from which its
values are read.
"""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optrace.model.elements import Array
from optrace.model.record import Tensor
from optrace.store.case import Case

# This is 8 eps of float32, so even a reference that works in float32 does not round the step away.
TINY_STEP = 2.0**-20
NEAR_POINT_FRACTION = 0.25  # how far the third point of a `JitterLine` is, as a fraction of one step
_DIRECTION_COUNT = 8


class Jitter(NamedTuple):
    """A move of each element of the named inputs by `step * z` times its size. Each `z` is a normal draw by `seed`."""

    inputs: tuple[str, ...]
    seed: int
    step: float

    def apply(self, name: str, values: Array) -> Array:
        """Return the moved values of an input.

        Zeros move only for a step up to `TINY_STEP`. A larger step imitates rounding, which never changes a zero.
        """
        generator = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        moves = self.step * generator.standard_normal(values.shape)
        if abs(self.step) > TINY_STEP:
            return np.asarray(values * (1 + moves))
        sizes = np.abs(values[np.isfinite(values) & (values != 0)])
        size_of_zero = float(np.median(sizes)) if sizes.size else 1.0
        return np.where(values == 0, moves * size_of_zero, values * (1 + moves))


class JitterLine(NamedTuple):
    """Three jitters in one direction: a step forward, a step back, and `NEAR_POINT_FRACTION` of a step forward."""

    forward: Jitter
    back: Jitter
    near: Jitter


def jitter_lines(inputs: tuple[str, ...], step: float) -> list[JitterLine]:
    """Return lines in several directions, with steps of this size."""
    return [
        JitterLine(
            Jitter(inputs, seed, step), Jitter(inputs, seed, -step), Jitter(inputs, seed, NEAR_POINT_FRACTION * step)
        )
        for seed in range(_DIRECTION_COUNT)
    ]


def with_jitter(case: Case, jitter: Jitter) -> Case:
    """Return the case with its inputs moved. They must be in float64, or the move would be rounded away."""
    return replace(case, source=_JitteredValues(case, jitter))


@dataclass(frozen=True)
class _JitteredValues:
    """The source of a case's values, which moves them when they are read."""

    case: Case
    jitter: Jitter

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array:
        values = self.case.read_input(name)
        return self.jitter.apply(name, values) if name in self.jitter.inputs else values
