"""The named metrics. Each reads the finite values of a real array, or of one part of a complex one."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Literal

import numpy as np

from optrace.metrics.rounding import Array, steps_between
from optrace.metrics.tiles import ArrayPair, Tile
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES

Field = Literal["actual", "expected", "distance"]

EPSILON = 1e-9  # mlu-ops adds this to its denominators
NOT_APPLICABLE = -1.0
_DIFF3_ABSOLUTE_BELOW = {DTYPES["float16"].eps: 1e-4, DTYPES["float32"].eps: 1e-6}


class Part:
    """The real or the imaginary values of a pair, with the thresholds that apply to them."""

    def __init__(self, pair: ArrayPair, thresholds: Criteria, imaginary: bool = False) -> None:
        self.pair, self.thresholds, self.imaginary = pair, thresholds, imaginary

    def __iter__(self) -> Iterator[Tile]:
        return iter(self._few) if self.pair.actual.size <= 2**12 else map(self.of, self.pair.tiles())

    @cached_property
    def _few(self) -> list[Tile]:
        return [self.of(tile) for tile in self.pair.tiles()]

    def of(self, tile: Tile) -> Tile:
        if not self.pair.complex:
            return tile
        take = np.imag if self.imaginary else np.real
        actual, expected = take(tile.actual), take(tile.expected)
        return tile._replace(actual=actual, expected=expected, distance=np.abs(actual - expected))

    @cached_property
    def peak(self) -> dict[Field, float]:
        """The largest magnitudes. Sums are taken in these units, so that they neither overflow nor vanish."""
        peaks = np.zeros(3)
        for tile in self:
            found = [np.abs(tile.actual).max(), np.abs(tile.expected).max(), tile.distance.max()]
            peaks = np.maximum(peaks, found)
        return {"actual": float(peaks[0]), "expected": float(peaks[1]), "distance": float(peaks[2])}

    def scaled(self, tile: Tile, field: Field) -> Array:
        values: Array = getattr(tile, field) / (self.peak[field] or 1.0)
        return values

    def norm(self, field: Field, order: int) -> float:
        """The 1-norm or 2-norm of a field, in units of its peak."""
        total = sum(float((np.abs(self.scaled(tile, field)) ** order).sum()) for tile in self)
        return math.sqrt(total) if order == 2 else total


def diff1(part: Part) -> float:
    unit = max(part.peak["expected"], EPSILON)
    baseline = part.peak["expected"] / unit * part.norm("expected", 1) + EPSILON / unit
    return part.peak["distance"] / unit * part.norm("distance", 1) / baseline


def diff2(part: Part) -> float:
    unit = max(part.peak["expected"], EPSILON)
    baseline = math.hypot(part.peak["expected"] / unit * part.norm("expected", 2), math.sqrt(EPSILON) / unit)
    return part.peak["distance"] / unit * part.norm("distance", 2) / baseline


def scaled_max(part: Part) -> float:
    return part.peak["distance"] and part.peak["distance"] / max(part.peak["actual"], part.peak["expected"])


def rms(part: Part) -> float:
    return part.peak["distance"] and scaled_max(part) * part.norm("distance", 2) / math.sqrt(part.pair.actual.size)


def cosine_distance(part: Part) -> float:
    """One minus the cosine, as half the squared distance between unit vectors, which does not cancel."""
    if not (part.peak["actual"] and part.peak["expected"]):
        return float(part.peak["actual"] != part.peak["expected"])
    ours, theirs = part.norm("actual", 2), part.norm("expected", 2)
    gaps = (part.scaled(tile, "actual") / ours - part.scaled(tile, "expected") / theirs for tile in part)
    return sum(float(np.square(gap).sum()) for gap in gaps) / 2


def diff4(part: Part) -> float:
    """The share of distinct unequal pairs in which the actual value is the smaller."""
    unequal = [(tile.actual + 1j * tile.expected)[tile.actual != tile.expected] for tile in part]
    pairs = np.unique(np.concatenate([np.empty(0, complex), *unequal]))
    return float(np.mean(pairs.real < pairs.imag)) if pairs.size >= 100 else NOT_APPLICABLE


def diff_kl(part: Part) -> float:
    """The symmetric divergence between the magnitudes. The parts of complex values are pooled."""
    parts = [Part(part.pair, {}, imaginary) for imaginary in (False, True)] if part.pair.complex else [part]
    if len(parts) * part.pair.actual.size < 1000:
        return NOT_APPLICABLE
    shares = zip(_log_shares(parts, "actual"), _log_shares(parts, "expected"), strict=True)
    return sum(float(((np.exp(p) - np.exp(q)) * (p - q)).sum()) for p, q in shares) / 2


def _log_shares(parts: list[Part], field: Field) -> Iterator[Array]:
    def weights() -> Iterator[Array]:
        return (np.maximum(np.abs(getattr(tile, field)), 1e-10) for part in parts for tile in part)

    unit = max(1e-10, *(part.peak[field] for part in parts))
    log_total = math.log(unit) + math.log(sum(float((tile / unit).sum()) for tile in weights()))
    return (np.log(tile) - log_total for tile in weights())


def diff3(part: Part, tile: Tile) -> Array:
    size = np.abs(tile.expected)
    absolute = size < _DIFF3_ABSOLUTE_BELOW.get(part.pair.dtype.eps, 0.0)
    return np.where(absolute, tile.distance, tile.distance / (size + EPSILON))


def ulp(part: Part, tile: Tile) -> Array:
    dtype = part.pair.dtype
    return steps_between(tile.actual, tile.expected, dtype) if dtype.inexact else tile.distance


def atol(part: Part, tile: Tile) -> Array:
    """The least `atol` that each element needs beside the given `rtol`."""
    needed: Array = np.maximum(tile.distance - part.thresholds.get("rtol", 0.0) * np.abs(tile.expected), 0.0)
    return needed


def rtol(part: Part, tile: Tile) -> Array:
    """The least `rtol` that each element needs beside the given `atol`."""
    excess = tile.distance - part.thresholds.get("atol", 0.0)
    return np.where(excess > 0, excess / np.abs(tile.expected), 0.0)


# One number for the whole array.
AGGREGATE: dict[str, Callable[[Part], float]] = {
    "diff1": diff1,
    "diff2": diff2,
    "diff4": diff4,
    "diff_kl": diff_kl,
    "rms": rms,
    "scaled_max": scaled_max,
    "cosine": cosine_distance,
}

# One number for each element, of which the metric is the largest.
ELEMENTWISE: dict[str, Callable[[Part, Tile], Array]] = {
    "diff3": diff3,
    "diff3_2": lambda _, tile: tile.distance,
    "exact": lambda _, tile: tile.distance,
    "ulp": ulp,
    "atol": atol,
    "rtol": rtol,
}
