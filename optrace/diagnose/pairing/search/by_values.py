"""Pairing the tensors of run B with those of run A that have similar values. A paired tensor of A is a *partner*.

To try every tensor against every other would take quadratic time. So each tensor of B is tried against a bounded number
of *candidates* of A: those near the latest partner, those with a similar distribution of values, and those that follow
the partner of B's last tensor of the same name.

A *match* is two tensors with their distance, which is 0 for equal values and about 0.7 for unrelated ones. Its *layout*
has a *region* of each tensor, which is the part that the other stands for. Each of a region's *cuts* narrows one axis
to a range. A *rank* is one process of a distributed run.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from optrace.diagnose.pairing.layouts import ALL_CUT_COUNTS, NO_CUT
from optrace.diagnose.pairing.likeness import TensorMatch, TensorMatcher
from optrace.diagnose.pairing.pairs import PairSet
from optrace.diagnose.pairing.tensors import RunTensor
from optrace.model.elements import Array

_CLEARLY_ALIKE = 0.1  # A match with a smaller distance is *clear*, and ends the search for a tensor's partner.
_NEARBY = 12  # how many tensors before and after the last partner are candidates, at the least
# A tensor that finds no partner nearby is tried against more candidates: this many, divided by B's number of tensors.
_WIDE_SEARCH_TRIES = 40_000
_RANKED_NEIGHBOURS = 64  # how many tensors with a similar root mean square are ranked by their distribution
_SIMILAR_DISTRIBUTIONS = 3  # how many of the best ranked become candidates
# A search that finds nothing tries every layout, which is slow. After many such searches in a row, only some tensors
# get a thorough one, until one of them matches. The interval is a prime, so that each kind of tensor gets its turn.
_MOST_THOROUGH_MISSES = 64
_THOROUGH_EVERY = 17


def pair_by_values(pairs: PairSet, matcher: TensorMatcher) -> None:
    """Add a pair for each unpaired tensor of B that is clearly similar to one of A. The best matches go first."""
    search = _PartnerSearch(pairs, matcher)
    matches = [match for rank in pairs.run_b.ranks for match in search.find_matches_of_rank(rank)]
    # If there is no pair so far, and every match could be chance, the runs may be unrelated.
    if not any(match.is_beyond_chance for _, match in matches) and not pairs.in_order_of_a():
        return
    for _, match in sorted(matches, key=lambda entry: entry[0]):
        if _is_free(pairs, match):
            pairs.add_match(match, paired_by="values")


def _is_free(pairs: PairSet, match: TensorMatch) -> bool:
    """Return whether no pair has the match's part of B yet, and no much closer pair has its part of A."""
    for tensor in (match.b, *match.b.summed_tensors):
        for pair in pairs.involving(tensor):
            if pair.b is not match.b or pair.layout is None or pair.layout.b.overlaps(match.layout.b):
                return False
    for pair in pairs.involving(match.a):
        is_same_part = pair.layout is None or pair.a is not match.a or pair.layout.a.overlaps(match.layout.a)
        if is_same_part and pair.b.rank == match.b.rank and match.distance > 2 * pair.distance + 1e-6:
            return False
    return True


class _PartnerSearch:
    """Goes through run B in order, and keeps track of the place in run A that it has reached."""

    def __init__(self, pairs: PairSet, matcher: TensorMatcher) -> None:
        self._pairs = pairs
        self._matcher = matcher
        self._tensors_a = pairs.run_a.unrepeated_tensors
        self._positions_a = [a.position_in_run for a in self._tensors_a]
        self._by_distribution = _DistributionIndex(self._tensors_a, matcher)
        self._next_with_same_name = _link_equal_names(self._tensors_a)
        self._partner_by_name: dict[str, RunTensor] = {}  # the partner that each name of B had last
        self._position = -1  # in `_tensors_a`, of the last partner

    def find_matches_of_rank(self, rank: int) -> Iterator[tuple[float, TensorMatch]]:
        """Yield a rating and a match, for each match of one rank's unpaired tensors. A lower rating is better."""
        tensors_b = [b for b in self._pairs.run_b.unrepeated_tensors if b.rank == rank]
        pace = len(self._tensors_a) / max(len(tensors_b), 1)  # how many tensors A has for each one of B
        reach = _NEARBY + round(4 * pace)
        wide_reach = max(2 * reach, _WIDE_SEARCH_TRIES // max(len(tensors_b), 1))
        self._position = -1
        misses = 0  # how many tensors in a row have found no match
        for b in tensors_b:
            if known := self._pairs.involving(b):
                self._move_to(known[-1].a, b)
                continue
            is_thorough = not b.is_sum_over_ranks and (misses < _MOST_THOROUGH_MISSES or misses % _THOROUGH_EVERY == 0)
            matches = self._search_nearby(b, reach, ALL_CUT_COUNTS if is_thorough else (NO_CUT,))
            if is_thorough and not _has_clear_match(matches):
                matches += self._search_widely(b, wide_reach)
            misses = 0 if any(match.is_beyond_chance for match in matches) else misses + 1
            matches += self._match_further_parts(matches)
            ranked = sorted(((self._rate(match), match) for match in matches), key=lambda entry: entry[0])
            yield from ranked
            if ranked and ranked[0][1].is_beyond_chance:
                self._move_to(ranked[0][1].a, b)

    def _search_nearby(self, b: RunTensor, reach: int, cut_counts: tuple[int, ...]) -> list[TensorMatch]:
        """Return the matches near the last partner, and, unless one is exact, those with a similar distribution."""
        nearby = self._list_near_last_partner(reach)
        if (earlier := self._partner_by_name.get(b.name)) is not None:
            nearby += [earlier, self._next_with_same_name.get(earlier, earlier)]
        matches = self._search(list(dict.fromkeys(nearby)), b, cut_counts)
        if not any(match.distance < 1e-5 for match in matches):
            distant = [a for a in self._by_distribution.find_similar(b) if a not in nearby]
            matches += _keep_clear(self._matcher.find_matches(distant, b, NO_CUT))
        return matches

    def _search_widely(self, b: RunTensor, reach: int) -> list[TensorMatch]:
        """Return the clear matches far around the last partner, and among the last tensors of A."""
        return _keep_clear(self._search(self._list_near_last_partner(reach) + self._tensors_a[-_NEARBY // 2 :], b))

    def _search(
        self, candidates: list[RunTensor], b: RunTensor, cut_counts: tuple[int, ...] = ALL_CUT_COUNTS
    ) -> list[TensorMatch]:
        """Return the matches among the candidates. More cuts are tried only while some of `b` has no match."""
        matches: list[TensorMatch] = []
        for cut_count in cut_counts:
            # To cut more off `b` than an earlier match does would only leave out the place where `b` is wrong.
            sizes_by_name = {match.a.name: match.layout.b.size for match in matches}
            deeper = self._matcher.find_matches(candidates, b, cut_count)
            matches += [match for match in deeper if match.layout.b.size >= sizes_by_name.get(match.a.name, 0)]
            if _is_covered(b, matches):
                break
        return matches

    def _match_further_parts(self, matches: list[TensorMatch]) -> Iterator[TensorMatch]:
        """Yield matches for the other parts of a tensor of B, of which `matches` cover only a part.

        Run A may have computed those parts in other steps or ranks, under the same name as the first part.
        """
        for match in _keep_clear(matches):
            latest = match
            for _ in range(match.b.element_count // match.layout.b.size * 8 if match.layout.b.cuts else 0):
                following = self._next_with_same_name.get(latest.a)
                further = [] if following is None else _keep_clear(self._search([following], match.b))
                if not further or further[0].layout.b == latest.layout.b:
                    break
                latest = further[0]
                yield latest

    def _list_near_last_partner(self, reach: int) -> list[RunTensor]:
        """Return the tensors of A that follow the last partner, and then some that come before, nearest first."""
        start = self._position + 1
        return self._tensors_a[start : start + reach] + self._tensors_a[max(start - reach // 2, 0) : start][::-1]

    def _rate(self, match: TensorMatch) -> float:
        """Return the match's distance, raised a little if A's tensor lies before the last partner or far after it.

        The place thus decides between matches that are equally close.
        """
        steps_ahead = self._position_of(match.a) - self._position
        penalty = 0.5 if steps_ahead <= 0 else 0.4 * steps_ahead / (steps_ahead + _NEARBY)
        # A tensor in a KV cache is only a copy, and the original shows better where a difference arose.
        if match.a.is_stored_in_argument:
            penalty += 1
        return (match.distance + 1e-7) * (1 + penalty)

    def _move_to(self, a: RunTensor, b: RunTensor) -> None:
        """Note that `a` is the partner of `b`, so that the next search starts from there."""
        self._position = self._position_of(a)
        self._partner_by_name[b.name] = a

    def _position_of(self, a: RunTensor) -> int:
        return bisect_left(self._positions_a, a.position_in_run)


class _DistributionIndex:
    """Finds the tensors that have as many values as a given one, and a similar distribution of values."""

    def __init__(self, tensors: list[RunTensor], matcher: TensorMatcher) -> None:
        self._values = matcher.values
        self._by_element_count: dict[int, list[RunTensor]] = defaultdict(list)
        for tensor in tensors:
            self._by_element_count[tensor.element_count].append(tensor)
        # For each element count, a row from `_summarise` for each tensor. `_sorted_summaries` sorts the rows, and the
        # tensors with them, by their root mean square.
        self._summaries: dict[int, Array] = {}

    def find_similar(self, b: RunTensor) -> list[RunTensor]:
        if b.element_count not in self._by_element_count:
            return []
        summaries = self._sorted_summaries(b.element_count)
        summary = self._summarise(b)
        start = max(int(np.searchsorted(summaries[:, 0], summary[0])) - _RANKED_NEIGHBOURS // 2, 0)
        gaps = np.abs(summaries[start : start + _RANKED_NEIGHBOURS] - summary).sum(axis=1)
        tensors = self._by_element_count[b.element_count]
        return [tensors[start + offset] for offset in np.argsort(gaps)[:_SIMILAR_DISTRIBUTIONS]]

    def _sorted_summaries(self, count: int) -> Array:
        if count not in self._summaries:
            tensors = self._by_element_count[count]
            summaries = np.array([self._summarise(tensor) for tensor in tensors])
            order = np.argsort(summaries[:, 0])
            self._by_element_count[count] = [tensors[position] for position in order]
            self._summaries[count] = np.asfortranarray(summaries[order])
        return self._summaries[count]

    def _summarise(self, tensor: RunTensor) -> Array:
        """Return the root mean square, the mean, the minimum and the maximum of the tensor's finite values."""
        # A fingerprint is a few numbers about the values. Its `projected_norm` leaves out NaN, Inf and mask values.
        fingerprint = self._values.fingerprint(tensor)
        if fingerprint is None:
            return np.zeros(4)
        root_mean_square = fingerprint.projected_norm / tensor.element_count**0.5
        return np.array([root_mean_square, fingerprint.mean, fingerprint.min, fingerprint.max])


def _link_equal_names(tensors: list[RunTensor]) -> dict[RunTensor, RunTensor]:
    """Return, for each tensor, the next one that has its name."""
    latest: dict[str, RunTensor] = {}
    links = {}
    for tensor in tensors:
        if not tensor.is_sum_over_ranks:
            if tensor.name in latest:
                links[latest[tensor.name]] = tensor
            latest[tensor.name] = tensor
    return links


def _keep_clear(matches: list[TensorMatch]) -> list[TensorMatch]:
    """Return the clear matches: those that are close, and not by chance."""
    return [match for match in matches if match.is_beyond_chance and match.distance < _CLEARLY_ALIKE]


def _is_covered(b: RunTensor, matches: list[TensorMatch]) -> bool:
    """Return whether clear matches cover all of a tensor, or all but some of its rows (tokens or sequences)."""
    regions = {match.layout.b._replace(order=None): match.a for match in matches if match.distance < _CLEARLY_ALIKE}
    for region, a in regions.items():
        if all(region.is_cut_along_rows(cut, a.shape) for cut in region.cuts):
            return True
    return sum(region.size for region in regions) >= b.element_count


def _has_clear_match(matches: list[TensorMatch]) -> bool:
    return any(match.distance < _CLEARLY_ALIKE for match in matches)
