"""Ways to match the items of two sequences of keys.

A key is any hashable value. A match is a pair `(i, j)` of positions at which sequence `a` and sequence `b` have equal
keys. Each function gives its matches in the order of `a`, and uses no position twice.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeAlias

Keys: TypeAlias = Sequence[Hashable]
Matches: TypeAlias = Iterator[tuple[int, int]]

_NO_MATCH = -1


def match_occurrences(a: Keys, b: Keys) -> Matches:
    """Match each key's first occurrences in `a` and `b`, then its second ones, and so on. None matches nothing."""
    unused_positions: dict[Hashable, list[int]] = defaultdict(list)  # in `b`, with the earliest last
    for j in reversed(range(len(b))):
        if b[j] is not None:
            unused_positions[b[j]].append(j)
    for i, key in enumerate(a):
        if unused_positions.get(key):
            yield i, unused_positions[key].pop()


def match_equally_frequent(a: Keys, b: Keys) -> Matches:
    """Match the occurrences of only those keys that `a` and `b` have equally often.

    If one sequence has a key more often, the key does not tell which of its occurrences is the extra one.
    """
    counts_a = Counter(a)
    counts_b = Counter(b)
    shared_keys = {key for key, count in counts_a.items() if counts_b.get(key) == count}
    return match_occurrences(a, [key if key in shared_keys else None for key in b])


def match_longest_chain(a: Keys, b: Keys) -> Matches:
    """Return the longest chain of matches that is in the same order in `a` and in `b`.

    The matches are chosen among those of `match_equally_frequent`. The chain is a longest increasing subsequence of
    their positions in `b`, and it is found by patience sorting.
    """
    matches = list(match_equally_frequent(a, b))
    # Item n of these two lists is about the chain of n + 1 matches that, so far, ends earliest in `b`.
    last_positions: list[int] = []  # where it ends in `b`
    last_matches: list[int] = []  # the index of its last match
    previous_matches: list[int] = []  # for each match, the index of the one before it in its chain
    for index, (_, j) in enumerate(matches):
        length_before = bisect_left(last_positions, j)
        previous_matches.append(last_matches[length_before - 1] if length_before else _NO_MATCH)
        if length_before == len(last_positions):
            last_positions.append(j)
            last_matches.append(index)
        else:
            last_positions[length_before] = j
            last_matches[length_before] = index

    chain = []
    index = last_matches[-1] if last_matches else _NO_MATCH
    while index != _NO_MATCH:
        chain.append(matches[index])
        index = previous_matches[index]
    return reversed(chain)


def match_nearest(a: Keys, b: Keys) -> Matches:
    """Walk along both sequences. Where their keys differ, skip the fewest items that lead to equal keys again."""
    i = j = 0
    while i < len(a) and j < len(b):
        if a[i] != b[j]:
            match = _find_next_match(a, b, i, j)
            if match is None:
                return
            i, j = match
        yield i, j
        i += 1
        j += 1


def match_nearest_triples(a: Keys, b: Keys) -> Matches:
    """Match as `match_nearest` does, but only where three keys in a row are equal. One alone may be equal by chance."""
    return match_nearest(_hash_triples(a), _hash_triples(b))


def _hash_triples(keys: Keys) -> Keys:
    return [hash(triple) for triple in zip(keys, keys[1:], keys[2:], strict=False)]


def _find_next_match(a: Keys, b: Keys, start_a: int, start_b: int) -> tuple[int, int] | None:
    """Return the match that is nearest after these positions, by looking ahead in both sequences at the same pace."""
    first_in_a: dict[Hashable, int] = {}
    first_in_b: dict[Hashable, int] = {}
    for skipped in range(max(len(a) - start_a, len(b) - start_b)):
        i = min(start_a + skipped, len(a) - 1)
        j = min(start_b + skipped, len(b) - 1)
        first_in_a.setdefault(a[i], i)
        first_in_b.setdefault(b[j], j)
        shared_keys = [key for key in (a[i], b[j]) if key in first_in_a and key in first_in_b]
        if shared_keys:
            return min([(first_in_a[key], first_in_b[key]) for key in shared_keys], key=sum)
    return None
