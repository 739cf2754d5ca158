"""When to look whether a file that the recorder wrote is still on disk. All times are in nanoseconds."""

# A check takes about 2 microseconds, so checks never take more than a few percent of a run's time.
_PAUSE_STEP = 1_000
_LONGEST_PAUSE = 100_000
_LONGEST_PAUSE_IN_FULL_FOLDER = 1_000_000
_INTERVAL_IN_PAUSES = 10
_LEAST_TIME_TO_DELETE_FILE = 4_000


class CheckSchedule:
    """Says when a file must be checked: after a pause in its use, in which the program may have deleted it.

    The pause that counts grows from 1 to 100 microseconds with each check, which keeps tight loops fast. Another
    process may delete the file at any time, so it is also checked at intervals that are ten times as long.
    """

    __slots__ = ("_last_use", "_pause", "next_check")

    def __init__(self) -> None:
        self.next_check = 0  # the time from which the file must be checked, even if it is used without a pause
        self._pause = 0
        self._last_use = 0

    def is_due_at_use(self, now: int) -> bool:
        """Note a use of the file, and return whether the file must be checked first."""
        has_paused = now - self._last_use >= self._pause
        self._last_use = now
        return has_paused or now >= self.next_check

    def note_check(self, now: int) -> None:
        if self._pause < _LONGEST_PAUSE:
            self._pause += _PAUSE_STEP
        self.next_check = now + _INTERVAL_IN_PAUSES * self._pause

    def note_folder_size(self, file_count: int) -> None:
        """Let no pause count that is too short for the program to delete a folder with this many files."""
        time_to_delete = min(file_count * _LEAST_TIME_TO_DELETE_FILE, _LONGEST_PAUSE_IN_FULL_FOLDER)
        self._pause = max(min(self._pause, _LONGEST_PAUSE), time_to_delete)
