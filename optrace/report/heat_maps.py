"""The data for the page's pictures of a failure: a heat map of where the errors lie, and a histogram of their sizes.

Both come from a verdict's *error map*, which has a coarse grid over the output that failed, and the histogram's counts.
"""

from bisect import bisect_left
from collections import Counter
from typing import Any, TypeAlias

from optrace.metrics.error_map import ErrorMap
from optrace.replay.checking.verdict import Verdict

MAX_HEAT_MAPS = 5000  # At 3 kB each, more would make the page slow to open.

HeatMap: TypeAlias = dict[str, Any]


def choose_heat_maps(verdict_by_row: dict[int, Verdict]) -> dict[int, HeatMap]:
    """Return the heat maps of up to `MAX_HEAT_MAPS` rows of the page. Each of the verdicts must have an error map.

    Each op's first failure is taken, then each op's second, and so on, so that no op takes all the room.
    """
    failures_by_op: Counter[str] = Counter()
    place_within_op: dict[int, int] = {}  # by row: 1 for an op's first failure, 2 for its second, and so on
    for row, verdict in verdict_by_row.items():
        failures_by_op[verdict.op] += 1
        place_within_op[row] = failures_by_op[verdict.op]
    heat_maps = {}
    for row in sorted(verdict_by_row, key=lambda row: place_within_op[row])[:MAX_HEAT_MAPS]:
        verdict = verdict_by_row[row]
        if verdict.error_map is not None:
            heat_maps[row] = _encode_heat_map(verdict.error_map, verdict.cause)
    return heat_maps


def _encode_heat_map(errors: ErrorMap, cause: str) -> HeatMap:
    """Return an error map for JSON. Each row of the grid becomes a string of digits: the histogram bin of each cell.

    `errors.grid` has each cell's largest error, divided by the error that is allowed. `errors.edges` are the upper
    edges of the bins. `cause` is the kind of failure, such as "values".
    """
    grid = ["".join([str(bisect_left(errors.edges, ratio)) for ratio in row]) for row in errors.grid]
    return {"grid": grid, "shape": errors.shape, "edges": errors.edges, "counts": errors.counts, "cause": cause}
