"""Pairing the one part of a fused tensor whose values are too wrong to show which tensor it stands for.

A *fused* tensor of run B has several tensors of run A side by side, such as q, k and v. If q and k are paired, the
*rest* must stand for v. A pair's `layout` has the *region*, or part, of each tensor that is compared. Each of a
region's *cuts* narrows one axis to a range. A *rank* is one process of a distributed run.
"""

from bisect import bisect_left

from optrace.diagnose.pairing.layouts import Cut, Layout, Region
from optrace.diagnose.pairing.likeness import TensorMatcher
from optrace.diagnose.pairing.pairs import PairSet, TensorPair
from optrace.diagnose.pairing.tensors import RunTensor

# The rest is sought near the tensor of A that the first part is paired with: this many tensors after it and before it.
_FOLLOWING_TENSORS = 6
_PRECEDING_TENSORS = 2


def pair_rest_of_fused(pairs: PairSet, matcher: TensorMatcher) -> None:
    """Pair the one unpaired part of each fused tensor of B with a nearby unpaired result of A that has its size."""
    tensors_a = [a for a in pairs.run_a.unrepeated_tensors if not a.is_sum_over_ranks]
    for b in pairs.run_b.unrepeated_tensors:
        pairs_of_b = [pair for pair in pairs.involving(b) if pair.b is b]
        rest = _find_rest(pairs_of_b)
        if rest is None:
            continue
        for a in _list_nearby(tensors_a, pairs_of_b[0].a):
            is_unpaired = all(pair.b.rank != b.rank for pair in pairs.involving(a))
            if a.element_count == rest.size and a.is_output and a.has_values and is_unpaired:
                pairs.add_match(matcher.measure(a, b, Layout(Region(a.shape), rest)), paired_by="place")
                break


def _list_nearby(tensors: list[RunTensor], centre: RunTensor) -> list[RunTensor]:
    start = bisect_left(tensors, centre.position_in_run, key=lambda tensor: tensor.position_in_run)
    return tensors[start : start + _FOLLOWING_TENSORS] + tensors[max(start - _PRECEDING_TENSORS, 0) : start]


def _find_rest(pairs_of_b: list[TensorPair]) -> Region | None:
    """Return the part of a fused tensor that its pairs leave out, if that is one range of features, and else None."""
    regions = [pair.layout.b for pair in pairs_of_b if pair.layout is not None]
    if not regions or any(len(region.cuts) != 1 or region.shape != regions[0].shape for region in regions):
        return None
    cuts = sorted(region.cuts[0] for region in regions)
    axis = cuts[0].axis
    is_last_axis = axis == len(regions[0].shape) - 1 and cuts[0].length == pairs_of_b[0].a.shape[-1]
    # A cut along rows keeps some tokens or sequences, and not some features.
    is_along_rows = regions[0].is_cut_along_rows(cuts[0], pairs_of_b[0].a.shape) and not is_last_axis
    if cuts[-1].axis != axis or is_along_rows:
        return None  # The tensor is cut along several axes, or along its rows as a padded tensor is.
    starts = [0, *(cut.start + cut.length for cut in cuts)]
    ends = [*(cut.start for cut in cuts), regions[0].shape[axis]]
    holes = [Cut(axis, start, end - start) for start, end in zip(starts, ends, strict=True) if end > start]
    return regions[0]._replace(cuts=(holes[0],)) if len(holes) == 1 else None
