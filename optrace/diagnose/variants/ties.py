"""Finding which sizes have to change together, by asking the reference.

It is never asked about a size of 1. It would broadcast that where the kernel need not, and the kernel would
then fail for a reason of our own making.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain, combinations, islice
from typing import NamedTuple, TypeAlias

from optrace.diagnose.reduce.oracle import Oracle
from optrace.diagnose.variants.sizes import LARGEST_SETTING, Axis, Size
from optrace.diagnose.variants.variant import Keep, Variant, length

_MOST_GUESSES = 130  # at how one set of equal sizes divides: all there are for seven

Equals: TypeAlias = tuple[Size, ...]


class Tie(NamedTuple):
    """Equal sizes, and others that shrink by `rate` for each element that those lose."""

    members: Equals
    followers: Equals = ()
    rate: Fraction = Fraction(1)

    def size(self, draft: Variant) -> int:
        return draft.sizes[self.members[0]]

    def cut(self, draft: Variant, keep: Keep, least: int = 1) -> Variant | None:
        """None if a follower would be left with a fraction, or with less than `least`."""
        cuts, lost = dict.fromkeys(self.members, keep), self.size(draft) - length(keep)
        if len({draft.sizes[member] for member in self.members}) > 1:
            return None  # one of them has followed another tie since
        for follower in self.followers:
            old = draft.sizes[follower]
            new = old - lost * self.rate
            if new.denominator != 1 or new < least:
                return None
            start = max(0, min(int(keep[0].start * self.rate), old - int(new)))
            cuts[follower] = (range(start, start + int(new)),) if new <= old else _grown(old, int(new))
        return draft.cut(cuts)


def _grown(old: int, new: int) -> Keep:
    return (range(old),) * (new // old) + (range(new % old),)


def equal_sizes(draft: Variant, among: Iterable[Size] | None = None) -> list[Equals]:
    """The sets of equal sizes that hold an axis of more than one element, largest first."""
    if among is None:
        among = (size for size, value in draft.sizes.items() if isinstance(size, Axis) or value > LARGEST_SETTING)
    by_value = defaultdict[int, list[Size]](list)
    for size in among:
        by_value[draft.sizes[size]].append(size)
    sets = (tuple(by_value[value]) for value in sorted(by_value, reverse=True) if value > 1)
    return [equals for equals in sets if any(_is_telling(size, draft) for size in equals)]


def _is_telling(size: Size, draft: Variant) -> bool:
    """A reference may well ignore a plain integer or a workspace, which the kernel depends on."""
    return isinstance(size, Axis) and draft.layouts[size.tensor].role != "scratch"


def holds(tie: Tie, oracle: Oracle, thorough: bool = True) -> bool:
    """Whether the reference accepts a change of just these sizes."""
    size = tie.size(oracle.best)
    for new in _other_sizes(size, thorough):
        keep = _grown(size, new)
        cut = tie.cut(oracle.best, keep, least=2)
        if cut and oracle.accepts(cut.reindexed(size, keep) if new < size else cut):
            return True
    return False


def _other_sizes(size: int, thorough: bool) -> list[int]:
    """A divisor first, since it keeps most that a size may have to be a multiple of."""
    factor = next((prime for prime in (2, 3, 5, 7) if size % prime == 0 and size > prime), 2)
    sizes = [2 * size if size <= 3 else size // factor]
    if thorough and size > 2:
        sizes += [size - 1, 2 * size] if size <= 8 else [size - 1]
    return list(dict.fromkeys(sizes))


def split(equals: Equals, oracle: Oracle) -> list[Equals]:
    """Sizes may be equal by chance, as in a product of square matrices."""
    draft = oracle.best
    silent = [size for size in equals if not _is_telling(size, draft)]
    is_unclear = any(holds(Tie((size,)), oracle) for size in silent) and holds(Tie(equals), oracle)
    if is_unclear or not oracle.has_reference:
        return [equals]
    parts, rest = [], set(equals)
    for part in islice(_subsets(equals, draft), _MOST_GUESSES):
        if rest > set(part) and holds(Tie(part), oracle):
            parts.append(part)
            rest -= set(part)
    return [*parts, tuple(size for size in equals if size in rest)]


def _subsets(equals: Equals, draft: Variant) -> Iterator[Equals]:
    """The smallest first, after the likeliest: those that broadcasting would line up."""
    aligned = defaultdict[int, list[Size]](list)
    for size in equals:
        if isinstance(size, Axis) and len(equals) > 7:
            aligned[size.dim - len(draft.shapes[size.tensor])].append(size)
    every = chain.from_iterable(combinations(equals, n) for n in range(1, len(equals)))
    return (part for part in chain(map(tuple, aligned.values()), every) if any(_is_telling(s, draft) for s in part))


def with_followers(equals: Equals, others: Sequence[Equals], oracle: Oracle) -> list[Tie]:
    """For sizes that cannot change alone: a convolution's input and `out=`, say, or a width and its heads."""
    draft, ties, rest = oracle.best, [], set(equals)
    outsiders = [size for size, value in draft.sizes.items() if value > 1 and size not in equals]
    parts = [*_subsets(equals, draft), equals] if len(equals) <= 3 else [equals, *combinations(equals, 1)]
    followers = dict.fromkeys([*(other for other in others if other != equals), *combinations(outsiders, 1)])
    guesses = (
        Tie(p, f, rate) for f in followers for p in parts for rate in _rates(draft.sizes[p[0]], draft.sizes[f[0]])
    )
    for tie in islice(guesses, _MOST_GUESSES):
        if rest >= set(tie.members) and holds(tie, oracle, thorough=False):
            ties.append(tie)
            rest -= set(tie.members)
    return ties


def _rates(leader: int, follower: int) -> list[Fraction]:
    """A multiple, a constant difference, or nearly a multiple."""
    exact = [Fraction(follower, leader)] * (follower % leader == 0 or leader % follower == 0)
    return list(dict.fromkeys([*exact, Fraction(1), Fraction(max(1, round(follower / leader)))]))
