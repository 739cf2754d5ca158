"""Judging by named metrics and their thresholds."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optrace.metrics.bad_elements import BadElements
from optrace.metrics.default.criterion import examine
from optrace.metrics.formulas import AGGREGATE, ELEMENTWISE, NOT_APPLICABLE, Part
from optrace.metrics.rounding import Array
from optrace.metrics.tiles import ArrayPair, Tile
from optrace.model.criteria import IMAGINARY, Criteria

# With a threshold of zero these demand equality, so a difference must not underflow out of them.
_ZERO_ONLY_IF_EQUAL = ("diff1", "diff2", "diff3", "rms", "scaled_max")


class Reading(NamedTuple):
    """One metric's value on one part."""

    part: Part
    name: str
    value: float
    complaint: str

    @property
    def label(self) -> str:
        return self.name + IMAGINARY * self.part.imaginary


def judge_explicit(pair: ArrayPair, criteria: Criteria) -> tuple[dict[str, float], str]:
    """The metrics, and the reason for failure if there is one."""
    wanted = [(part, name) for part in _parts(pair, criteria) for name in part.thresholds]
    unmatched = BadElements(pair)
    for tile in pair.tiles():
        unmatched.add(tile.window, tile.unmatched, tile.distance)
    if unmatched.count:
        metrics = {name + IMAGINARY * part.imaginary: math.inf for part, name in wanted}
        return metrics, f"NaN or Inf does not match: {unmatched.describe('wrong')}"
    readings = [_read(part, name) for part, name in wanted]
    failed = [reading for reading in readings if reading.complaint]
    complaints = ", ".join(f"{reading.label} {reading.complaint}" for reading in failed)
    metrics = {reading.label: reading.value for reading in readings}
    return metrics, complaints and f"{complaints}; {_locate(pair, failed)}"


def _parts(pair: ArrayPair, criteria: Criteria) -> Iterator[Part]:
    real = {name: limit for name, limit in criteria.items() if not name.endswith(IMAGINARY)}
    yield Part(pair, real)
    if pair.complex:
        own = {name.removesuffix(IMAGINARY): limit for name, limit in criteria.items() if name not in real}
        inherited = {name: limit for name, limit in real.items() if name != "diff_kl"}
        yield Part(pair, inherited | own, imaginary=True)


def _read(part: Part, name: str) -> Reading:
    if name in ELEMENTWISE:
        value = max((float(ELEMENTWISE[name](part, tile).max()) for tile in part), default=0.0)
    else:
        value = AGGREGATE[name](part)
    if math.isnan(value):
        value = math.inf
    elif not value and name in _ZERO_ONLY_IF_EQUAL and part.peak["distance"]:
        value = math.ulp(0.0)
    complaint = _complaint(name, value, part.thresholds[name])
    return Reading(part, name, 1 - value if name == "cosine" else value, complaint)


def _complaint(name: str, value: float, threshold: float) -> str:
    if name in ("diff4", "diff_kl") and (value == NOT_APPLICABLE or threshold < 0):
        return ""
    if name == "diff4":
        return f"is {value:g}: every error has the same sign" if value in (0, 1) else ""
    if name == "cosine":
        # 0.999 and 1e-3 ask for the same thing: of the two readings, the stricter is always taken.
        furthest = min(threshold, 1 - threshold)
        return f"{1 - value:.9g} is below {1 - furthest:.9g}" if value > furthest else ""
    if value <= threshold and value < math.inf:
        return ""
    return "match required" if name == "exact" else f"{value:.4g} exceeds {threshold:g}"


def _locate(pair: ArrayPair, failed: list[Reading]) -> str:
    """Name the elements over a threshold, or else those beyond rounding, or else all that differ."""
    over, wrong, unequal = BadElements(pair), BadElements(pair), BadElements(pair)
    elementwise = [reading for reading in failed if reading.name in ELEMENTWISE]
    for tile in pair.tiles():
        if elementwise:
            excess = np.maximum.reduce([_excess(reading, tile) for reading in elementwise])
            over.add(tile.window, excess > 0, excess)
        else:
            wrong.add(tile.window, examine(pair, tile.window).ratios > 1, tile.distance)
        unequal.add(tile.window, tile.distance > 0, tile.distance)
    for damage, state in ((over, "wrong"), (wrong, "beyond rounding"), (unequal, "unequal")):
        if damage.count:
            return damage.describe(state)
    return "no values could meet such a threshold"


def _excess(reading: Reading, tile: Tile) -> Array:
    part = reading.part
    return ELEMENTWISE[reading.name](part, part.of(tile)) - part.thresholds[reading.name]
