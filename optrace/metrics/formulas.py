"""The formulas of the named metrics. Those called `diff...` come from mlu-ops, Cambricon's library of kernels.

In the docstrings, `a` is the actual value, `b` the expected one, and `d = |a - b|` their distance. The code calls them
`actual`, `expected` and `distance`.

Each formula reads a *part*: the finite values of two real arrays, or the real or imaginary values of two complex ones.
A part is read one *tile* (a cache-sized box of elements) at a time. `part.pair` has the whole arrays, and the dtype at
which they are judged. Norms are divided by the largest absolute value, so that they neither overflow nor underflow.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from optrace.metrics.pair_part import PairPart, TileField
from optrace.metrics.rounding import steps_between
from optrace.metrics.tiles import Tile
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array

NOT_APPLICABLE = -1.0  # the value of diff4 or diff_kl on too few elements

# These constants come from mlu-ops.
_EPSILON = 1e-9  # added to denominators
# For each dtype's eps: the expected magnitude below which `diff3` takes the absolute error and not the relative one.
_DIFF3_ABSOLUTE_BELOW = {DTYPES["float16"].eps: 1e-4, DTYPES["float32"].eps: 1e-6}
_DIFF4_MIN_PAIRS = 100
_KL_MIN_VALUES = 1000
_KL_MIN_MAGNITUDE = 1e-10


def diff1(part: PairPart) -> float:
    """Return `sum(d) / (sum(|b|) + epsilon)`."""
    unit = max(part.max_abs["expected"], _EPSILON)
    denominator = part.max_abs["expected"] / unit * part.norm_over_max_abs("expected", 1) + _EPSILON / unit
    return part.max_abs["distance"] / unit * part.norm_over_max_abs("distance", 1) / denominator


def diff2(part: PairPart) -> float:
    """Return `sqrt(sum(d**2) / (sum(b**2) + epsilon))`."""
    unit = max(part.max_abs["expected"], _EPSILON)
    expected_norm = part.max_abs["expected"] / unit * part.norm_over_max_abs("expected", 2)
    denominator = math.hypot(expected_norm, math.sqrt(_EPSILON) / unit)
    return part.max_abs["distance"] / unit * part.norm_over_max_abs("distance", 2) / denominator


def scaled_max(part: PairPart) -> float:
    """Return `max(d)`, divided by the largest magnitude in either array."""
    if not part.max_abs["distance"]:
        return 0.0
    return part.max_abs["distance"] / max(part.max_abs["actual"], part.max_abs["expected"])


def rms(part: PairPart) -> float:
    """Return the root mean square of `d`, divided by the largest magnitude in either array."""
    if not part.max_abs["distance"]:
        return 0.0
    return scaled_max(part) * part.norm_over_max_abs("distance", 2) / math.sqrt(part.pair.actual.size)


def cosine_distance(part: PairPart) -> float:
    """Return one minus the cosine similarity. If an array is all zeros, return 0 if both are, or else 1.

    It is computed as half the squared distance between the unit vectors, which keeps its digits when it is tiny.
    """
    if not (part.max_abs["actual"] and part.max_abs["expected"]):
        return float(part.max_abs["actual"] != part.max_abs["expected"])
    actual_norm, expected_norm = part.norm_over_max_abs("actual", 2), part.norm_over_max_abs("expected", 2)
    differences = (
        part.values_over_max_abs(tile, "actual") / actual_norm
        - part.values_over_max_abs(tile, "expected") / expected_norm
        for tile in part.tiles()
    )
    return sum(float(np.square(difference).sum()) for difference in differences) / 2


def diff4(part: PairPart) -> float:
    """Return the share of the distinct unequal pairs `(a, b)` in which `a` is the smaller."""
    # Each pair is packed into one complex number, so that `np.unique` can find the distinct ones.
    unequal_pairs = [(tile.actual + 1j * tile.expected)[tile.actual != tile.expected] for tile in part.tiles()]
    distinct_pairs = np.unique(np.concatenate([np.empty(0, complex), *unequal_pairs]))
    if distinct_pairs.size < _DIFF4_MIN_PAIRS:
        return NOT_APPLICABLE
    return float(np.mean(distinct_pairs.real < distinct_pairs.imag))


def diff_kl(part: PairPart) -> float:
    """Return the symmetric Kullback-Leibler divergence of `|a|` and `|b|`. Real and imaginary values are pooled."""
    parts = [part]
    if part.pair.is_complex:
        parts = [PairPart(part.pair, {}), PairPart(part.pair, {}, is_imaginary=True)]
    if len(parts) * part.pair.actual.size < _KL_MIN_VALUES:
        return NOT_APPLICABLE
    tiles = zip(_log_probabilities(parts, "actual"), _log_probabilities(parts, "expected"), strict=True)
    return sum(float(((np.exp(log_p) - np.exp(log_q)) * (log_p - log_q)).sum()) for log_p, log_q in tiles) / 2


def _log_probabilities(parts: list[PairPart], field: TileField) -> Iterator[Array]:
    """Return, tile by tile, the logarithm of each magnitude's share of the sum of all magnitudes."""
    unit = max(_KL_MIN_MAGNITUDE, *(part.max_abs[field] for part in parts))
    scaled_total = sum(float((magnitudes / unit).sum()) for magnitudes in _kl_magnitudes(parts, field))
    log_total = math.log(unit) + math.log(scaled_total)
    return (np.log(magnitudes) - log_total for magnitudes in _kl_magnitudes(parts, field))


def _kl_magnitudes(parts: list[PairPart], field: TileField) -> Iterator[Array]:
    for part in parts:
        for tile in part.tiles():
            yield np.maximum(np.abs(getattr(tile, field)), _KL_MIN_MAGNITUDE)


def diff3(part: PairPart, tile: Tile) -> Array:
    """Return `d / (|b| + epsilon)` for each element, or just `d` where `|b|` is tiny."""
    sizes = np.abs(tile.expected)
    is_tiny = sizes < _DIFF3_ABSOLUTE_BELOW.get(part.pair.dtype.eps, 0.0)
    return np.where(is_tiny, tile.distance, tile.distance / (sizes + _EPSILON))


def ulp(part: PairPart, tile: Tile) -> Array:
    """Return the number of steps from `a` to `b` along the values of the dtype, for each element."""
    dtype = part.pair.dtype
    return steps_between(tile.actual, tile.expected, dtype) if dtype.is_float_or_complex else tile.distance


def atol(part: PairPart, tile: Tile) -> Array:
    """Return the least `atol` with which each element would pass, given the `rtol` threshold."""
    needed: Array = np.maximum(tile.distance - part.thresholds.get("rtol", 0.0) * np.abs(tile.expected), 0.0)
    return needed


def rtol(part: PairPart, tile: Tile) -> Array:
    """Return the least `rtol` with which each element would pass, given the `atol` threshold."""
    beyond_atol = tile.distance - part.thresholds.get("atol", 0.0)
    return np.where(beyond_atol > 0, beyond_atol / np.abs(tile.expected), 0.0)


# These give one number for the whole part.
AGGREGATE: dict[str, Callable[[PairPart], float]] = {
    "diff1": diff1,
    "diff2": diff2,
    "diff4": diff4,
    "diff_kl": diff_kl,
    "rms": rms,
    "scaled_max": scaled_max,
    "cosine": cosine_distance,
}

# These give one number for each element of a tile. The metric is the largest over all tiles.
ELEMENTWISE: dict[str, Callable[[PairPart, Tile], Array]] = {
    "diff3": diff3,
    "diff3_2": lambda _, tile: tile.distance,
    "exact": lambda _, tile: tile.distance,
    "ulp": ulp,
    "atol": atol,
    "rtol": rtol,
}
