"""The default criterion: integers are exact; floats may differ by rounding, but not all in one direction."""

import math
from typing import NamedTuple

import numpy as np

from optrace.metrics.bad_elements import BadElements
from optrace.metrics.default.bias import slope, unexplained_bias
from optrace.metrics.default.conditioning import mended, widened
from optrace.metrics.default.quick_pass import QuickPass
from optrace.metrics.default.tolerance import allowance, tail_room
from optrace.metrics.rounding import Array, spacing
from optrace.metrics.tiles import ArrayPair, Tile, Window
from optrace.model.dtypes import DType


class Score(NamedTuple):
    """How one tile did."""

    max_error: float
    ratios: Array  # of error to allowed error
    bias: float = 0.0  # a common relative error that rounding cannot explain


def judge_default(pair: ArrayPair, precise: Array | None = None) -> tuple[dict[str, float], str]:
    """The metrics, and the reason for failure if there is one."""
    screen, max_error, faults = QuickPass(pair), 0.0, None
    for window in pair.windows():
        error = screen.max_error(window)
        if error is None:
            score, faults = examine(pair, window, precise), faults or _Faults(pair)
            faults.add(window, score)
            error = score.max_error
        max_error = max(max_error, error)
    metrics, reason = faults.summary() if faults else ({}, "")
    return {"max_abs_error": max_error, "bad_elements": 0.0, **metrics}, reason


class _Faults:
    """What the tiles that were looked at closely had wrong."""

    def __init__(self, pair: ArrayPair) -> None:
        self.wrong, self.biased, self.bias = BadElements(pair), BadElements(pair), 0.0

    def add(self, window: Window, score: Score) -> None:
        self.wrong.add(window, score.ratios > 1, score.ratios)
        if score.bias:
            self.biased.add(window, score.ratios > 0, score.ratios)
            self.bias = max(self.bias, score.bias, key=abs)

    def summary(self) -> tuple[dict[str, float], str]:
        if self.wrong.count:
            metrics = {"bad_elements": float(self.wrong.count), "error_ratio": self.wrong.severity}
            return metrics, self.wrong.describe("wrong")
        if not self.bias:
            return {}, ""
        lean = f"{100 * abs(self.bias):.2g}% too {'large' if self.bias > 0 else 'small'}"
        reason = f"values are {lean} on average, which rounding cannot explain; {self.biased.describe('off')}"
        return {"bad_elements": float(self.biased.count), "bias": self.bias}, reason


def examine(pair: ArrayPair, window: Window, precise: Array | None = None) -> Score:
    """Work out the allowed error of every element in a tile."""
    if not pair.dtype.inexact:
        tile = pair.tile(window)
        return _score(tile, np.where(tile.distance > 0, 2 + tile.distance, 0.0))  # any difference is above 1
    if precise is None:
        return _examine_floats(pair.tile(window), pair.dtype, None)
    precise = precise[window].astype(pair.wide)
    return _examine_floats(mended(window, *pair.read(window, pair.wide), precise, pair.dtype), pair.dtype, precise)


def _examine_floats(tile: Tile, dtype: DType, precise: Array | None) -> Score:
    allowed, computed = allowance(tile.expected, dtype)
    # In units of the allowance every element has an equal say, and no square overflows.
    values = tile.expected * computed / allowed
    errors, truth = (tile.actual - tile.expected) / allowed, 0.0
    wanted = allowed * tail_room(np.abs(errors[computed]))
    if precise is not None:
        wider, drift = widened(tile, precise, allowed, dtype)
        wanted, truth = np.maximum(wanted, wider), slope(values, drift / allowed)
    steps = spacing(tile.expected, dtype) / allowed
    bias = unexplained_bias(values, errors * computed, steps, truth, dtype)
    return _score(tile, tile.distance / wanted, bias)


def _score(tile: Tile, ratios: Array, bias: float = 0.0) -> Score:
    ratios[tile.unmatched | np.isnan(ratios)] = np.inf
    return Score(math.inf if tile.unmatched.any() else float(tile.distance.max()), ratios, bias)
