"""Correcting and completing the pairs that values gave, from the places of the tensors in their runs.

A wrong tensor is unlike its partner, or is even like another tensor, so values alone would let it escape. A sound
tensor that the other run did not record has the opposite trouble: it may be a *look-alike* of some other tensor, as a
query is before and after its rotary embedding.

A tensor's `name` is that of the module, op or `optrace.tap` that had it, such as `layers.0.mlp`. Its *role* is its name
without the numbers, so it is the same in every layer. A *gap* is the stretch of run A between the partners of a
tensor's two paired neighbours in run B. A pair's `distance` is 0 for equal values, and about 0.7 for unrelated ones. A
*tap* is a value that the program recorded with `optrace.tap`.

A `RunTensor` has an `index`, which is its place in its run. It has `terms` if it is a sum of several ranks' tensors,
and `is_from_framework_op` if a framework's own op made it. A run's `distinct` tensors leave out those that repeat
earlier bytes. `pairs.involving(tensor)` gives a tensor's pairs, and `pairs.in_order_of_a()` lists all pairs. A *layout*
says which *region* of one tensor stands for which of the other, and a region's `cuts` are the ranges to which its axes
are narrowed. A search at `NO_CUT` tries only layouts with no cut. A *sound* tensor is a correct one.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict

from optrace.diagnose.pairing.by_names import guess_layout
from optrace.diagnose.pairing.dropped_residual import pair_dropped_residual
from optrace.diagnose.pairing.layouts import NO_CUT, Cut, Layout, Region, Shape, is_transpose_or_reshape
from optrace.diagnose.pairing.likeness import TensorMatch, TensorMatcher
from optrace.diagnose.pairing.pairs import (
    NEW_DIFFERENCE_FACTOR,
    ROUNDING_DISTANCE,
    SAME_TENSOR_DISTANCE,
    PairSet,
    TensorPair,
    split_at_first_wrong_pair,
)
from optrace.diagnose.pairing.tensors import RunTensor

_NEIGHBOURS = 6  # how many pairs on either side show the distance that is usual at a place
_LONGEST_GAP = 2000  # how many tensors of a gap are looked at, which keeps the time linear


def pair_by_place(pairs: PairSet, matcher: TensorMatcher) -> None:
    """Take back the look-alikes among the pairs, and then pair the tensors whose places leave no doubt."""
    if not pairs.in_order_of_a() and not _is_like_port(pairs):
        return  # Nothing shows that the runs have anything to do with each other.
    for rank in pairs.run_b.ranks:
        _remove_look_alikes(pairs, rank)
    placer = _Placer(pairs, matcher)
    for rank in pairs.run_b.ranks:
        # This corrects the pair of a first layer that failed to add its input to its result.
        pair_dropped_residual(pairs, matcher, rank)
        placer.pair_by_roles(rank)
        placer.pair_first_wrong_tensor(rank)
    placer.pair_rest_of_fused()
    placer.pair_last_results()


def _is_like_port(pairs: PairSet) -> bool:
    """Return whether run B looks like a rewrite of a model whose modules run A recorded, whatever its values are.

    That is so if B has taps, and if the last results of the two runs have values, and shapes that fit each other.
    """
    runs = (pairs.run_a, pairs.run_b)
    # The kind "layer" marks a tensor of a module's call.
    has_modules = any(a.call_kind == "layer" for a in pairs.run_a.unrepeated_tensors)
    if not (has_modules and any(b.is_tap for b in pairs.run_b.unrepeated_tensors)):
        return False
    results_a, results_b = ([result for result in run.last_results() if result.has_values] for run in runs)
    return any(is_transpose_or_reshape(a.shape, b.shape) for a in results_a for b in results_b)


def _remove_look_alikes(pairs: PairSet, rank: int) -> None:
    """Take back each pair whose values differ though those that follow are as close as those before."""
    ordered = pairs.in_order_of_b(rank)
    names_by_role: dict[str, set[str]] = defaultdict(set)
    for pair in ordered:
        names_by_role[pair.b.name_without_numbers].add(pair.b.name)
    # Rounding can cause `ROUNDING_DISTANCE`. A rise by `NEW_DIFFERENCE_FACTOR` is a new difference.
    largest_distance = ROUNDING_DISTANCE  # among the pairs so far
    for position, pair in enumerate(ordered):
        following = ordered[position + 1 : position + 1 + _NEIGHBOURS]
        later = [other.distance for other in following if other.a.call.step == pair.a.call.step and other.a.is_float]
        is_lone_difference = (
            bool(later)
            and min(later) <= 2 * largest_distance
            and pair.distance > NEW_DIFFERENCE_FACTOR * largest_distance
        )
        # A tensor that only one layer has may end a branch, such as an encoder, which is used much later.
        is_in_every_layer = len(names_by_role[pair.b.name_without_numbers]) > 1 or pair.b.is_from_framework_op
        does_run_recover = ordered[-1].distance < pair.distance / NEW_DIFFERENCE_FACTOR
        if _may_be_look_alike(pairs, pair) and is_lone_difference and (is_in_every_layer or does_run_recover):
            pairs.remove(pair)
            pairs.look_alikes[pair.b] = pair
        else:
            largest_distance = max(largest_distance, pair.distance)


def _may_be_look_alike(pairs: PairSet, pair: TensorPair) -> bool:
    """Return whether the way in which a pair was found leaves room for its tensors to be two different things."""
    if pair.paired_by == "values":
        # Two different tensors of a model are hardly ever closer than `SAME_TENSOR_DISTANCE`.
        return pair.distance > SAME_TENSOR_DISTANCE or (pair.b.is_from_framework_op and pair.a.is_from_framework_op)
    # A sum over ranks lacks the bias that the program adds after it has summed them.
    is_sum = bool(pair.a.summed_tensors or pair.b.summed_tensors)
    return pair.paired_by == "name" and (is_sum or pair.b.is_from_framework_op) and not pair.b.is_tap


class _Placer:
    """Pairs tensors by their places, given the pairs that names and values have made."""

    def __init__(self, pairs: PairSet, matcher: TensorMatcher) -> None:
        self._pairs = pairs
        self._matcher = matcher
        self._tensors_a = [a for a in pairs.run_a.unrepeated_tensors if not a.summed_tensors]
        self._indices_a = [a.position_in_run for a in self._tensors_a]
        self._known_layouts: dict[tuple[Shape, Shape, int], Layout] = {}  # by the shapes and B's rank
        for pair in sorted(pairs.in_order_of_a(), key=lambda pair: -pair.distance):
            if pair.layout is not None:
                self._known_layouts[pair.a.shape, pair.b.shape, pair.b.rank] = pair.layout

    def pair_by_roles(self, rank: int) -> None:
        """Give a tensor the partner that its role has in the other layers, if its gap has such a tensor unpaired."""
        roles = self._find_usual_roles(rank)
        tensors = self._tensors_of(rank)
        shifted = self._find_shifted(tensors, roles)
        misplaced = [
            b
            for b in tensors
            if b.name_without_numbers in roles
            and (b in shifted or self._is_misplaced(b, roles[b.name_without_numbers]))
        ]
        taken_back = {b: list(self._pairs.involving(b)) for b in misplaced}
        for pair in (pair for old_pairs in taken_back.values() for pair in old_pairs):
            self._pairs.remove(pair)
        for b, gap in self._gaps_of(tensors, set(misplaced)):
            partners = (
                a for a in gap if a.name_without_numbers == roles[b.name_without_numbers] and self._is_unpaired(a, rank)
            )
            match = next(filter(None, (self._match(a, b) for a in partners)), None)
            if match is not None:
                self._pairs.add_match(match, "place")
                continue
            for pair in taken_back[b]:
                self._pairs.add(pair)

    def _find_usual_roles(self, rank: int) -> dict[str, str]:
        """Return, for each role of B, the role of A that nearly all its tensors are paired with, if there is one."""
        votes: dict[str, Counter[str]] = defaultdict(Counter)
        look_alike_counts = Counter(b.name_without_numbers for b in self._pairs.look_alikes if b.rank == rank)
        for pair in self._pairs.in_order_of_b(rank):
            is_trusted = pair.distance < SAME_TENSOR_DISTANCE or pair.b.name_without_numbers not in look_alike_counts
            if is_trusted and not (pair.b.summed_tensors or pair.b.is_from_framework_op):
                votes[pair.b.name_without_numbers][pair.a.name_without_numbers] += 1
        roles = {}
        for role_b, counts in votes.items():
            role_a, count = counts.most_common(1)[0]
            if counts.total() - count <= max(1, count // 4) and count >= look_alike_counts[role_b]:
                roles[role_b] = role_a
        return roles

    def _find_shifted(self, tensors: list[RunTensor], roles: dict[str, str]) -> set[RunTensor]:
        """Return the tensors that are loosely paired with their like in another layer than their own.

        `roles` gives A's role for each of B's. If both have equally many tensors, these belong together in order.
        """
        by_role_a = _group_by_role(self._tensors_a)
        shifted = set()
        for role, tensors_b in _group_by_role(tensors).items():
            tensors_a = by_role_a.get(roles.get(role, ""), [])
            if len(tensors_a) != len(tensors_b):
                continue
            for a, b in zip(tensors_a, tensors_b, strict=True):
                pairs_of_b = self._pairs.involving(b)
                if len(pairs_of_b) != 1 or pairs_of_b[0].paired_by != "values":
                    continue
                if pairs_of_b[0].a is not a and pairs_of_b[0].distance > SAME_TENSOR_DISTANCE:
                    shifted.add(b)
        return shifted

    def _is_misplaced(self, b: RunTensor, usual_role: str) -> bool:
        """Return whether a tensor is unpaired, has a partner in another role, or has that of an earlier layer."""
        pairs_of_b = self._pairs.involving(b)
        if any(pair.paired_by != "values" or pair.b is not b for pair in pairs_of_b) or len(pairs_of_b) > 1:
            return False
        if not pairs_of_b or pairs_of_b[0].a.name_without_numbers != usual_role:
            return True
        rivals = [pair.b for pair in self._pairs.involving(pairs_of_b[0].a) if pair.layout == pairs_of_b[0].layout]
        return any(
            other.name_without_numbers == b.name_without_numbers
            and other.name != b.name
            and other.position_in_run < b.position_in_run
            for other in rivals
        )

    def pair_first_wrong_tensor(self, rank: int) -> None:
        """Pair the first unpaired tap or module result after which the runs no longer agree."""
        # The pairs are split where their distance first jumps.
        agreeing, wrong = split_at_first_wrong_pair(self._pairs.in_order_of_b(rank))
        start = agreeing[-1].b.position_in_run + 1 if agreeing else 0
        end = wrong[0].b.position_in_run if wrong else len(self._pairs.run_b.tensors)
        tensors = self._tensors_of(rank)
        suspects = [b for b in tensors if start <= b.position_in_run < end and self._may_be_wrong_result(b)]
        role_counts = Counter(b.name_without_numbers for b in tensors)
        has_agreeing_floats = any(pair.b.is_float for pair in agreeing)
        for b, gap in self._gaps_of(tensors, set(suspects)):
            # The suspects are spread over the gap, so the first one's partner lies in the gap's first stretch.
            stretch = gap[: 2 + 3 * len(gap) // (2 * len(suspects))]
            partners = [a for a in stretch if a.is_float and self._is_unpaired(a, rank)]
            matches = list(filter(None, (self._match(a, b) for a in partners)))
            if not has_agreeing_floats:
                matches = _keep_start_of_model(matches, is_in_every_layer=role_counts[b.name_without_numbers] > 1)
            if matches:
                self._pairs.add_match(min(matches, key=self._rate_guess), "place")
                return

    def _may_be_wrong_result(self, b: RunTensor) -> bool:
        is_unpaired = not self._pairs.involving(b) and b not in self._pairs.look_alikes
        return is_unpaired and b.is_float and b.is_output and b.has_values and not b.is_from_framework_op

    def _rate_guess(self, match: TensorMatch) -> float:
        """Return a number that is lower if the tensors are more alike, or at least have more nearly the same size."""
        # A fingerprint is a few numbers about a tensor's values. `--stats` logs only these.
        fingerprints = [self._matcher.values.fingerprint(tensor) for tensor in (match.a, match.b)]
        low, high = sorted(0.0 if fingerprint is None else fingerprint.norm for fingerprint in fingerprints)
        return min(match.distance, 0.6) + 0.1 * (1 - low / (high or 1))

    def pair_rest_of_fused(self) -> None:
        """Pair the one part of a fused tensor of B that values left over, such as a wrong `v` beside `q` and `k`."""
        for b in self._pairs.run_b.unrepeated_tensors:
            pairs_of_b = [pair for pair in self._pairs.involving(b) if pair.b is b]
            rest = _find_rest(pairs_of_b)
            if rest is None:
                continue
            position = bisect_left(self._indices_a, pairs_of_b[0].a.position_in_run)
            nearby = (
                self._tensors_a[position : position + _NEIGHBOURS] + self._tensors_a[max(position - 2, 0) : position]
            )
            for a in nearby:
                if a.element_count == rest.size and a.is_output and a.has_values and self._is_unpaired(a, b.rank):
                    self._pairs.add_match(self._matcher.measure(a, b, Layout(Region(a.shape), rest)), "place")
                    break

    def pair_last_results(self) -> None:
        """Pair those last results of the two runs that are unpaired and have equally many values."""
        for b in self._pairs.run_b.last_results():
            for a in self._pairs.run_a.last_results():
                if (
                    a.element_count == b.element_count
                    and a.is_float == b.is_float
                    and not (self._pairs.involving(a) or self._pairs.involving(b))
                ):
                    match = self._match(a, b)
                    if match is not None:
                        self._pairs.add_match(match, "place")

    def _match(self, a: RunTensor, b: RunTensor) -> TensorMatch | None:
        """Return two tensors in the layout that their values show, or that tensors of these shapes have elsewhere."""
        layout = self._known_layouts.get((a.shape, b.shape, b.rank)) or guess_layout(self._pairs, a, b)
        if layout is None:
            return None
        matches = [self._matcher.measure(a, b, layout), *self._matcher.find_matches([a], b, NO_CUT)]
        best = min(matches, key=lambda match: match.distance)
        if not (a.has_values and b.has_values) and a.shape[-1:] != b.shape[-1:]:
            return None  # One may be the other transposed, which fingerprints cannot show.
        return best

    def _gaps_of(self, tensors: list[RunTensor], wanted: set[RunTensor]) -> list[tuple[RunTensor, list[RunTensor]]]:
        """Return each wanted tensor with its gap. `tensors` are all those of its rank, in order."""
        gaps: list[tuple[RunTensor, list[RunTensor]]] = []
        waiting: list[RunTensor] = []
        start = 0
        for b in tensors:
            # A partner that `is_stored_in_argument` is a copy that a module put into an argument, such as a KV cache.
            # Its place says nothing, so it bounds no gap.
            if b in wanted:
                waiting.append(b)
            elif indices := [
                pair.a.position_in_run
                for pair in self._pairs.involving(b)
                if pair.a.is_float and not pair.a.is_stored_in_argument
            ]:
                if waiting:
                    end = min(bisect_left(self._indices_a, max(indices)), start + _LONGEST_GAP)
                    gap = self._tensors_a[start:end]
                    gaps += [(tensor, gap) for tensor in waiting]
                    waiting = []
                start = bisect_right(self._indices_a, min(indices))
        last_gap = self._tensors_a[start : start + _LONGEST_GAP]
        return gaps + [(tensor, last_gap) for tensor in waiting]

    def _tensors_of(self, rank: int) -> list[RunTensor]:
        return [b for b in self._pairs.run_b.unrepeated_tensors if b.rank == rank and not b.summed_tensors]

    def _is_unpaired(self, a: RunTensor, rank: int) -> bool:
        return all(pair.b.rank != rank for pair in self._pairs.involving(a))


def _group_by_role(tensors: list[RunTensor]) -> dict[str, list[RunTensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.name_without_numbers].append(tensor)
    return groups


def _keep_start_of_model(matches: list[TensorMatch], is_in_every_layer: bool) -> list[TensorMatch]:
    """Return the matches that suit B's first tensor: those in A's first layer, or those that come before the layers."""
    layers = [
        match.a.numbered_layer for match in matches if match.a.numbered_layer
    ]  # Only tensors of numbered layers have a `layer`.
    wanted_layer = layers[0] if layers and is_in_every_layer else ""
    return [match for match in matches if match.a.numbered_layer == wanted_layer] or matches


def _find_rest(pairs_of_b: list[TensorPair]) -> Region | None:
    """Return the one range of a tensor's features that its pairs leave out, if they cut nothing else."""
    regions = [pair.layout.b for pair in pairs_of_b if pair.layout is not None]
    if not regions or any(len(region.cuts) != 1 or region.shape != regions[0].shape for region in regions):
        return None
    cuts = sorted(region.cuts[0] for region in regions)
    axis = cuts[0].axis
    is_last_axis = axis == len(regions[0].shape) - 1 and cuts[0].length == pairs_of_b[0].a.shape[-1]
    # A cut along rows keeps some tokens or sequences, and not some features.
    is_along_rows = regions[0].is_cut_along_rows(cuts[0], pairs_of_b[0].a.shape) and not is_last_axis
    if cuts[-1].axis != axis or is_along_rows:
        return None  # It is cut along its rows, as a padded tensor is.
    starts = [0, *(cut.start + cut.length for cut in cuts)]
    ends = [*(cut.start for cut in cuts), regions[0].shape[axis]]
    holes = [Cut(axis, start, end - start) for start, end in zip(starts, ends, strict=True) if end > start]
    return regions[0]._replace(cuts=(holes[0],)) if len(holes) == 1 else None
