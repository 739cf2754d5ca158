"""Guessing how long a call would take, from the times of the calls that have passed.

A call's *lengths* are those of its dimensions: the sets of sizes that change together.
An *attempt* is one derived call, or one sequence of calls, on which the kernel is judged.
"""

import math
from typing import NamedTuple

_LONGEST_ATTEMPT = 1.0  # seconds, unless even the quickest call is slow
_SHORTEST_TIME = 0.004  # Shorter times count as this, so that the noise in them decides nothing.
_TIMES_THE_QUICKEST = 8


class CallExtent(NamedTuple):
    """How large a call is."""

    lengths: tuple[int, ...]
    element_count: int

    def growth_from(self, old: "CallExtent") -> float:
        """Return the factor by which the work grows, if it is in proportion to the elements or to each length."""
        pairs = zip(self.lengths, old.lengths, strict=True)
        by_lengths = math.prod(max(1.0, length / max(old_length, 1)) for length, old_length in pairs)
        return max(by_lengths, self.element_count / max(old.element_count, 1))


class CallTimings:
    """The seconds that calls of each extent have taken."""

    def __init__(self) -> None:
        self._seconds: dict[CallExtent, float] = {}

    def note(self, extent: CallExtent, seconds: float) -> None:
        seconds = max(seconds, _SHORTEST_TIME)
        self._seconds[extent] = min(seconds, self._seconds.get(extent, seconds))

    @property
    def affordable_seconds(self) -> float:
        """The seconds that one attempt may be expected to take."""
        return max(_LONGEST_ATTEMPT, _TIMES_THE_QUICKEST * min(self._seconds.values(), default=0.0))

    def estimate(self, extent: CallExtent, power: float = 1) -> float:
        """Return the seconds for a call, if time grows as this power of the work. With no timings, return 0."""
        return min(
            (seconds * extent.growth_from(timed) ** power for timed, seconds in self._seconds.items()), default=0.0
        )
