"""More room for ill-conditioned ops, measured by the reference's own rounding error.

A reference may also differ from its float64 run for other reasons: it draws random numbers, reads bits, or
takes a constant from its dtype. So the larger the difference, the more evidence it needs to count.
"""

import numpy as np

from optrace.metrics.default.scale import typical
from optrace.metrics.default.tolerance import limits_of, sums_in_itself
from optrace.metrics.rounding import Array, rounded
from optrace.metrics.tiles import Tile, finite_tile
from optrace.model.dtypes import DType

DEVIATIONS = 8  # two independent errors differ by 6.5 deviations at 8 times the upper quartile of one
SLOPPIER = 3  # where sums run in the dtype itself, a worse order may make this much more noise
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
    usable = allowed * (LOST / limits_of(dtype).own)
    if np.abs(precise).max() < dtype.eps * np.abs(tile.expected).max():
        usable = np.array(np.inf)  # the true result is zero, so both sides are only noise
    if 2 * np.count_nonzero(error > usable) > np.count_nonzero(error):
        # Either the two runs are unrelated or the reference is useless: only the precise answer will do.
        right = miss <= allowed + LOST * error
        return right * (tile.distance + allowed), (tile.actual - tile.expected) * (right & (error > usable))
    reach, closer = UNQUESTIONED * allowed, miss <= allowed + error * (error <= usable)
    if _corroborated(error > allowed / 2, tile.distance > allowed / 2):
        reach, closer = np.maximum(reach, usable), miss <= allowed + error
    room = np.minimum(_noise(error * (error <= reach), tile.expected, allowed, dtype), reach)
    accepted = np.where(error <= reach, drift, (tile.actual - tile.expected) * closer)
    return np.maximum(room, closer * (tile.distance + allowed)), accepted


def _noise(error: Array, expected: Array, allowed: Array, dtype: DType) -> Array:
    """How far apart two results with errors like these may be. The last rounding is already allowed for."""
    # An accurate element must count as a small error, where `typical` would pass over a zero.
    excess = np.maximum(error - np.abs(dtype.eps / 2 * expected), error / 1024)
    # Where only a few elements are ill-conditioned, the reference may have been lucky with any one of them.
    spread = np.maximum(DEVIATIONS * typical(excess), WORST * (excess / allowed).max() * allowed)
    noise: Array = 2 * error + spread * (SLOPPIER if sums_in_itself(dtype) else 1)
    return noise


def _corroborated(reference_strays: Array, kernel_strays: Array) -> bool:
    """Rounding noise moves other implementations too. What they all agree on is not noise."""
    return bool(0 < reference_strays.sum() <= 4 * (reference_strays & kernel_strays).sum())
