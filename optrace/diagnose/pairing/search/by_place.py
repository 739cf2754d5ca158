"""Correcting and completing the pairs that were found by values, from the places of the tensors in their runs.

A *pair* joins a tensor of run B with its *partner*, the tensor of run A that stands for the same thing. A wrong tensor
differs from its true partner, and may even resemble another tensor, so values alone would not find it.

A tensor's *role* is its `name_without_numbers`, which is the same in every layer, and its `layer_name` is like
`layers.3`. The *gap* of a tensor of run B is the stretch of run A between the partners of its two paired neighbours. A
*match* is a possible pair. Its *layout* says how the elements line up, and its *distance* is 0 for equal values, and
about 0.7 for unrelated ones. A *tap* is a value that the program recorded with `optrace.tap`. A *rank* is one process
of a distributed run.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from itertools import product

from optrace.diagnose.pairing.layouts import NO_CUT, Layout, Shape, is_transpose_or_reshape
from optrace.diagnose.pairing.likeness import TensorMatch, TensorMatcher
from optrace.diagnose.pairing.pairs import (
    SAME_TENSOR_DISTANCE,
    PairSet,
    split_at_first_wrong_pair,
)
from optrace.diagnose.pairing.search.by_names import guess_layout
from optrace.diagnose.pairing.search.dropped_residual import pair_dropped_residual
from optrace.diagnose.pairing.search.fused_rest import pair_rest_of_fused
from optrace.diagnose.pairing.search.look_alikes import remove_look_alikes
from optrace.diagnose.pairing.tensors import RunTensor

_LONGEST_GAP = 2000  # how many tensors of a gap are looked at, which keeps the time linear


def pair_by_place(pairs: PairSet, matcher: TensorMatcher) -> None:
    """Remove the pairs whose tensors only look alike, and then pair the tensors whose places leave no doubt."""
    if not pairs.in_order_of_a() and not _is_probably_a_rewrite(pairs):
        return  # Nothing shows that the runs have anything to do with each other.
    for rank in pairs.run_b.ranks:
        remove_look_alikes(pairs, rank)
    placer = _Placer(pairs, matcher)
    for rank in pairs.run_b.ranks:
        # This corrects the pair of the first layer's result, if run B failed to add that layer's input to it.
        pair_dropped_residual(pairs, matcher, rank)
        placer.pair_by_roles(rank)
        placer.pair_first_wrong_tensor(rank)
    pair_rest_of_fused(pairs, matcher)  # If q and k of a fused tensor are paired, this pairs the rest with v.
    placer.pair_last_results()


def _is_probably_a_rewrite(pairs: PairSet) -> bool:
    """Return whether run B looks like a rewrite of a model whose modules run A recorded, whatever its values are.

    That is so if B has taps, and if the last results of the two runs have values, and shapes that fit each other.
    """
    runs = (pairs.run_a, pairs.run_b)
    has_modules = any(a.is_from_module_call for a in pairs.run_a.unrepeated_tensors)
    if not (has_modules and any(b.is_tap for b in pairs.run_b.unrepeated_tensors)):
        return False
    results_a, results_b = ([result for result in run.last_results() if result.has_values] for run in runs)
    return any(is_transpose_or_reshape(a.shape, b.shape) for a in results_a for b in results_b)


class _Placer:
    """Pairs tensors by their places, given the pairs that names and values have made."""

    def __init__(self, pairs: PairSet, matcher: TensorMatcher) -> None:
        self._pairs = pairs
        self._matcher = matcher
        self._tensors_a = [a for a in pairs.run_a.unrepeated_tensors if _has_meaningful_place(a)]
        self._positions_a = [a.position_in_run for a in self._tensors_a]
        self._known_layouts: dict[tuple[Shape, Shape, int], Layout] = {}  # by the shapes and B's rank
        for pair in sorted(pairs.in_order_of_a(), key=lambda pair: -pair.distance):
            if pair.layout is not None:
                self._known_layouts[pair.a.shape, pair.b.shape, pair.b.rank] = pair.layout

    def pair_by_roles(self, rank: int) -> None:
        """Give each misplaced tensor a partner from its gap, in the role that its partners in the other layers have.

        If the gap has no such unpaired tensor, the old pairs stay.
        """
        roles = self._find_usual_roles(rank)
        tensors = self._tensors_of(rank)
        shifted = self._find_paired_with_other_layer(tensors, roles)
        misplaced = [
            b
            for b in tensors
            if b.name_without_numbers in roles
            and (b in shifted or self._is_misplaced(b, usual_role=roles[b.name_without_numbers]))
        ]
        removed_pairs = {b: list(self._pairs.involving(b)) for b in misplaced}
        for pair in (pair for old_pairs in removed_pairs.values() for pair in old_pairs):
            self._pairs.remove(pair)
        for b, gap in self._gaps_of(tensors, set(misplaced)):
            usual_role = roles[b.name_without_numbers]
            partners = (a for a in gap if a.name_without_numbers == usual_role and self._is_unpaired(a, rank))
            match = next(filter(None, (self._match(a, b) for a in partners)), None)
            if match is not None:
                self._pairs.add_match(match, paired_by="place")
                continue
            for pair in removed_pairs[b]:
                self._pairs.add(pair)

    def _find_usual_roles(self, rank: int) -> dict[str, str]:
        """Return, for each role of B, the role of A that nearly all its tensors are paired with, if there is one."""
        votes: dict[str, Counter[str]] = defaultdict(Counter)
        # `look_alikes` has the tensors of B whose pairs were removed, because the two tensors only looked alike.
        look_alike_counts = Counter(b.name_without_numbers for b in self._pairs.look_alikes if b.rank == rank)
        for pair in self._pairs.in_order_of_b(rank):
            is_trusted = pair.distance < SAME_TENSOR_DISTANCE or pair.b.name_without_numbers not in look_alike_counts
            if is_trusted and not (pair.b.is_sum_over_ranks or pair.b.is_from_framework_op):
                votes[pair.b.name_without_numbers][pair.a.name_without_numbers] += 1
        roles = {}
        for role_b, counts in votes.items():
            role_a, count = counts.most_common(1)[0]
            if counts.total() - count <= max(1, count // 4) and count >= look_alike_counts[role_b]:
                roles[role_b] = role_a
        return roles

    def _find_paired_with_other_layer(self, tensors: list[RunTensor], roles: dict[str, str]) -> set[RunTensor]:
        """Return the tensors of B whose partner is not very close, and is not the one that their own layer suggests.

        `roles` gives A's role for each role of B. If two such roles have equally many tensors, the n-th tensor of B
        should have the n-th tensor of A as its partner.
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
        """Return whether a tensor is unpaired, has a partner in another role, or shares one with an earlier layer."""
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
        agreeing, wrong = split_at_first_wrong_pair(self._pairs.in_order_of_b(rank))
        start = agreeing[-1].b.position_in_run + 1 if agreeing else 0
        end = wrong[0].b.position_in_run if wrong else len(self._pairs.run_b.tensors)
        tensors = self._tensors_of(rank)
        suspects = [b for b in tensors if start <= b.position_in_run < end and self._may_be_wrong_result(b)]
        role_counts = Counter(b.name_without_numbers for b in tensors)
        has_agreeing_floats = any(pair.b.is_float for pair in agreeing)
        for b, gap in self._gaps_of(tensors, set(suspects)):
            # The partners of the suspects are spread over the gap, so that of the first suspect lies near its start.
            stretch = gap[: 2 + 3 * len(gap) // (2 * len(suspects))]
            partners = [a for a in stretch if a.is_float and self._is_unpaired(a, rank)]
            matches = list(filter(None, (self._match(a, b) for a in partners)))
            if not has_agreeing_floats:
                matches = _keep_start_of_model(matches, is_in_every_layer=role_counts[b.name_without_numbers] > 1)
            if matches:
                self._pairs.add_match(min(matches, key=self._rate_guess), paired_by="place")
                return

    def _may_be_wrong_result(self, b: RunTensor) -> bool:
        is_unpaired = not self._pairs.involving(b) and b not in self._pairs.look_alikes
        return is_unpaired and b.is_float and b.is_output and b.has_values and not b.is_from_framework_op

    def _rate_guess(self, match: TensorMatch) -> float:
        """Return a number that is lower if the tensors are more alike, or at least have more nearly the same norm."""
        # A fingerprint is a few numbers about a tensor's values, such as their norm.
        fingerprints = [self._matcher.values.fingerprint(tensor) for tensor in (match.a, match.b)]
        low, high = sorted(0.0 if fingerprint is None else fingerprint.norm for fingerprint in fingerprints)
        return min(match.distance, 0.6) + 0.1 * (1 - low / (high or 1))

    def pair_last_results(self) -> None:
        """Pair those last results of the two runs that are unpaired and have equally many values."""
        for b, a in product(self._pairs.run_b.last_results(), self._pairs.run_a.last_results()):
            is_taken = any(self._pairs.involving(tensor) or tensor.is_paired_as_constant for tensor in (a, b))
            if a.element_count == b.element_count and a.is_float == b.is_float and not is_taken:
                match = self._match(a, b)
                if match is not None:
                    self._pairs.add_match(match, paired_by="place")

    def _match(self, a: RunTensor, b: RunTensor) -> TensorMatch | None:
        """Return two tensors in the layout that their values show, or that tensors of these shapes have elsewhere."""
        layout = self._known_layouts.get((a.shape, b.shape, b.rank)) or guess_layout(self._pairs, a, b)
        if layout is None:
            return None
        matches = [self._matcher.measure(a, b, layout), *self._matcher.find_matches([a], b, NO_CUT)]
        best = min(matches, key=lambda match: match.distance)
        if not (a.has_values and b.has_values) and a.shape[-1:] != b.shape[-1:]:
            return None  # One may be the other transposed, which cannot be checked without the values.
        return best

    def _gaps_of(self, tensors: list[RunTensor], wanted: set[RunTensor]) -> list[tuple[RunTensor, list[RunTensor]]]:
        """Return each wanted tensor with its gap. `tensors` are all those of its rank, in order."""
        gaps: list[tuple[RunTensor, list[RunTensor]]] = []
        waiting: list[RunTensor] = []
        start = 0
        for b in tensors:
            if b in wanted:
                waiting.append(b)
            elif positions := self._list_partner_positions(b):
                if waiting:
                    end = min(bisect_left(self._positions_a, max(positions)), start + _LONGEST_GAP)
                    gap = self._tensors_a[start:end]
                    gaps += [(tensor, gap) for tensor in waiting]
                    waiting = []
                start = bisect_right(self._positions_a, min(positions))
        last_gap = self._tensors_a[start : start + _LONGEST_GAP]
        return gaps + [(tensor, last_gap) for tensor in waiting]

    def _list_partner_positions(self, b: RunTensor) -> list[int]:
        """Return where the tensor's float partners lie in run A.

        A partner that was stored in an argument, such as a KV cache, is left out. It was made earlier than its position
        says.
        """
        partners = [pair.a for pair in self._pairs.involving(b)]
        return [a.position_in_run for a in partners if a.is_float and not a.is_stored_in_argument]

    def _tensors_of(self, rank: int) -> list[RunTensor]:
        return [b for b in self._pairs.run_b.unrepeated_tensors if b.rank == rank and _has_meaningful_place(b)]

    def _is_unpaired(self, a: RunTensor, rank: int) -> bool:
        return all(pair.b.rank != rank for pair in self._pairs.involving(a))


def _has_meaningful_place(tensor: RunTensor) -> bool:
    """Return whether a tensor's place in its run helps to identify it. That of a mask or a sum over ranks does not."""
    return not (tensor.is_sum_over_ranks or tensor.is_paired_as_constant)


def _group_by_role(tensors: list[RunTensor]) -> dict[str, list[RunTensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.name_without_numbers].append(tensor)
    return groups


def _keep_start_of_model(matches: list[TensorMatch], is_in_every_layer: bool) -> list[TensorMatch]:
    """Return the matches that suit B's first tensor, or all the matches if none does.

    If B has such a tensor in every layer, the matches in A's first layer suit it. Otherwise those outside the layers
    do.
    """
    layers = [match.a.layer_name for match in matches if match.a.layer_name]
    wanted_layer = layers[0] if layers and is_in_every_layer else ""
    return [match for match in matches if match.a.layer_name == wanted_layer] or matches
