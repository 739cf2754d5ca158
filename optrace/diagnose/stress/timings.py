"""Estimating how long a call would take, from the times of similar calls with other sizes."""

import math
from typing import NamedTuple

# A call is affordable if it takes at most this long, or at most this many times as long as the quickest call.
_AFFORDABLE_SECONDS = 1.0
_TIMES_THE_QUICKEST = 8
_SHORTEST_SECONDS = 0.004  # Shorter times count as this, so that the noise in them decides nothing.


class CallExtent(NamedTuple):
    """How large a call is."""

    lengths: tuple[int, ...]  # one for each size that can change on its own, such as m, n and k in a matrix product
    element_count: int

    def growth_from(self, old: "CallExtent") -> float:
        """Return how many times more work this call is than the old one.

        The work may grow with the number of elements, or with the product of the lengths. The larger factor is used.
        """
        pairs = zip(self.lengths, old.lengths, strict=True)
        by_lengths = math.prod(max(1.0, length / max(old_length, 1)) for length, old_length in pairs)
        return max(by_lengths, self.element_count / max(old.element_count, 1))


class CallTimings:
    """The seconds that calls of each extent have taken."""

    def __init__(self) -> None:
        self._seconds: dict[CallExtent, float] = {}

    def note(self, extent: CallExtent, seconds: float) -> None:
        seconds = max(seconds, _SHORTEST_SECONDS)
        self._seconds[extent] = min(seconds, self._seconds.get(extent, seconds))

    @property
    def affordable_seconds(self) -> float:
        """The longest that a call may be expected to take, and still be worth trying."""
        return max(_AFFORDABLE_SECONDS, _TIMES_THE_QUICKEST * min(self._seconds.values(), default=0.0))

    def estimate(self, extent: CallExtent, power: float = 1) -> float:
        """Return the seconds for a call, if time grows as this power of the work. With no timings, return 0."""
        return min(
            (seconds * extent.growth_from(timed) ** power for timed, seconds in self._seconds.items()), default=0.0
        )
