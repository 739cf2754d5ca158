"""Remembering which cases are on disk, so that equal calls share one, and noticing when the user has deleted one.

A case's *head* is the first part of its text, which has the call's inputs, and its *digest* is a hash of the head. To
save time, a file is not checked at each use, but only when its schedule says that a check is due. `now` is always the
time in nanoseconds.
"""

from optrace.recording.observers.case_in_progress import CaseInProgress, CaseOnDisk
from optrace.recording.observers.trusted_case import TrustedCase
from optrace.runtime.adapters import builtins_of
from optrace.runtime.bounded_cache import BoundedCache
from optrace.store.folder import CaseFolder


class CaseIndex:
    """The finished cases in one folder, by their inputs."""

    def __init__(self, folder: CaseFolder) -> None:
        self._folder = folder
        # The latest case with each digest. At first only its id is kept. That becomes a `CaseOnDisk` at the next use.
        self.latest_cases: BoundedCache[str, CaseOnDisk | str] = BoundedCache(16384)

    def find_earlier_case(self, case: CaseInProgress, now: int) -> None:
        """Set `case.earlier_case`, if a case with the same inputs is on disk."""
        on_disk = self.latest_cases.get(case.digest)
        if on_disk is None:
            self._folder.check_for_deletion_if_due(now)
            return
        if isinstance(on_disk, str):
            on_disk = self.remember(case, on_disk)
        if not on_disk.is_due_at_use(now):
            case.earlier_case = on_disk
            case.checks_its_files = False  # The case was seen on disk a moment ago.
        elif self.is_still_on_disk(on_disk, now):
            case.earlier_case = on_disk

    def is_still_on_disk(self, on_disk: CaseOnDisk, now: int) -> bool:
        """Return whether a case is still on disk.

        If the case is gone, or if the folder's log of calls is due for a check, this also checks whether the whole
        folder has been deleted.
        """
        folder = self._folder
        is_on_disk = folder.is_readable(on_disk.path, on_disk.id)
        if not is_on_disk or now >= folder.log.schedule.next_check:
            folder.check_for_deletion()
        if is_on_disk:
            on_disk.note_check(now)
        else:
            on_disk.next_check = 0  # Check again at the next use.
        return is_on_disk

    def remember(self, case: CaseInProgress, finished_id: str) -> CaseOnDisk:
        """Note that the finished case with this id is on disk, and has the same inputs as `case`."""
        op = case.signature.op
        path = self._folder.case_path(op.name, finished_id)
        # A `TrustedCase` is checked less often. It is used only for the cases without values of a framework's built-in
        # ops, whose calls are many and quick. A custom op is more likely to crash, so its case must surely be on disk.
        has_no_values = case.earlier_outputs is not None  # Only a case without values has this field set.
        is_trusted = op.is_dispatched_by_framework and has_no_values and builtins_of(op.name) is not None
        on_disk = TrustedCase(finished_id, path, self._folder) if is_trusted else CaseOnDisk(finished_id, path)
        self.latest_cases.put(case.digest, on_disk)
        return on_disk
