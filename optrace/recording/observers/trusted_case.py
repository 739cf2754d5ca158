"""A finished case whose file is checked only ten times a second, however often calls use it.

Equal calls share one case file. The user may delete that file while the program runs, and it must then be written
again. So an ordinary `CaseOnDisk` checks that its file exists after each short pause between two uses. But when all the
ops of a framework are recorded, there is always such a pause, because many other ops run in between. The checks would
then be a fifth of the cost of a repeated call. A `TrustedCase` assumes for a while that its file exists. It is checked
once more, by `is_lost`, when the capture ends.

All times are in nanoseconds.
"""

from time import time_ns

from optrace.recording.observers.case_in_progress import CaseOnDisk
from optrace.store.folder import CaseFolder

_TRUSTED_TIME = 100_000_000


class TrustedCase(CaseOnDisk):
    """A case that was on disk a moment ago. If its whole folder is deleted, the next call still notices that."""

    __slots__ = ("_deletions", "_folder", "_is_used_since_check")

    def __init__(self, finished_id: str, path: str, folder: CaseFolder) -> None:
        super().__init__(finished_id, path)
        self._folder = folder
        self.note_check(time_ns())

    def is_due_at_use(self, now: int) -> bool:
        """Note a use of the case, and return whether its file must be checked first."""
        self._is_used_since_check = True
        folder = self._folder
        # Every call writes to the folder's log, so the log seldom has a pause after which it must be checked.
        if folder.log.schedule.is_due_at_use(now):
            folder.check_for_deletion()
        return now >= self.next_check or self._deletions != folder.deletions

    def note_check(self, now: int) -> None:
        """Note that the file has just been found on disk."""
        self.next_check = now + _TRUSTED_TIME
        self._is_used_since_check = False
        self._deletions = self._folder.deletions  # how often the whole folder has been deleted so far

    def is_lost(self) -> bool:
        """Return whether the file is missing or damaged, although a call has used the case since the last check.

        The answer is False if the whole folder was deleted, because the log that refers to the case is then gone too.
        """
        folder = self._folder
        if not self._is_used_since_check or folder.is_readable(self.path, self.id):
            return False
        folder.check_for_deletion()
        return self._deletions == folder.deletions
