"""Shrinking one *tie*, a set of equal sizes that change together, for as long as the kernel still fails.

A *variant* is a changed copy of the case, and `state.simplest_failing` is the simplest variant so far that still fails
in the same way. `state.adopt_if_same_failure` runs a variant, and makes it the simplest if it fails in that way too.
`KeptRanges` are the ranges of positions along an axis that are kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from optrace.diagnose.reduce.state import FailureSearch
from optrace.diagnose.variants.ties import TiedSizes
from optrace.diagnose.variants.variant import KeptRanges, Variant

_CHEAP_LENGTH = 130  # Lengths up to this are cheap to try, and show most bugs at the edges of blocks.
_SHORT_LENGTHS = range(1, 9)
_SMALL_DIVISORS = range(1, 65)


def likely_lengths_below(size: int) -> list[int]:
    """Return, in ascending order, the shorter lengths at which a kernel is likeliest to behave differently.

    They lie around powers of two, leave the same remainder as `size` does, or divide it.
    """
    lengths = set(_SHORT_LENGTHS)
    for exponent in range(size.bit_length()):
        power = 2**exponent
        lengths.update((power - 1, power, power + 1, size % power, power + size % power))
    for divisor in _SMALL_DIVISORS:
        if size % divisor == 0:
            lengths.update((divisor, size // divisor))
    return sorted(length for length in lengths if 0 < length < size)


@dataclass
class TieShrinker:
    """Tries shorter versions of a tie. Each one that still fails becomes `state.simplest_failing`."""

    tie: TiedSizes
    state: FailureSearch

    @property
    def size(self) -> int:
        """The current value of the tie's sizes."""
        return self.tie.length_in(self.state.simplest_failing)

    def shrink_quickly(self) -> None:
        """Shrink with few tries at large sizes: keep only the first few elements, or else halve again and again."""
        for length in likely_lengths_below(self.size):
            if length <= _CHEAP_LENGTH and self._try_keeping((range(length),), self.state.simplest_failing):
                return
        while self.size > _CHEAP_LENGTH and self._drop_one_of(2):
            continue

    def shrink_thoroughly(self) -> None:
        """Keep the shortest prefix that fails, then the shortest suffix of that, then drop pieces from the middle."""
        self.keep_shortest_prefix()
        self._keep_shortest(lambda size, length: (range(size - length, size),))
        while self.size > 2 and (self._drop_one_of(3) or self._drop_one_of(8)):
            continue

    def keep_shortest_prefix(self) -> None:
        """Keep the shortest prefix that fails."""
        self._keep_shortest(lambda size, length: (range(length),))

    def _keep_shortest(self, part_to_keep: Callable[[int, int], KeptRanges]) -> None:
        """Keep the shortest part of the axis that fails. `part_to_keep(size, length)` gives a part's positions.

        A longer part need not fail just because a shorter one does, so bisecting alone could miss the shortest.
        Lengths are tried in ascending order until one fails, and only the last step is bisected.
        """
        start, size = self.state.simplest_failing, self.size

        def fails_with(length: int) -> bool:
            return self._try_keeping(part_to_keep(size, length), start)

        lengths = [length for length in likely_lengths_below(size) if length < size - 1]
        for passing, failing in pairwise([0, *lengths, size - 1]):
            if failing > 0 and fails_with(failing):
                _bisect(passing, failing, fails_with)
                return

    def _drop_one_of(self, piece_count: int) -> bool:
        """Cut the axis into equal pieces, and drop one that the failure does not need. Return whether there was one."""
        size = self.size
        edges = sorted({size * piece // piece_count for piece in range(piece_count + 1)})
        for start, end in reversed(list(pairwise(edges))):
            rest = tuple(part for part in (range(start), range(end, size)) if len(part) > 0)
            if self._try_keeping(rest, self.state.simplest_failing):
                return True
        return False

    def _try_keeping(self, positions: KeptRanges, variant: Variant) -> bool:
        """Cut the tie down to these positions. Return whether the result still fails, and so was adopted."""
        shorter = self.tie.resize(variant, positions)
        if shorter is None:
            return False
        # Any index tensors are renumbered, so that they still point into the shorter axis.
        with_renumbered_indices = shorter.with_indices_renumbered(self.tie.length_in(variant), positions)
        # Integers may be data and not indices, so they are first tried as they are. That is safe only if there is a
        # reference, which would refuse an index that is out of range.
        if (
            with_renumbered_indices is not shorter
            and self.state.has_reference
            and self.state.adopt_if_same_failure(shorter)
        ):
            return True
        return self.state.adopt_if_same_failure(with_renumbered_indices)


def _bisect(passing: int, failing: int, fails_with: Callable[[int], bool]) -> None:
    """Search between two lengths for the shortest that fails. `fails_with` itself keeps each failing variant."""
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if fails_with(middle):
            failing = middle
        else:
            passing = middle
