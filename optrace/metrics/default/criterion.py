"""The default criterion: integers must be equal, and floats may differ only in ways that rounding can explain.

The arrays are judged one tile (a cache-sized box of elements) at a time. An element is wrong if its error ratio, which
is its error divided by its allowed error, is above 1. A *shared fault* shows only in many elements together, as when
all are 1% too large.
"""

from optrace.metrics.bad_elements import BadElements
from optrace.metrics.default.extra_results import ExtraResults
from optrace.metrics.default.probes import ProbeOutputs
from optrace.metrics.default.quick_pass import QuickPass
from optrace.metrics.default.shared_faults import SharedFault
from optrace.metrics.default.tile_score import TileScore, score_if_mostly_wrong, score_tile
from optrace.metrics.tiles import ArrayPair, TileSlices


def judge_default(
    pair: ArrayPair, extra_results: ExtraResults | None = None, probes: ProbeOutputs | None = None
) -> tuple[dict[str, float], str]:
    """Return the metrics, and the reason for failure, which is empty on a pass.

    `pair` has the actual and the expected array. `extra_results` has other results of the op, such as one from float64
    inputs. `probes` has the op's results on changed inputs. Both help to tell how much error rounding can make.
    """
    quick_pass = QuickPass(pair)  # This cheap test gives None for a tile that it cannot pass.
    max_error = 0.0
    faults = None  # Most correct results never need this object, so it is made on first use.
    for slices in pair.tile_slices():
        # The cheap test is skipped if there are extra results, because they can show faults that it would miss.
        tile_error = None if extra_results else quick_pass.max_error(slices)
        if tile_error is None:
            # A tile in which most elements are far off gets a rough score, which is quicker to compute. That score
            # is not used with extra results or probes, because they may explain even large errors.
            rough_score = None if extra_results or probes else score_if_mostly_wrong(pair, slices)
            score = rough_score or score_tile(pair, slices, extra_results, probes)
            tile_error = score.max_error
            if faults is None:
                faults = _TileFaults(pair)
            faults.add(slices, score)
        max_error = max(max_error, tile_error)
    metrics, reason = faults.summary() if faults else ({}, "")
    return {"max_abs_error": max_error, "bad_elements": 0.0, **metrics}, reason


class _TileFaults:
    """The wrong elements and the first shared fault of the tiles that have been scored."""

    def __init__(self, pair: ArrayPair) -> None:
        self._wrong = BadElements(pair)
        self._unequal = BadElements(pair)  # every unequal element of a tile that has a shared fault
        self._shared_fault: SharedFault | None = None
        # This is the largest ratio, in any tile, of the kernel's error to the error of a result known to be correct.
        self._ratio_to_trusted_error = 0.0
        self._doubtful_count = 0  # the tiny elements that pass only on the guess that large values cancelled in them

    def add(self, slices: TileSlices, score: TileScore) -> None:
        self._wrong.add(slices, score.error_ratios > 1, score.error_ratios)
        self._ratio_to_trusted_error = max(self._ratio_to_trusted_error, score.ratio_to_trusted_error)
        self._doubtful_count += score.doubtful_count
        if score.shared_fault:
            self._unequal.add(slices, score.error_ratios > 0, score.error_ratios)
            self._shared_fault = self._shared_fault or score.shared_fault

    def summary(self) -> tuple[dict[str, float], str]:
        """Return the metrics and the reason for failure. A shared fault is reported only if no element is wrong."""
        if self._wrong.count:
            metrics = {"bad_elements": float(self._wrong.count), "error_ratio": self._wrong.worst_severity}
            return metrics, self._wrong.describe("wrong")
        if fault := self._shared_fault:
            metrics = {"bad_elements": float(self._unequal.count), **fault.metrics}
            return metrics, f"{fault.description}; {self._unequal.describe('off')}"
        metrics = {"noise_ratio": self._ratio_to_trusted_error, "doubtful_elements": float(self._doubtful_count)}
        return {name: value for name, value in metrics.items() if value}, ""
