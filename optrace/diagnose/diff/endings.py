"""Comparing how a call ended in run A and in run B: it returned, raised, or never finished.

A `RecordedCall` is one call as its run's log lists it, and a `Record` has that call's arguments and outcome. An
`OperandDifference` has an agreement ("same", "differs" or "unknown"), a reason, and the size of the error.
"""

import math
from typing import NamedTuple

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.differences import NO_DIFFERENCE, OperandDifference
from optrace.model.record import Record
from optrace.store.log.logged_call import CallStatus


class _CallEnding(NamedTuple):
    """How a call ended."""

    status: CallStatus
    exception: str | None = None  # the exception's type, perhaps followed by a colon and its message

    @property
    def exception_type(self) -> str | None:
        return None if self.exception is None else self.exception.partition(":")[0]

    def __str__(self) -> str:
        if self.status == "raised":
            return f"raised {self.exception or 'an exception'}"
        return "returned" if self.status == "ok" else "never finished"


def _ending_of(call: RecordedCall, record: Record) -> _CallEnding:
    if call.status == "raised" and record.outcome is not None:
        return _CallEnding(call.status, record.outcome.raised)
    return _CallEnding(call.status)


def compare_endings(
    call_a: RecordedCall, record_a: Record, call_b: RecordedCall, record_b: Record
) -> OperandDifference:
    """Return how the endings of two calls differ."""
    a = _ending_of(call_a, record_a)
    b = _ending_of(call_b, record_b)
    if a.status == b.status == "unfinished":
        return OperandDifference("unknown", "never finished in either run")
    # The exceptions' messages are not compared, since one may quote an address or a rounded value.
    if a.status == b.status and a.exception_type == b.exception_type:
        return NO_DIFFERENCE
    return OperandDifference("differs", f"in A it {a}; in B it {b}", error=math.inf)
