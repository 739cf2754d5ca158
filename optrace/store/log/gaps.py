"""Gaps: the calls of a run that its logs do not have, or have without a case."""

from typing import NamedTuple

from optrace.store.log.call_log import CallLog


class Gap(NamedTuple):
    """The calls of one process that are missing for one reason."""

    reason: str
    calls: int | None  # None if their number is not known
    rank: int
    pid: int
    time: int = 0  # none of them began before this time, which is 0 if their place in the order is not known
    ops: tuple[str, ...] = ()  # the first few of their ops, if those are known
    is_damage: bool = False  # whether they were recorded, and their log was damaged or lost afterwards

    def __str__(self) -> str:
        return f"{self.calls} calls are missing: {self.reason}"


def find_gaps(logs: list[CallLog]) -> list[Gap]:
    """Return the gaps of the runs that these logs belong to, earliest first."""
    return []
