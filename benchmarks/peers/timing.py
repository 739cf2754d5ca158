"""Interleaved timing, and the rows of the table."""

import gc
import statistics
import time
import tracemalloc
from dataclasses import dataclass


def interleaved(rounds, between=lambda: None, **contestants):
    """Each one's median seconds over the rounds, after one to warm up. They take turns to go first."""
    times = {name: [] for name in contestants}
    order = list(contestants)
    for _ in range(rounds + 1):
        for name in (order := order[1:] + order[:1]):
            between()
            gc.collect()
            start = time.perf_counter()
            contestants[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def added(times, per=1):
    """The time beyond that of the contestant called `plain`."""
    return {name: (seconds - times["plain"]) / per for name, seconds in times.items() if name != "plain"}


def allocated(work):
    """The most that Python and NumPy held at once."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def megabytes(size):
    return f"{size / 1e6:,.{0 if size > 1e7 else 2}f} MB"


def duration(seconds):
    scale, unit = next(((s, u) for s, u in ((1, "s"), (1e-3, "ms")) if seconds >= s), (1e-6, "µs"))
    return f"{seconds / scale:.3g} {unit}"


@dataclass
class Result:
    """Two costs. The ratio is the peer's over ours, so more is better."""

    work: str
    ours: float
    peer: str
    theirs: float
    target: float | None
    show: object = duration

    @property
    def is_met(self):
        return self.target is None or self.theirs >= self.target * self.ours

    def __str__(self):
        goal = ("", "") if self.target is None else (f"{self.target:.2g}x", "yes" if self.is_met else "no")
        ratio = self.theirs / self.ours
        cells = (self.work, self.show(self.ours), f"{self.peer}: {self.show(self.theirs)}")
        return "| " + " | ".join((*cells, f"{ratio:,.{2 if ratio < 100 else 0}f}x", *goal)) + " |"
