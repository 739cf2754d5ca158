"""Counting the calls that a log lacks, in a form whose JSON text has a limited size.

The counts go into a process's first line in its log. That line is padded with spaces, and is overwritten as the counts
change. This takes no new disk block, so it works even when the disk is full or the file may not grow.
"""

import time

from optrace.store.case_file import encode_json
from optrace.store.log.entries import MissingCalls

ROOM_FOR_COUNTS = 1024  # how many bytes of the first line are kept free for the counts

# The last 256 bytes are left for other fields of the line, for counts that get more digits, and for `_OTHER_REASONS`.
_MAX_TEXT_BYTES = ROOM_FOR_COUNTS - 256
_LONGEST_REASON = 160  # characters
_LONGEST_OP = 80  # characters
_MAX_OPS = 6  # how many ops are named for each reason
_OTHER_REASONS = "other reasons"  # stands for all the reasons that there is no room to name


class MissingCounts:
    """One process's missing calls, by reason."""

    def __init__(self) -> None:
        self._by_reason: dict[str, MissingCalls] = {}

    @property
    def entries(self) -> list[MissingCalls]:
        return list(self._by_reason.values())

    @property
    def total(self) -> int:
        return sum(entry.calls for entry in self._by_reason.values())

    def add_call(self, reason: str, op: str) -> None:
        """Count one call that has just been made, and was not recorded."""
        self.add(MissingCalls(reason, calls=1, time=time.time_ns(), ops=[op]))

    def add(self, missing: MissingCalls) -> None:
        """Count these calls. Their reason and their ops are named as long as there is room."""
        entry = self._entry_for(_shorten(missing.reason, _LONGEST_REASON), missing)
        entry.calls += missing.calls
        entry.time = min(entry.time, missing.time)
        for op in missing.ops:
            name = _shorten(op, _LONGEST_OP)
            if name and name not in entry.ops and len(entry.ops) < _MAX_OPS and self._has_room_for(name):
                entry.ops.append(name)

    def _entry_for(self, reason: str, missing: MissingCalls) -> MissingCalls:
        if reason in self._by_reason:
            return self._by_reason[reason]
        entry = MissingCalls(reason, calls=0, time=missing.time, ops=[], first_call=missing.first_call)
        if not self._has_room_for(entry):
            entry.reason = _OTHER_REASONS
        return self._by_reason.setdefault(entry.reason, entry)

    def _has_room_for(self, addition: object) -> bool:
        return len(encode_json([self.entries, addition])) <= _MAX_TEXT_BYTES


def _shorten(text: str, length: int) -> str:
    """Return the first `length` characters of a text. Characters that UTF-8 cannot encode are replaced by `?`."""
    return text[:length].encode(errors="replace").decode()
