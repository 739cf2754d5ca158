"""A finished case that is looked for on disk only ten times a second, however often calls use it.

The user may delete a case during a run, and it must then be written again. An ordinary `CaseOnDisk` is therefore looked
for after each short pause in its use. But when every op of a framework is recorded, the model does so much between two
uses of a case that a look is always due. Those looks would be a fifth of the cost of a repeated call. So such a case is
trusted for a while, and is looked for once more when its capture ends. All times are in nanoseconds.
"""

from time import time_ns

from optrace.recording.observers.case_in_progress import CaseOnDisk
from optrace.store.folder import CaseFolder

_TRUSTED_TIME = 100_000_000


class TrustedCase(CaseOnDisk):
    """A case that was on disk a moment ago. If its whole folder is deleted, that is still noticed by the next call."""

    __slots__ = ("_deletions", "_folder", "_is_used_since_check")

    def __init__(self, finished_id: str, path: str, folder: CaseFolder) -> None:
        super().__init__(finished_id, path)
        self._folder = folder
        self.note_check(time_ns())

    def is_due_at_use(self, now: int) -> bool:
        """Note a use of the case, and return whether it must be looked for first."""
        self._is_used_since_check = True
        folder = self._folder
        if folder.log.schedule.is_due_at_use(now):  # The folder's log is used by every call, so this is seldom true.
            folder.check_for_deletion()
        return now >= self.next_check or self._deletions != folder.deletions

    def note_check(self, now: int) -> None:
        self.next_check = now + _TRUSTED_TIME
        self._is_used_since_check = False
        self._deletions = self._folder.deletions  # how often the whole folder has been deleted so far

    def is_lost(self) -> bool:
        """Return whether a call has relied on this case, and it is missing or damaged while its folder is not."""
        folder = self._folder
        if not self._is_used_since_check or folder.is_readable(self.path, self.id):
            return False
        folder.check_for_deletion()
        return self._deletions == folder.deletions
