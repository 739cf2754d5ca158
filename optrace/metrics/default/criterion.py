"""The default criterion: integers are exact; floats may differ by rounding, but not all in one direction.

The arrays are judged one tile (a cache-sized box of elements) at a time. An element is wrong if its error ratio, which
is its error divided by the error that it is allowed, is above 1. A bias is a relative error that elements share.
"""

from optrace.metrics.bad_elements import BadElements
from optrace.metrics.default.quick_pass import QuickPass
from optrace.metrics.default.tile_score import TileScore, score_tile
from optrace.metrics.tiles import ArrayPair, Window
from optrace.model.elements import Array


def judge_default(pair: ArrayPair, precise: Array | None = None) -> tuple[dict[str, float], str]:
    """Return the metrics, and the reason for failure, which is empty on a pass.

    `precise` is the reference's result from float64 inputs.
    """
    quick_pass = QuickPass(pair)
    max_error = 0.0
    faults = None  # made only when a tile needs scoring, which for most correct results is never
    for window in pair.windows():
        tile_error = quick_pass.max_error(window)
        if tile_error is None:
            score = score_tile(pair, window, precise)
            tile_error = score.max_error
            if faults is None:
                faults = _TileFaults(pair)
            faults.add(window, score)
        max_error = max(max_error, tile_error)
    metrics, reason = faults.summary() if faults else ({}, "")
    return {"max_abs_error": max_error, "bad_elements": 0.0, **metrics}, reason


class _TileFaults:
    """The wrong elements and the largest bias of the tiles that have been scored."""

    def __init__(self, pair: ArrayPair) -> None:
        self._wrong = BadElements(pair)
        self._biased = BadElements(pair)  # every unequal element of a tile that has a bias
        self._largest_bias = 0.0

    def add(self, window: Window, score: TileScore) -> None:
        self._wrong.add(window, score.error_ratios > 1, score.error_ratios)
        if score.bias:
            self._biased.add(window, score.error_ratios > 0, score.error_ratios)
            self._largest_bias = max(self._largest_bias, score.bias, key=abs)

    def summary(self) -> tuple[dict[str, float], str]:
        """Return the metrics and the reason for failure. A bias is reported only if no element is wrong."""
        if self._wrong.count:
            metrics = {"bad_elements": float(self._wrong.count), "error_ratio": self._wrong.worst_severity}
            return metrics, self._wrong.describe("wrong")
        bias = self._largest_bias
        if not bias:
            return {}, ""
        amount = f"{100 * abs(bias):.2g}% too {'large' if bias > 0 else 'small'}"
        reason = f"values are {amount} on average, which rounding cannot explain; {self._biased.describe('off')}"
        return {"bad_elements": float(self._biased.count), "bias": bias}, reason
