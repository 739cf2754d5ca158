"""What the pairs leave out of each run, and whether the runs can be said to agree despite that.

A *tap* is a value that the program recorded with `optrace.tap`. A pair's `layout` has the *region* of each tensor that
is compared. *Padding* is the rest of a tensor, if that is extra rows, a constant, or a few extra columns at one end.
"""

from dataclasses import dataclass, field

import numpy as np

from optrace.diagnose.pairing.layouts import Region
from optrace.diagnose.pairing.likeness import TensorValues
from optrace.diagnose.pairing.pairs import PairSet
from optrace.diagnose.pairing.tensors import RunTensor, TensorRun

_LARGEST_SHARE_OF_EXTRA_COLUMNS = 0.25


@dataclass
class RunCoverage:
    """How much of one run the pairs compare."""

    tensors: int = 0  # A tensor that repeats an earlier one is not counted, unless it is a tap.
    unpaired: list[RunTensor] = field(default_factory=list)
    partly_paired_taps: list[RunTensor] = field(default_factory=list)  # The rest of each does not look like padding.
    padded_taps: int = 0
    unpaired_last_result: RunTensor | None = None

    @property
    def unpaired_taps(self) -> list[RunTensor]:
        return [tensor for tensor in self.unpaired if tensor.is_tap]


def measure_coverage(run: TensorRun, pairs: PairSet, values: TensorValues) -> RunCoverage:
    """Return how much of a run, which is either of the two that `pairs` joins, is compared."""
    tensors = [tensor for tensor in run.distinct if not tensor.terms]
    coverage = RunCoverage(len(tensors), [tensor for tensor in tensors if not pairs.of(tensor)])
    for tap in (tensor for tensor in tensors if tensor.is_tap):
        parts = _list_compared_parts(tap, pairs)
        if parts and all(region.cuts for region, _ in parts):
            _note_rest(coverage, tap, parts, values)
    last_results = run.last_results()
    if last_results:
        latest = max(last_results, key=lambda tensor: tensor.first.index)
        if not (pairs.of(last_results[0]) or pairs.of(latest)):
            coverage.unpaired_last_result = last_results[0]
    return coverage


def _list_compared_parts(tap: RunTensor, pairs: PairSet) -> list[tuple[Region, RunTensor]]:
    """Return each region of the tap that is compared, with the tensor of the other run that it is compared with."""
    parts = []
    for pair in pairs.of(tap):
        if pair.layout is not None and pair.a is tap:
            parts.append((pair.layout.a, pair.b))
        elif pair.layout is not None and pair.b is tap:
            parts.append((pair.layout.b, pair.a))
    return parts


def _note_rest(
    coverage: RunCoverage, tap: RunTensor, parts: list[tuple[Region, RunTensor]], values: TensorValues
) -> None:
    """Count the tap as padded or as partly paired, if its compared parts leave any of it out."""
    is_compared = np.zeros(tap.count, bool)
    is_in_compared_columns = np.zeros(tap.count, bool)
    for region, partner in parts:
        region.cut(is_compared)[...] = True
        column_cuts = [
            cut for cut in region.cuts if not region.is_cut_along_rows(cut, partner.shape) or region.shape != tap.shape
        ]
        region._replace(cuts=tuple(column_cuts)).cut(is_in_compared_columns)[...] = True
    if is_compared.all():
        return
    extra_columns = values.read(tap)[~is_in_compared_columns]
    is_small = len(parts) == 1 and extra_columns.size <= _LARGEST_SHARE_OF_EXTRA_COLUMNS * tap.count
    if is_small or len(np.unique(extra_columns)) <= 1:
        coverage.padded_taps += 1
    else:
        coverage.partly_paired_taps.append(tap)
