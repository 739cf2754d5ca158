"""What replay says of one case, and of a whole run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

from optrace.store.case import Case

Status: TypeAlias = Literal["pass", "fail", "error", "crash", "ran", "skipped"]
STATUSES: tuple[Status, ...] = ("pass", "fail", "error", "crash", "ran", "skipped")
FAILURES = ("fail", "error", "crash")

# What is behind the status, where it makes a difference.
Fault: TypeAlias = Literal["values", "shape", "dtype", "structure", "unwritten", "overrun", "input changed"]
Cause: TypeAlias = Fault | Literal["", "signal", "timeout", "random", "not implemented", "unreadable"]


@dataclass(slots=True, repr=False)
class Verdict:
    """True only on a pass."""

    status: Status
    reason: str = ""
    metrics: dict[str, float] = field(default_factory=dict)  # of the output that failed, or else the worst of each
    cause: Cause = ""
    only_reproduces: bool = False  # the function was compared with itself
    weak: bool = False  # the case could not have failed
    lacks_reference: bool = False  # references were given, and none has this op
    error_map: Any = None
    op: str = ""
    id: str = ""
    path: str = ""

    @property
    def passed(self) -> bool:
        return self.status == "pass"

    def fails(self, strict: bool = False) -> bool:
        unchecked = not self.passed and self.cause not in ("random", "unreadable")
        return self.status in FAILURES or (strict and unchecked)

    def of(self, case: Case) -> Self:
        self.op, self.id, self.path = case.op, case.id, str(case.path)
        return self

    def row(self) -> dict[str, Any]:
        fields = ("op", "id", "path", "status", "reason", "metrics")
        return {name: getattr(self, name) for name in fields}

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"{self.status} {self.id}".strip(), self.reason)))

    def __repr__(self) -> str:
        return f"<{self}>"


def exit_status(verdicts: Iterable[Verdict], strict: bool = False) -> int:
    verdicts = list(verdicts)
    if any(verdict.fails(strict) for verdict in verdicts):
        return 1
    return 2 if any(verdict.cause == "unreadable" for verdict in verdicts) or not any(verdicts) else 0
