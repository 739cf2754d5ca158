"""The default criterion: integers must be equal, and floats may differ only in ways that rounding can explain.

The arrays are judged one tile (a cache-sized box of elements) at a time. An element is wrong if its error ratio, which
is its error divided by the error that it is allowed, is above 1. A *shared fault* shows only in many elements
together, as when all are 1% too large. `ExtraResults` holds other results of the op, such as one from float64 inputs.
`ProbeOutputs` holds its results on changed inputs.
"""

from optrace.metrics.bad_elements import BadElements
from optrace.metrics.default.evidence import ExtraResults
from optrace.metrics.default.probes import ProbeOutputs
from optrace.metrics.default.quick_pass import QuickPass
from optrace.metrics.default.shared_faults import SharedFault
from optrace.metrics.default.tile_score import TileScore, score_if_mostly_wrong, score_tile
from optrace.metrics.tiles import ArrayPair, Window


def judge_default(
    pair: ArrayPair, evidence: ExtraResults | None = None, probes: ProbeOutputs | None = None
) -> tuple[dict[str, float], str]:
    """Return the metrics, and the reason for failure, which is empty on a pass.

    `pair` has the actual and the expected array. A window is the tuple of slices that selects one of its tiles.
    """
    quick_pass = QuickPass(pair)  # a cheap test, which gives None for a tile that it cannot pass
    max_error = 0.0
    faults = None  # made only when a tile needs scoring, which for most correct results is never
    for window in pair.windows():
        tile_error = None if evidence else quick_pass.max_error(window)
        if tile_error is None:
            # A tile in which most elements are far off gets a rough score, which is quicker. Others give None.
            rough_score = None if evidence or probes else score_if_mostly_wrong(pair, window)
            score = rough_score or score_tile(pair, window, evidence, probes)
            tile_error = score.max_error
            if faults is None:
                faults = _TileFaults(pair)
            faults.add(window, score)
        max_error = max(max_error, tile_error)
    metrics, reason = faults.summary() if faults else ({}, "")
    return {"max_abs_error": max_error, "bad_elements": 0.0, **metrics}, reason


class _TileFaults:
    """The wrong elements and the first shared fault of the tiles that have been scored."""

    def __init__(self, pair: ArrayPair) -> None:
        self._wrong = BadElements(pair)
        self._unequal = BadElements(pair)  # every unequal element of a tile that has a shared fault
        self._shared_fault: SharedFault | None = None
        self._times_trusted_error = 0.0  # the worst ratio of the kernel's error to the expected result's error

    def add(self, window: Window, score: TileScore) -> None:
        self._wrong.add(window, score.error_ratios > 1, score.error_ratios)
        self._times_trusted_error = max(self._times_trusted_error, score.times_trusted_error)
        if score.shared_fault:
            self._unequal.add(window, score.error_ratios > 0, score.error_ratios)
            self._shared_fault = self._shared_fault or score.shared_fault

    def summary(self) -> tuple[dict[str, float], str]:
        """Return the metrics and the reason for failure. A shared fault is reported only if no element is wrong."""
        if self._wrong.count:
            metrics = {"bad_elements": float(self._wrong.count), "error_ratio": self._wrong.worst_severity}
            return metrics, self._wrong.describe("wrong")
        if fault := self._shared_fault:
            metrics = {"bad_elements": float(self._unequal.count), **fault.metrics}
            return metrics, f"{fault.description}; {self._unequal.describe('off')}"
        if self._times_trusted_error:
            return {"noise_ratio": self._times_trusted_error}, ""
        return {}, ""
