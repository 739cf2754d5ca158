"""Shrinking one tie as far as the failure allows."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from optrace.diagnose.reduce.oracle import Oracle
from optrace.diagnose.variants.ties import Tie
from optrace.diagnose.variants.variant import Keep, Variant

_QUICK = 130  # lengths up to here cost little, and show most bugs in tiling


def lengths_below(size: int) -> list[int]:
    """Those at which kernels change their ways: around powers of two, with this size's remainder, and divisors."""
    powers = [2**k for k in range(size.bit_length())]
    around = (n for p in powers for n in (p - 1, p, p + 1, size % p, p + size % p))
    divisors = (n for d in range(1, 65) if size % d == 0 for n in (d, size // d))
    return sorted(n for n in {*range(1, 9), *around, *divisors} if 0 < n < size)


@dataclass
class Shrinker:
    tie: Tie
    oracle: Oracle

    @property
    def size(self) -> int:
        return self.tie.size(self.oracle.best)

    def quickly(self) -> None:
        """Few tries at large sizes: a short start, or else the half that has the culprit."""
        if not any(self._takes((range(n),)) for n in lengths_below(self.size) if n <= _QUICK):
            while self.size > _QUICK and self._drop_a_piece(2):
                pass

    def thoroughly(self) -> None:
        self._shortest(lambda size, n: (range(n),))
        self._shortest(lambda size, n: (range(size - n, size),))
        while self.size > 2 and (self._drop_a_piece(3) or self._drop_a_piece(8)):
            pass  # the failure needs elements that lie far apart

    def _shortest(self, window: Callable[[int, int], Keep]) -> None:
        """Failure seldom grows with length in step, so climb to the first that fails, and only then bisect."""
        start, size = self.oracle.best, self.size
        for low, high in pairwise([0, *(n for n in lengths_below(size) if n < size - 1), size - 1]):
            if high and self._takes(window(size, high), start):
                while high - low > 1:
                    middle = (low + high) // 2
                    low, high = (low, middle) if self._takes(window(size, middle), start) else (middle, high)
                return

    def _drop_a_piece(self, pieces: int) -> bool:
        size = self.size
        edges = sorted({size * i // pieces for i in range(pieces + 1)})
        keeps = (tuple(filter(None, (range(start), range(end, size)))) for start, end in pairwise(edges))
        return any(map(self._takes, reversed(list(keeps))))

    def _takes(self, keep: Keep, start: Variant | None = None) -> bool:
        start = start or self.oracle.best
        cut = self.tie.cut(start, keep)
        if cut is None:
            return False
        # Integers are left alone if they may be: they could be data. With no reference to object, they may not.
        moved = cut.reindexed(self.tie.size(start), keep)
        if moved is not cut and self.oracle.has_reference and self.oracle.takes(cut):
            return True
        return self.oracle.takes(moved)
