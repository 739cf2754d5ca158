"""Judging by named metrics and their thresholds, such as `diff1=3e-3`.

A *part* is the real or the imaginary values of the two arrays. Each metric is measured on each part. An *elementwise*
metric is the largest of a value that each element has, and an *aggregate* metric is computed from the whole part.
Arrays are read one *tile* (a cache-sized box of elements) at a time. The formulas are in `optrace.metrics.formulas`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optrace.metrics.bad_elements import BadElements
from optrace.metrics.default.tile_score import score_tile
from optrace.metrics.formulas import AGGREGATE, ELEMENTWISE, NOT_APPLICABLE
from optrace.metrics.pair_part import PairPart
from optrace.metrics.tiles import ArrayPair, Tile
from optrace.model.criteria import IMAGINARY_SUFFIX, Criteria
from optrace.model.elements import Array

# With a threshold of zero these metrics demand equality, so a tiny difference must not underflow to zero.
_ZERO_ONLY_IF_EQUAL = ("diff1", "diff2", "diff3", "rms", "scaled_max")


class _MetricResult(NamedTuple):
    """One metric's value on one part."""

    part: PairPart
    metric: str
    value: float
    failure: str  # such as "0.2 exceeds 0.1"; empty if the metric passes


def judge_explicit(pair: ArrayPair, criteria: Criteria) -> tuple[dict[str, float], str]:
    """Return the value of each metric, and the reason for failure, which is empty on a pass.

    `pair` has the actual and the expected array. `BadElements` counts some of their elements, and says where they lie.
    """
    to_measure = [(part, metric) for part in _parts(pair, criteria) for metric in part.thresholds]
    unmatched = BadElements(pair)
    for tile in pair.tiles():
        # A tile's `distance` is `|actual - expected|`.
        unmatched.add(tile.slices, tile.has_unmatched_nan_or_inf, tile.distance)
    if unmatched.count:
        metrics = {_label(part, metric): math.inf for part, metric in to_measure}
        return metrics, f"NaN or Inf does not match: {unmatched.describe('wrong')}"
    results = [_measure(part, metric) for part, metric in to_measure]
    metrics = {_label(result.part, result.metric): result.value for result in results}
    failed = [result for result in results if result.failure]
    if not failed:
        return metrics, ""
    failures = ", ".join(f"{_label(result.part, result.metric)} {result.failure}" for result in failed)
    return metrics, f"{failures}; {_describe_bad_elements(pair, failed)}"


def worse_value(label: str, first: float, second: float) -> float:
    """Return the worse of two values of the metric with this label."""
    metric = label.removesuffix(IMAGINARY_SUFFIX)
    if metric == "cosine":
        return min(first, second)
    # `diff4` is best at 0.5, when half the errors have each sign.
    if metric == "diff4" and NOT_APPLICABLE not in (first, second):
        return max(first, second, key=lambda share: abs(share - 0.5))
    return max(first, second)


def can_reject_large_errors(criteria: Criteria, metrics: dict[str, float]) -> bool:
    """Return whether any of the measured criteria would have failed values that are far off.

    Two metrics may not: `diff4` looks only at the signs of errors, and `diff_kl` does not apply to small arrays. A
    negative threshold turns either off.
    """
    for label, threshold in criteria.items():
        metric = label.removesuffix(IMAGINARY_SUFFIX)
        is_unused = metric == "diff_kl" and (threshold < 0 or metrics.get(label) == NOT_APPLICABLE)
        if metric != "diff4" and not is_unused:
            return True
    return False


def _label(part: PairPart, metric: str) -> str:
    """Return the name under which a metric is reported, such as `diff1` or `diff1_imag`."""
    return metric + IMAGINARY_SUFFIX if part.is_imaginary else metric


def _parts(pair: ArrayPair, criteria: Criteria) -> Iterator[PairPart]:
    """Yield the real part, and any imaginary part. Thresholds that the imaginary part lacks come from the real part."""
    real = {name: threshold for name, threshold in criteria.items() if not name.endswith(IMAGINARY_SUFFIX)}
    yield PairPart(pair, real)
    if pair.is_complex:
        given = {
            name.removesuffix(IMAGINARY_SUFFIX): threshold for name, threshold in criteria.items() if name not in real
        }
        # `diff_kl` is not inherited, because its value for the real part already covers both parts.
        inherited = {name: threshold for name, threshold in real.items() if name != "diff_kl"}
        yield PairPart(pair, inherited | given, is_imaginary=True)


def _measure(part: PairPart, metric: str) -> _MetricResult:
    if metric in ELEMENTWISE:
        value = max((float(ELEMENTWISE[metric](part, tile).max()) for tile in part.tiles()), default=0.0)
    else:
        value = AGGREGATE[metric](part)
    if math.isnan(value):
        value = math.inf
    elif not value and metric in _ZERO_ONLY_IF_EQUAL and part.max_abs["distance"]:
        value = math.ulp(0.0)
    failure = _describe_failure(metric, value, part.thresholds[metric])
    if metric == "cosine":
        value = 1 - value  # It is computed and judged as a distance, but reported as a similarity.
    return _MetricResult(part, metric, value, failure)


def _describe_failure(metric: str, value: float, threshold: float) -> str:
    """Say how a value fails its threshold. Return an empty string if it passes."""
    if metric in ("diff4", "diff_kl") and (value == NOT_APPLICABLE or threshold < 0):
        return ""
    if metric == "diff4":
        return f"is {value:g}: every error has the same sign" if value in (0, 1) else ""
    if metric == "cosine":
        # A threshold may be a similarity (0.999) or a distance (1e-3). It is taken as whichever is stricter.
        max_distance = min(threshold, 1 - threshold)
        return f"{1 - value:.9g} is below {1 - max_distance:.9g}" if value > max_distance else ""
    if value <= threshold and value < math.inf:
        return ""
    return "match required" if metric == "exact" else f"{value:.4g} exceeds {threshold:g}"


def _describe_bad_elements(pair: ArrayPair, failed: list[_MetricResult]) -> str:
    """Describe the elements over a threshold, or else those that rounding cannot explain, or else all unequal ones."""
    over_threshold = BadElements(pair)
    beyond_rounding = BadElements(pair)
    unequal = BadElements(pair)
    elementwise = [result for result in failed if result.metric in ELEMENTWISE]
    for tile in pair.tiles():
        if elementwise:
            excess = np.maximum.reduce([_excess_over_threshold(result, tile) for result in elementwise])
            over_threshold.add(tile.slices, excess > 0, excess)
        else:
            # An error ratio above 1 is an error that rounding cannot explain.
            beyond_rounding.add(tile.slices, score_tile(pair, tile.slices).error_ratios > 1, tile.distance)
        unequal.add(tile.slices, tile.distance > 0, tile.distance)
    for elements, adjective in ((over_threshold, "wrong"), (beyond_rounding, "beyond rounding"), (unequal, "unequal")):
        if elements.count:
            return elements.describe(adjective)
    return "no values could meet such a threshold"


def _excess_over_threshold(result: _MetricResult, tile: Tile) -> Array:
    part = result.part
    return ELEMENTWISE[result.metric](part, part.select(tile)) - part.thresholds[result.metric]
