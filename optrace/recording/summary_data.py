"""Counts of what this process has recorded and missed, for the summary that is printed at exit.

The process in which capture started is the *summary process*, and prints one summary for all the program's processes.
So each child process also writes its counts to a *counts file*, and the summary process adds them to its own.
"""

import os
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias, cast

from optrace.recording import child_counts
from optrace.recording.child_counts import ChildCount, ChildCountsFile
from optrace.recording.settings import Settings
from optrace.runtime.bounded_cache import BoundedCache

# Besides counts, the summary needs some names, such as those of the ops that were called. Each is kept as a note.
NoteKind: TypeAlias = Literal[
    "folder",  # a folder that capture was told to write to
    "mask",  # a list of op names that selected what to record, as in GEN_CASE_OP_NAME
    "called op",  # an op that the program called, whether or not it was recorded
    "used patch",  # a `--patch` option (a pattern of library functions to record) that matched a function
    "used hook",  # a `--hook` option (a framework whose ops to record) whose framework the program imported
    "chosen steps",  # the text of a `--steps` option, which chooses turns of the program's main loop
    "chosen modules",  # the text of a `--modules` option, which chooses layers of the model
    "chosen ranks",  # the text of a `--ranks` option, which chooses processes of a distributed job
    "used steps",  # an entry of `--steps` that matched a call
    "note on steps",  # a warning about how the steps were counted
    "called module",  # the path of a layer in which an op was called. It is noted only with `--modules`.
    "rank",  # the rank of one of the program's processes. It is noted only with `--ranks`.
]

# Processes often write the same cases. A child lists the ids of its first cases, so that the summary process counts
# each once.
_MOST_LISTED_CASE_IDS = 1000


class _SharedCounts(Counter[str]):
    """Counts of one kind, by name. In a child process, each change is also written to the counts file."""

    kind: str

    def __setitem__(self, name: str, count: int) -> None:
        super().__setitem__(name, count)
        if file := run_summary.open_counts_file():
            file.counter(self.kind, name)[0] = count


class RunSummary:
    """What has happened in all of the process's capture so far."""

    def __init__(self) -> None:
        self.settings: dict[Settings, None] = {}  # an ordered set of all settings that were used; the latest is last
        # Whether the program runs under `optrace watch`. That command reads the counts files even if capture is off.
        self.is_watched = False
        self._notes: dict[tuple[NoteKind, str], None] = {}  # an ordered set
        self.reset_counts()

    def reset_counts(self) -> None:
        self.counts_file: ChildCountsFile | None = None
        self._has_decided_on_file = False  # whether the file is open, or it is known that none is needed
        # Its one item is the number of recorded calls. In a child process, it becomes a view into the counts file.
        self.call_counter: Any = [0]
        self.cases = 0
        self._counts_by_kind: dict[str, Counter[str]] = {}
        self.calls_without_values = self._new_counts("without values")  # by reason
        self.dropped_calls = self._new_counts("dropped")  # calls that optrace failed to record, by cause
        self.unseen_calls = self._new_counts("unseen")  # calls hidden from optrace, as in compiled code, by description
        self.counted_steps = self._new_counts("steps")  # turns of the main loop, by the kind of event that ends one
        self._recent_case_ids: BoundedCache[str, None] = BoundedCache(1 << 16)

    def _new_counts(self, kind: str) -> Counter[str]:
        counts = self._counts_by_kind[kind] = _SharedCounts()
        counts.kind = kind
        return counts

    @property
    def calls(self) -> int:
        return int(self.call_counter[0])

    def forget_all(self) -> None:
        self.settings.clear()
        self.is_watched = False
        self._notes.clear()
        self.reset_counts()

    def open_counts_file(self) -> ChildCountsFile | None:
        """Return this process's counts file, and create it on first use. Return None if no process would read it."""
        if not self._has_decided_on_file:
            self._has_decided_on_file = True
            if (
                (self.settings or self.is_watched)
                and not child_counts.is_summary_process()
                and child_counts.is_summary_process_running()
            ):
                try:
                    self._start_file(ChildCountsFile())
                except (OSError, ImportError):  # even an import fails if the program has no file descriptor left
                    self._has_decided_on_file = False
        return self.counts_file

    def _start_file(self, file: ChildCountsFile) -> None:
        """Copy the counts and notes so far to a new counts file, and use that file from now on."""
        self.counts_file = file
        counter = file.counter("calls", "")
        counter[0] = self.calls
        self.call_counter = counter
        for kind, name in list(self._notes):
            file.note(kind, name)
        for counts_kind, counts in self._counts_by_kind.items():
            for name, count in list(counts.items()):
                file.counter(counts_kind, name)[0] = count

    def add_settings(self, settings: Settings) -> None:
        """Note that capture runs with these settings, and with their folder and their list of ops."""
        if not self.settings:
            self._has_decided_on_file = False
        self.settings.pop(settings, None)
        self.settings[settings] = None
        self._notes.pop(("folder", settings.folder), None)  # the latest folder comes last
        self._keep_note("folder", settings.folder)
        self._keep_note("mask", settings.ops)

    def note(self, kind: NoteKind, name: str) -> None:
        """Note a name that the summary needs even if this process records no call."""
        self.open_counts_file()
        self._keep_note(kind, name)

    def _keep_note(self, kind: NoteKind, name: str) -> None:
        if (kind, name) not in self._notes:
            self._notes[kind, name] = None
            if self.counts_file:
                self.counts_file.note(kind, name)

    def noted(self, kind: NoteKind) -> list[str]:
        """Return the names that were noted with this kind, oldest first."""
        return [name for note_kind, name in list(self._notes) if note_kind == kind]

    def count_case(self, case_id: str) -> None:
        """Count a case that was written. It counts once, even if several `capture` blocks write it."""
        if case_id in self._recent_case_ids:
            return
        self._recent_case_ids.put(case_id, None)
        self.cases += 1
        if self.counts_file and self.cases <= _MOST_LISTED_CASE_IDS:
            self.counts_file.note("case", case_id)
        elif self.counts_file:
            self.counts_file.counter("other cases", "")[0] += 1

    def add_child(self, entries: Iterable[ChildCount]) -> None:
        """Add what a child process wrote to its file."""
        for kind, name, number in entries:
            if kind == "calls":
                self.call_counter[0] += number
            elif kind == "case":
                self.count_case(name)
            elif kind == "other cases":
                self.cases += number
            elif kind == "steps":  # All processes of a job go through the same steps, so these are not added up.
                self.counted_steps[name] = max(self.counted_steps[name], number)
            elif kind in self._counts_by_kind:
                self._counts_by_kind[kind][name] += number
            else:
                self._keep_note(cast("NoteKind", kind), name)


run_summary = RunSummary()
os.register_at_fork(after_in_child=run_summary.reset_counts)
