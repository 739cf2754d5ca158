"""When to look whether a file that the recorder wrote is still on disk."""

# In nanoseconds. A check takes about 4 microseconds, so checks never take more than a few percent of a run's time.
_INTERVAL_STEP = 1_000
_LONGEST_INTERVAL = 100_000


class CheckSchedule:
    """The time of a file's next check. The interval grows from 1 to 100 microseconds, which keeps tight loops fast."""

    __slots__ = ("_checks", "next_check")

    def __init__(self) -> None:
        self.next_check = 0  # the time from which a use of the file must check it
        self._checks = 0

    def note_check(self, now: int) -> None:
        self._checks += 1
        self.next_check = now + min(self._checks * _INTERVAL_STEP, _LONGEST_INTERVAL)
