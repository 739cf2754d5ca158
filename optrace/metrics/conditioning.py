"""More room for ill-conditioned ops, measured by the reference's own rounding error.

A reference may also differ from its float64 run for other reasons: it draws random numbers, reads bits, or
takes a constant from its dtype. So the larger the difference, the more evidence it needs to count.
"""

import numpy as np

from optrace.metrics.rounding import Array, rounded
from optrace.metrics.scale import typical
from optrace.metrics.tiles import Tile, finite_tile
from optrace.metrics.tolerance import limits_of
from optrace.model.dtypes import DType

DEVIATIONS = 8  # two independent errors differ by 6.5 deviations at 8 times the upper quartile of one
WORST = 3  # another implementation's worst error, in worst errors of the reference
UNQUESTIONED = 4  # how many times over the allowance may grow with no further evidence
LOST = 0.25  # a reference that is off by this share of a value no longer says what the value is


def mended(window: tuple[slice, ...], actual: Array, expected: Array, precise: Array, dtype: DType) -> Tile:
    """The tile, with the precise value expected where the reference overflowed and the kernel did not."""
    overflowed = ~np.isfinite(expected) & np.isfinite(actual)
    return finite_tile(window, actual, np.where(overflowed, rounded(precise, dtype), expected))


def widened(tile: Tile, precise: Array, allowed: Array, dtype: DType) -> tuple[Array, Array]:
    """The allowance given `precise`, and the part of `precise - expected` that is accepted as rounding."""
    drift = precise - tile.expected
    drift[~np.isfinite(drift) | ((tile.expected == 0) & (tile.actual == 0))] = 0
    error, miss = np.abs(drift), np.abs(tile.actual - precise)
    reach, usable = UNQUESTIONED * allowed, allowed * (LOST / limits_of(dtype).own)
    if corroborated := _corroborated(error > allowed, tile.distance > allowed):
        # If the true result is zero then both sides are only noise, however large beside it.
        vanishes = np.abs(precise).max() < dtype.eps * np.abs(tile.expected).max()
        reach = np.maximum(reach, np.inf if vanishes else usable)
    closer = miss <= allowed + error * (corroborated | (error <= usable))
    credible = error <= reach
    room = np.minimum(_noise(error * credible, tile.expected, allowed, dtype), reach)
    return np.maximum(room, closer * (tile.distance + allowed)), drift * (credible | closer)


def _noise(error: Array, expected: Array, allowed: Array, dtype: DType) -> Array:
    """How far apart two results with errors like these may be. The last rounding is already allowed for."""
    # An accurate element must count as a small error, where `typical` would pass over a zero.
    excess = np.maximum(error - np.abs(dtype.eps / 2 * expected), error / 1024)
    # Where only a few elements are ill-conditioned, the reference may have been lucky with any one of them.
    return np.maximum(2 * error + DEVIATIONS * typical(excess), WORST * (excess / allowed).max() * allowed)


def _corroborated(reference_strays: Array, kernel_strays: Array) -> bool:
    """Rounding noise moves another implementation too. If that agrees with the reference, it was not noise."""
    return bool(0 < reference_strays.sum() <= 4 * (reference_strays & kernel_strays).sum())
