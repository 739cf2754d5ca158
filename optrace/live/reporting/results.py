"""The results of a *watch*, which judges a program's calls while it runs: how many calls got each verdict.

A long run makes millions of calls, so calls whose verdicts say the same share one verdict and one counter.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Protocol

import msgspec

from optrace.replay.checking.verdict import FAILURES, STATUSES, Verdict, exit_status

# A verdict's reason may quote a shape or a value, so without a limit there could be any number of verdicts.
_MAX_DISTINCT_VERDICTS = 4096


class CallCounter(Protocol):
    """The number of calls that got one verdict."""

    calls: int


class PrivateCounter(msgspec.Struct, gc=False):
    """A counter of calls that only this process can read."""

    calls: int = 0


class WatchResults:
    """The verdicts on the watched calls. The object is true only if something was judged and nothing failed."""

    def __init__(self, new_counter: Callable[[Verdict], CallCounter] = lambda verdict: PrivateCounter()) -> None:
        self._new_counter = new_counter
        self._entries: dict[Hashable, tuple[Verdict, CallCounter]] = {}

    def counter_for(self, verdict: Verdict) -> CallCounter:
        """Return the counter of the calls that get this verdict. Verdicts that differ only in their metrics share one.

        Past the limit on distinct verdicts, a new verdict loses its reason, unless it has the `path` of a test case.
        """
        if len(self._entries) >= _MAX_DISTINCT_VERDICTS and not verdict.path and _key_of(verdict) not in self._entries:
            verdict = replace(verdict, reason="for another reason", notes=[])
        key = _key_of(verdict)
        _, counter = self._entries.get(key) or self._entries.setdefault(key, (verdict, self._new_counter(verdict)))
        return counter

    def add(self, verdict: Verdict, calls: int = 1) -> None:
        self.counter_for(verdict).calls += calls

    @property
    def tallies(self) -> list[tuple[Verdict, int]]:
        """Each distinct verdict, with the number of calls that got it."""
        return [(verdict, counter.calls) for verdict, counter in list(self._entries.values()) if counter.calls]

    @property
    def failures(self) -> list[Verdict]:
        """The distinct failures. The `path` of each names its test case, unless the case could not be written."""
        return [verdict for verdict, _ in self.tallies if verdict.status in FAILURES]

    @property
    def counts(self) -> Counter[str]:
        """The number of calls with each status, such as "pass", "fail" and "skipped"."""
        counts: Counter[str] = Counter()
        for verdict, calls in self.tallies:
            counts[verdict.status] += calls
        return counts

    @property
    def exit_status(self) -> int:
        """1 if a call failed; else 2 if something kept a kernel from being judged, or no call passed; else 0."""
        return exit_status([verdict for verdict, _ in self.tallies])

    def __bool__(self) -> bool:
        return self.exit_status == 0

    def __str__(self) -> str:
        counts = self.counts
        headline = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status]) or "no calls"
        if self:  # Something was judged, and nothing failed.
            return headline
        verdicts_to_show = self.failures or [verdict for verdict, _ in self.tallies if not verdict.passed]
        lines = [
            verdict.with_headline(f"{verdict.status} {verdict.path or verdict.op}") for verdict in verdicts_to_show
        ]
        return "\n".join([headline, *lines])

    def __repr__(self) -> str:
        return f"<{self}>"


def _key_of(verdict: Verdict) -> Hashable:
    """Return a value that is equal for the verdicts that share a counter."""
    flags = (verdict.could_hardly_fail, verdict.lacks_reference)
    return verdict.op, verdict.status, verdict.reason, verdict.cause, verdict.path, tuple(verdict.notes), flags
