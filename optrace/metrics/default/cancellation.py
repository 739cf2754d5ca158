"""Room for a lone sum that cancels. It carries the rounding error of its terms, and has no neighbours to size them by.

So they are measured: nudge every input at random, and see how far the reference's precise result moves.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optrace.metrics.default.scale import LONG_LINE
from optrace.metrics.default.tolerance import limits_of, sums_in_itself
from optrace.metrics.rounding import Array
from optrace.model.dtypes import DTYPES, DType

_SEEDS = (0, 1)
_STEPS = (2.0**-8, 2.0**-20)


class Nudge(NamedTuple):
    seed: int
    step: float

    def applied(self, name: str, values: Array) -> Array:
        signs = np.random.default_rng([self.seed, zlib.crc32(name.encode())]).choice((-1, 1), values.shape)
        return np.asarray(values * (1 + self.step * signs))


NUDGES = tuple(Nudge(seed, step) for step in _STEPS for seed in _SEEDS)


def is_cancellation(actual: Array, dtype: DType, precise: Callable[[Nudge | None], Array | None]) -> bool:
    """Whether a few values are as near the precise ones as adding their terms in another order would leave them."""
    if actual.size >= LONG_LINE or dtype.kind != "float" or (exact := precise(None)) is None:
        return False
    moved = [precise(nudge) for nudge in NUDGES]
    if any(values is None or values.shape != actual.shape for values in (exact, *moved)):
        return False
    with np.errstate(all="ignore"):
        coarse, fine = (np.array(moved) - exact).reshape(2, len(_SEEDS), -1) / np.reshape(_STEPS, (2, 1, 1))
        terms = np.linalg.norm(fine, axis=0) / np.sqrt(len(_SEEDS))
        # A sum moves in proportion to the nudge. A tie, a threshold or a random number does not, and gets no room.
        terms *= np.linalg.norm(coarse - fine, axis=0) <= terms / 4
        adding = limits_of(dtype if sums_in_itself(dtype) else DTYPES["float32"]).nearby
        allowed = adding * terms + dtype.eps * np.abs(exact.ravel())
        return bool((np.abs(actual.ravel().astype(float) - exact.ravel()) <= allowed).all() and terms.any())
