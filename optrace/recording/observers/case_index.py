"""Remembering which cases a capture has put on disk, and noticing when the user has deleted one.

A case's head is the part of its text that has the inputs. `now` is always the time in nanoseconds.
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
        # The latest case with each head, by the head's digest. It is only an id until the head occurs again.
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
            case.checks_its_files = False
        elif self.is_still_on_disk(on_disk, now):
            case.earlier_case = on_disk

    def is_still_on_disk(self, on_disk: CaseOnDisk, now: int) -> bool:
        """Return whether a case is still on disk. Check the call log too, if the case is gone or a check is due."""
        folder = self._folder
        is_on_disk = folder.is_readable(on_disk.path, on_disk.id)
        if not is_on_disk or now >= folder.log.schedule.next_check:
            folder.check_for_deletion()
        if is_on_disk:
            on_disk.note_check(now)
        else:
            on_disk.next_check = 0
        return is_on_disk

    def remember(self, case: CaseInProgress, finished_id: str) -> CaseOnDisk:
        """Note that the case with this id is on disk, and has the inputs of `case`."""
        op = case.signature.op
        path = self._folder.case_path(op.name, finished_id)
        # Only the many, small calls of built-in ops are spared a look at the disk. A custom op, which is more likely
        # to crash, must have its case there before each call.
        is_trusted = op.is_frameworks_own and case.earlier_outputs is not None and builtins_of(op.name) is not None
        on_disk = TrustedCase(finished_id, path, self._folder) if is_trusted else CaseOnDisk(finished_id, path)
        self.latest_cases.put(case.digest, on_disk)
        return on_disk
