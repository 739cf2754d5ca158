"""Deciding when to check that a file which optrace writes has not been deleted. All times are in nanoseconds."""

# A check takes about 2 microseconds. With these values, checks take at most a few percent of the program's time.
_MIN_PAUSE_INCREASE = 1_000  # after each check
_MIN_PAUSE_CAP = 100_000
_MIN_PAUSE_CAP_FOR_MANY_FILES = 1_000_000
_INTERVAL_IN_MIN_PAUSES = 10
_LEAST_TIME_TO_DELETE_FILE = 4_000


class CheckSchedule:
    """Says when a file must be checked.

    The user's program may delete the file during a pause between two uses of it. So a check is due after each pause of
    at least `_min_pause`. That minimum rises with each check, from 1 to 100 microseconds, which keeps tight loops fast.

    Another process may delete the file at any time. So a check is also due at intervals of ten times `_min_pause`.
    """

    __slots__ = ("_last_use", "_min_pause", "next_check")

    def __init__(self) -> None:
        self.next_check = 0  # the time from which the file must be checked, even if it is used without a pause
        self._min_pause = 0
        self._last_use = 0

    def is_due_at_use(self, now: int) -> bool:
        """Note a use of the file, and return whether the file must be checked first."""
        has_paused = now - self._last_use >= self._min_pause
        self._last_use = now
        return has_paused or now >= self.next_check

    def note_check(self, now: int) -> None:
        """Note that the file has just been checked, and set the time of the next check."""
        if self._min_pause < _MIN_PAUSE_CAP:
            self._min_pause += _MIN_PAUSE_INCREASE
        self.next_check = now + _INTERVAL_IN_MIN_PAUSES * self._min_pause

    def note_folder_size(self, file_count: int) -> None:
        """Raise the minimum pause to the time that the program would need to delete a folder with this many files."""
        time_to_delete = min(file_count * _LEAST_TIME_TO_DELETE_FILE, _MIN_PAUSE_CAP_FOR_MANY_FILES)
        self._min_pause = max(min(self._min_pause, _MIN_PAUSE_CAP), time_to_delete)
