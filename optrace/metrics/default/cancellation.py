"""Accepting the rounding error of a sum that cancels, in a result of only a few elements, such as a loss.

A sum that cancels to nearly zero still has the rounding error of its terms. A small result has no other elements that
show how large those terms were, so their size is measured. Every input is *nudged*, which means changed by a tiny
random factor. The distance that the *precise* result (the reference's from float64 inputs) then moves gives the size.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optrace.metrics.default.scale import LONG_LINE_LENGTH
from optrace.metrics.default.tolerance import accumulates_in, limits_of
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_SEEDS = (0, 1)
_STEPS = (2.0**-8, 2.0**-20)  # a large and a small one, to see whether the result moves in proportion


class Nudge(NamedTuple):
    """A change of every input element by the factor `1 + step` or `1 - step`, chosen at random from `seed`."""

    seed: int
    step: float

    def apply(self, name: str, values: Array) -> Array:
        """Return the nudged values of the input called `name`. Inputs of different names get different signs."""
        generator = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        signs = generator.choice((-1, 1), values.shape)
        return np.asarray(values * (1 + self.step * signs))


NUDGES = tuple(Nudge(seed, step) for step in _STEPS for seed in _SEEDS)


def is_cancellation(actual: Array, dtype: DType, precise_result: Callable[[Nudge | None], Array | None]) -> bool:
    """Return whether adding the terms in another order explains how far a small result is from the precise one.

    `precise_result` runs the reference on float64 inputs, with a nudge or without. It returns None if it cannot.
    """
    if actual.size >= LONG_LINE_LENGTH or dtype.kind != "float":
        return False
    precise = precise_result(None)
    if precise is None:
        return False
    nudged = [precise_result(nudge) for nudge in NUDGES]
    if any(result is None or result.shape != actual.shape for result in (precise, *nudged)):
        return False
    accumulator = dtype if accumulates_in(dtype) else DTYPES["float32"]
    with np.errstate(all="ignore"):
        term_sizes = _term_sizes(np.array(nudged) - precise)
        allowances = limits_of(accumulator).typical_rtol * term_sizes + dtype.eps * np.abs(precise.ravel())
        errors = np.abs(actual.ravel().astype(float) - precise.ravel())
        return bool((errors <= allowances).all() and term_sizes.any())


def _term_sizes(movements: Array) -> Array:
    """Return the root sum of squares of each element's terms, or zero for an element that is not a sum.

    `movements` has, for each of `NUDGES`, how far the precise result moved.
    """
    per_unit_step = movements.reshape(len(_STEPS), len(_SEEDS), -1) / np.reshape(_STEPS, (len(_STEPS), 1, 1))
    under_large_step, under_small_step = per_unit_step
    sizes = np.linalg.norm(under_small_step, axis=0) / np.sqrt(len(_SEEDS))
    # A sum moves in proportion to the nudge. A tie, a threshold or a random number does not.
    moves_in_proportion = np.linalg.norm(under_large_step - under_small_step, axis=0) <= sizes / 4
    sizes *= moves_in_proportion
    return np.asarray(sizes)
