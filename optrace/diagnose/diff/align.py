"""Lining two runs up: each call gets its partner in the other run, if it has one.

Calls are paired on the best evidence first. What lies between two pairs is then paired on the next best.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias

from optrace.diagnose.diff.match_keys import MatchKeys
from optrace.diagnose.steps import Step

Key: TypeAlias = Callable[[Step], Hashable]
Pairs: TypeAlias = Iterable[tuple[int, int]]
Matcher: TypeAlias = Callable[[Sequence[Hashable], Sequence[Hashable]], Pairs]
Pass: TypeAlias = tuple[Key, Matcher]


def align(a: list[Step], b: list[Step]) -> None:
    """Set the steps' partners, rank by rank."""
    like, theirs = MatchKeys(), _grouped(b, lambda step: step.place.rank)
    for rank, ours in _grouped(a, lambda step: step.place.rank).items():
        if all(len(set(map(_thread, steps))) <= 1 for steps in (ours, theirs[rank])):
            _in_order(ours, theirs[rank], like)
        else:
            _in_any_order(ours, theirs[rank], like)


def _in_any_order(a: list[Step], b: list[Step], like: MatchKeys) -> None:
    """Threads and workers interleave, and share out their work, differently in each run."""
    left, right = a, b
    for key in (like.case, like.inputs, like.sketch):
        for i, j in _equally_often([*map(key, left)], [*map(key, right)]):
            _join(left[i], right[j])
        left, right = _single(left), _single(right)
    ours, theirs = _grouped(left, _thread), _grouped(right, _thread)
    shared = Counter((_thread(step), _thread(step.partner)) for step in a if step.partner)
    for (first, second), _ in shared.most_common():
        if first in ours and second in theirs:
            _in_order(ours.pop(first), theirs.pop(second), like)
    left, right = ([s for own in _grouped(_single(steps), _thread).values() for s in own] for steps in (left, right))
    _in_order(left, right, like)
    for i, j in _in_turn([*map(like.module, left := _single(left))], [*map(like.module, right := _single(right))]):
        _join(left[i], right[j])


def _in_order(a: list[Step], b: list[Step], like: MatchKeys) -> None:
    passes: list[Pass] = [(like.case, _anchors), (like.inputs, _anchors), (like.sketch, _anchors)]
    ours, theirs = ({like.site(step) for step in {s.place: s for s in steps}.values()} for steps in (a, b))
    if ours <= theirs or theirs <= ours:  # if not, the program was edited, and equal lines mean nothing
        passes.append((like.site, _nearest))
    passes += [(like.module, _nearest_runs), (like.module, _nearest), (like.shapes, _nearest), (like.op, _nearest)]
    _refine(a, b, passes)


def _refine(a: list[Step], b: list[Step], passes: list[Pass]) -> None:
    if len(a) == len(b) and all(x.place[:2] == y.place[:2] for x, y in zip(a, b, strict=True)):
        for x, y in zip(a, b, strict=True):
            _join(x, y)
    elif a and b and passes:
        (key, match), start_a, start_b = passes[0], 0, 0
        for i, j in match([*map(key, a)], [*map(key, b)]):
            _join(a[i], b[j])
            if i > start_a and j > start_b:
                _refine(a[start_a:i], b[start_b:j], passes[1:])
            start_a, start_b = i + 1, j + 1
        _refine(a[start_a:], b[start_b:], passes[1:])


def _in_turn(a: Sequence[Hashable], b: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Each key's first occurrences, its second, and so on."""
    places = defaultdict[Hashable, list[int]](list)
    for j in reversed(range(len(b))):
        places[b[j]].append(j)
    return ((i, places[key].pop()) for i, key in enumerate(a) if key is not None and places.get(key))


def _equally_often(a: Sequence[Hashable], b: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Where one run has a key more often, the key does not say which occurrence is the extra one."""
    ours, theirs = Counter(a), Counter(b)
    return ((i, j) for i, j in _in_turn(a, b) if ours[a[i]] == theirs[a[i]])


def _anchors(a: Sequence[Hashable], b: Sequence[Hashable]) -> Pairs:
    """The most pairs that keep both runs' order: a longest increasing subsequence, by patience sorting."""
    pairs, tops, tails, before = list(_equally_often(a, b)), list[int](), list[int](), list[int]()
    for index, (_, j) in enumerate(pairs):
        pile = bisect_left(tops, j)
        tops[pile : pile + 1], tails[pile : pile + 1] = [j], [index]
        before.append(tails[pile - 1] if pile else -1)
    chain, index = [], tails[-1] if tails else -1
    while index >= 0:
        chain.append(pairs[index])
        index = before[index]
    return reversed(chain)


def _nearest(a: Sequence[Hashable], b: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Walk both runs, and where they part, skip the fewest calls that bring them together again."""
    i = j = 0
    while i < len(a) and j < len(b):
        if a[i] != b[j]:
            if (found := _reunion(a, b, i, j)) is None:
                return
            i, j = found
        yield i, j
        i, j = i + 1, j + 1


def _reunion(a: Sequence[Hashable], b: Sequence[Hashable], i: int, j: int) -> tuple[int, int] | None:
    ours, theirs = dict[Hashable, int](), dict[Hashable, int]()
    for skipped in range(max(len(a) - i, len(b) - j)):
        x, y = min(i + skipped, len(a) - 1), min(j + skipped, len(b) - 1)
        ours.setdefault(a[x], x)
        theirs.setdefault(b[y], y)
        if found := [(ours[key], theirs[key]) for key in (a[x], b[y]) if key in ours and key in theirs]:
            return min(found, key=sum)
    return None


def _nearest_runs(a: Sequence[Hashable], b: Sequence[Hashable]) -> Pairs:
    """Three calls in a row, since one alone may well recur by chance among the extra ones."""
    return _nearest(*([*map(hash, zip(keys, keys[1:], keys[2:], strict=False))] for keys in (a, b)))


def _join(a: Step, b: Step) -> None:
    a.partner, b.partner = b, a


def _single(steps: list[Step]) -> list[Step]:
    return [step for step in steps if step.partner is None]


def _thread(step: Step) -> Hashable:
    return step.place.pid, step.place.thread


def _grouped(steps: list[Step], key: Key) -> dict[Hashable, list[Step]]:
    groups = defaultdict[Hashable, list[Step]](list)
    for step in steps:
        groups[key(step)].append(step)
    return groups
