"""Counts of what this process has recorded and missed, for the summary at exit."""

import os
from collections import Counter

from optrace.recording.settings import Settings
from optrace.runtime.bounded_cache import BoundedCache


class Tally:
    """What has happened in all of the process's capture so far."""

    def __init__(self) -> None:
        self.settings: dict[Settings, None] = {}  # an ordered set of those that capture ran with; the latest is last
        self.called_ops: set[str] = set()  # recorded or not
        self.unmatched_patches: set[str] = set()  # `--patch` targets that have found no function
        self.unattached_hooks: set[str] = set()  # `--hook` frameworks that have not been imported
        self.reset_counts()

    def reset_counts(self) -> None:
        self.calls = 0
        self.cases = 0
        self.calls_without_values: Counter[str] = Counter()  # by reason
        self.dropped_calls: Counter[str] = Counter()  # by cause
        self.unseen_calls: Counter[str] = Counter()  # by a description of what could not be seen
        self._recent_case_ids: BoundedCache[str, None] = BoundedCache(1 << 16)

    def add_settings(self, settings: Settings) -> None:
        self.settings.pop(settings, None)
        self.settings[settings] = None

    def count_case(self, case_id: str) -> None:
        """Count a case that was written. It counts once, even if several `capture` blocks write it."""
        if case_id not in self._recent_case_ids:
            self.cases += 1
        self._recent_case_ids.put(case_id, None)


tally = Tally()
os.register_at_fork(after_in_child=tally.reset_counts)
