"""The default criterion: integers are exact; floats may differ by rounding, but not all in one direction."""

import math
from typing import NamedTuple

import numpy as np

from optrace.metrics.conditioning import mended, widened
from optrace.metrics.damage import Damage
from optrace.metrics.rounding import Array
from optrace.metrics.scale import least_typical
from optrace.metrics.tiles import Pair, Window
from optrace.metrics.tolerance import Limits, allowance, limits_of

SIGNIFICANCE = 4  # standard deviations
LINES = 8  # so many lines do not share a rounding error by chance
SMALL = 512  # below this many elements, a NumPy call costs more than its arithmetic


class Score(NamedTuple):
    """How one tile did."""

    max_error: float
    worst: float  # the largest of the ratios
    ratios: Array = np.zeros(0)  # of error to allowed error; empty if the screen sufficed
    bias: float = 0.0  # a common relative error that rounding cannot explain


def judge_default(pair: Pair, precise: Array | None = None) -> tuple[dict[str, float], str]:
    """The metrics, and the reason for failure if there is one."""
    wrong, biased = Damage(pair), Damage(pair)
    max_error = worst = bias = 0.0
    for window in pair.windows():
        score = screen(pair, window) or examine(pair, window, precise)
        max_error, worst = max(max_error, score.max_error), max(worst, score.worst)
        bias = max(bias, score.bias, key=abs)
        if score.worst > 1:
            wrong.add(window, score.ratios > 1, score.ratios)
        if score.bias:
            biased.add(window, score.ratios > 0, score.ratios)
    metrics = {"max_abs_error": max_error, "error_ratio": worst, "bad_elements": float(wrong.count)}
    if wrong.count:
        return metrics, wrong.describe("wrong")
    if bias:
        reason = f"values are {100 * abs(bias):.2g}% too {'large' if bias > 0 else 'small'} on average"
        return {**metrics, "bias": bias}, f"{reason}, which rounding cannot explain; {biased.describe('off')}"
    return metrics, ""


def screen(pair: Pair, window: Window) -> Score | None:
    """Pass a tile cheaply, if it is within a tighter allowance than the real one. Most tiles end here."""
    if not pair.dtype.inexact:
        actual, expected = pair.actual[window], pair.expected[window]
        return Score(0.0, 0.0) if actual.dtype == expected.dtype and (actual == expected).all() else None
    actual, expected = pair.read(window, wide=False)
    distance = np.abs(actual - expected)
    max_error = float(distance.max())
    if not 0 < max_error < math.inf:
        return None if max_error else Score(0.0, 0.0)
    limits = limits_of(pair.dtype)
    worst = _within(distance, expected, 0.0, limits) if expected.size < SMALL else None
    if worst is None:
        worst = _within(distance, expected, least_typical(expected, pair.dtype), limits)
    return None if worst is None else Score(max_error, worst)


def _within(distance: Array, expected: Array, scale: float, limits: Limits) -> float | None:
    """The worst ratio, if that passes and the errors are too small to hold a bias."""
    ratios = np.abs(expected * limits.own)
    ratios += limits.nearby * scale + limits.floor
    np.divide(distance, ratios, out=ratios)
    worst, quiet = float(ratios.max()), limits.uniform / limits.own / 3
    if worst <= quiet or (worst <= 1 and ratios.sum() <= quiet * np.count_nonzero(ratios != 0)):
        return worst
    return None


def examine(pair: Pair, window: Window, precise: Array | None = None) -> Score:
    """Work out the allowed error of every element in a tile."""
    if not pair.dtype.inexact:
        tile = pair.tile(window)
        return _score(tile.distance, np.where(tile.distance > 0, 1 + tile.distance, 0.0), tile.unmatched)
    if precise is None:
        tile = pair.tile(window)
    else:
        precise = precise[window].astype(pair.wide)
        tile = mended(window, *pair.read(window), precise, pair.dtype)
    allowed, computed = allowance(tile.expected, pair.dtype)
    # In units of the allowance every element has an equal say, and no square overflows.
    values = tile.expected * computed / allowed
    errors, drift = (tile.actual - tile.expected) / allowed, None
    if precise is not None:
        wider, drift = widened(tile, precise, allowed, pair.dtype)
        allowed, drift = wider, drift / allowed
    bias = _bias(values, errors * computed, drift, limits_of(pair.dtype))
    return _score(tile.distance, tile.distance / allowed, tile.unmatched)._replace(bias=bias)


def _score(distance: Array, ratios: Array, unmatched: Array) -> Score:
    ratios[unmatched | np.isnan(ratios)] = np.inf
    return Score(math.inf if unmatched.any() else float(distance.max()), float(ratios.max()), ratios)


def _bias(values: Array, errors: Array, drift: Array | None, limits: Limits) -> float:
    """The slope of the errors against the values, if it is too steep to be rounding; else zero."""
    count, energy = np.count_nonzero(values), _dot(values, values)
    if count < LINES or not energy:
        return 0.0
    slope = _dot(values, errors) / energy
    scatter = SIGNIFICANCE * math.sqrt(max(_dot(errors, errors) / energy - slope * slope, 0.0))
    limit = limits.shared + scatter / math.sqrt(count)
    if values.size >= LINES * max(values.shape):
        limit = min(limit, limits.uniform + scatter)
    # The reference may be the biased one: any slope that is no further from the truth than it is will do.
    truth = 0.0 if drift is None else _dot(values, drift) / energy
    return slope if abs(slope - truth) > limit + abs(truth) else 0.0


def _dot(first: Array, second: Array) -> float:
    return float((first.conj() * second).real.sum())
