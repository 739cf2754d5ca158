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
UNQUESTIONED = 2  # how many times over the allowance may grow with no further evidence
LOST = 0.25  # a reference that is off by this share of a value no longer says what the value is


def mended(window: tuple[slice, ...], actual: Array, expected: Array, precise: Array, dtype: DType) -> Tile:
    """The tile, with the precise value expected where the reference overflowed and the kernel did not."""
    overflowed = ~np.isfinite(expected) & np.isfinite(actual)
    return finite_tile(window, actual, np.where(overflowed, rounded(precise, dtype), expected))


def widened(tile: Tile, precise: Array, allowed: Array, dtype: DType) -> tuple[Array, Array]:
    """The allowance given `precise`, and the part of `precise - expected` that is accepted as rounding."""
    drift = precise - tile.expected
    drift[~np.isfinite(drift) | ((tile.expected == 0) & (tile.actual == 0))] = 0
    error = np.abs(drift)
    wanted = 2 * error + DEVIATIONS * _noise(error, tile.expected, dtype)
    if _corroborated(error > allowed, tile.distance > allowed):
        reach = _reach(tile, precise, allowed, dtype)
        trusted = (error <= reach) | (np.abs(tile.actual - precise) <= error + allowed)
        wanted = np.maximum(np.minimum(wanted, reach), 2 * error + allowed)
    else:
        trusted = (error <= UNQUESTIONED * allowed) | (np.abs(tile.actual - precise) <= allowed)
        wanted = np.maximum(
            np.minimum(wanted, UNQUESTIONED * allowed), _if_closer(tile, precise, error, allowed)
        )
    return np.where(trusted, np.maximum(allowed, wanted), allowed), drift * trusted


def _if_closer(tile: Tile, precise: Array, error: Array, allowed: Array) -> Array:
    return np.where(np.abs(tile.actual - precise) <= np.maximum(error, allowed), 2 * error + allowed, 0.0)


def _noise(error: Array, expected: Array, dtype: DType) -> Array:
    """The typical error around each element, less the last rounding, which is already allowed for."""
    excess = error - np.abs(dtype.eps / 2 * expected)
    # Accurate elements must count as small errors, where `typical` would pass over zeros.
    return typical(np.where(error > 0, np.maximum(excess, error / 1024), 0.0))


def _corroborated(reference_strays: Array, kernel_strays: Array) -> bool:
    """Rounding noise moves another implementation too. If that agrees with the reference, it was not noise."""
    return bool(0 < reference_strays.sum() <= 4 * (reference_strays & kernel_strays).sum())


def _reach(tile: Tile, precise: Array, allowed: Array, dtype: DType) -> Array:
    """The most room there can be. It is unbounded if the true result is zero, and both sides are only noise."""
    if np.abs(precise).max() < dtype.eps * np.abs(tile.expected).max():
        return np.array(np.inf)
    return allowed * (LOST / limits_of(dtype).own)
