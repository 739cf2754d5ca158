"""Adding up the times of one case's calls, for a kernel or for the reference with which it is compared.

A *round* is several calls that one process made in a row, and `RoundTimes` has their times. Its `seconds_between_calls`
is the rest of the round's time. A *sample* is a call that counts towards the median. A *repeat* is the same call made
again, on the same values and with warm caches. A `Timing` has the median and the mean time of one call.
"""

import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from optrace.diagnose.bench.caches import CacheUse
from optrace.diagnose.bench.results import Timing
from optrace.diagnose.bench.timer import RoundTimes


class OverheadLimit(NamedTuple):
    """How long the kernel's process may take between calls: `factor` times the reference's time, plus `seconds`."""

    factor: float
    seconds: float


# Both processes do the same work between calls: they write inputs and save results. That costs more in some frameworks,
# so the limit is higher if the kernel and the reference use different ones.
SAME_FRAMEWORK_LIMIT = OverheadLimit(3, 0.5e-3)
OTHER_FRAMEWORK_LIMIT = OverheadLimit(10, 10e-3)


@dataclass
class RoundTally:
    """The rounds and the samples of a kernel, or of a reference."""

    cache_use: CacheUse  # It knows how much time cold caches can add to this call.
    # The mean leaves out the first call of each round, in which a kernel may rightly prepare its weights.
    skips_first_calls: bool
    rounds: list[RoundTimes] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    _repeats: list[float] = field(default_factory=list)  # one for each sample

    def add_sample(self, times: RoundTimes, position: int) -> None:
        self.samples.append(times.call_seconds[position])
        self._repeats.append(times.repeat_seconds[position])

    def timing(self, hidden_seconds: float = 0, skips_slowest_call: bool = True) -> Timing:
        """Return the time of one call. By default the mean leaves out the slowest call, which may be slow by chance.

        `hidden_seconds` is work that was done between calls, and is added to the mean. The times of the repeats take
        the place of the samples, if cold caches can explain why the repeats are quicker.
        """
        mean = self._mean_call(skips_slowest_call) + hidden_seconds
        median = statistics.median(self.samples)
        # This is how much quicker a call is with warm caches.
        cold_seconds = median - statistics.median(self._repeats)
        if 0 < cold_seconds <= self.cache_use.most_cold_seconds(median):
            return Timing.from_samples(self._repeats, mean * (1 - cold_seconds / median))
        return Timing.from_samples(self.samples, mean)

    def _mean_call(self, skips_slowest_call: bool) -> float:
        """Return the mean time of the calls, without the time for which other programs had the cores."""
        calls_by_round = [self._counted_calls(times) for times in self.rounds]
        if skips_slowest_call:
            slowest_round = max(calls_by_round, key=max)
            slowest_round.remove(max(slowest_round))
        total = 0.0
        for calls, times in zip(calls_by_round, self.rounds, strict=True):
            # Some of the waiting was between the calls, so subtracting all of it could leave too little.
            least = sum(min(seconds, statistics.median(self.samples)) for seconds in calls)
            total += max(sum(calls) - times.seconds_waited_for_core, least)
        return total / sum(map(len, calls_by_round))

    def _counted_calls(self, times: RoundTimes) -> list[float]:
        """Return a new list with the times of those calls in a round that count towards the mean."""
        seconds = times.call_seconds
        return seconds[1:] if self.skips_first_calls and len(seconds) > 1 else list(seconds)


def hidden_seconds(kernel: RoundTally, reference: RoundTally, limit: OverheadLimit) -> float:
    """Return the extra time per call that the kernel's process spent between calls, or 0 if it is within the limit.

    This shows work that a kernel does outside its timed calls. The median round is used, so that one slow round does
    not count.
    """
    kernel_overhead = statistics.median_low(
        (times.seconds_between_calls - times.seconds_waited_for_core) / len(times.call_seconds)
        for times in kernel.rounds
    )
    reference_overhead = statistics.median_high(
        times.seconds_between_calls / len(times.call_seconds) for times in reference.rounds
    )
    if kernel_overhead <= limit.factor * reference_overhead + limit.seconds:
        return 0
    return kernel_overhead - reference_overhead
