"""The verdict on one case, and the exit status that a run's verdicts add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias, final

from optrace.metrics.error_map import ErrorMap
from optrace.store.case import Case

Status: TypeAlias = Literal["pass", "fail", "error", "crash", "ran", "skipped"]
STATUSES: tuple[Status, ...] = ("pass", "fail", "error", "crash", "ran", "skipped")
FAILURES = ("fail", "error", "crash")

# A cause says why a verdict has its status. It is for code to act on, whereas the reason is for people to read.
FailCause: TypeAlias = Literal["values", "shape", "dtype", "structure", "unwritten", "overrun", "input changed"]
CrashCause: TypeAlias = Literal["signal", "timeout", "waiting for other ranks"]
Cause: TypeAlias = FailCause | CrashCause | Literal["", "random", "not implemented", "unreadable"]


@final
@dataclass(slots=True, repr=False)
class Verdict:
    """The result of judging a kernel on one case. It is true only if the kernel passed."""

    status: Status
    reason: str = ""
    metrics: dict[str, float] = field(default_factory=dict)  # of the output that failed, or else the worst of each
    cause: Cause = ""
    origin: str = ""  # for an error, the exception's class and line; for a crash, how the process ended
    only_reproduces: bool = False  # The function was compared with its own results.
    weak: bool = False  # The expected values are so trivial that the case could hardly have failed.
    lacks_reference: bool = False  # References were given, and none of them has this op.
    error_map: ErrorMap | None = None
    op: str = ""
    id: str = ""
    path: str = ""

    @property
    def passed(self) -> bool:
        return self.status == "pass"

    def fails(self, strict: bool = False) -> bool:
        """Return whether this verdict fails the run. With `strict`, so does a case whose values were not compared."""
        if self.status in FAILURES:
            return True
        return strict and not self.passed and self.cause not in ("random", "unreadable")

    def for_case(self, case: Case) -> Self:
        """Label this verdict with the case's op, id and path, and return it."""
        self.op = case.op
        self.id = case.id
        self.path = str(case.path)
        return self

    def row(self) -> dict[str, Any]:
        """Return the verdict as `--json` prints it."""
        fields = ("op", "id", "path", "status", "reason", "metrics")
        return {name: getattr(self, name) for name in fields}

    def explained(self, headline: str) -> str:
        """Return the headline, followed by the reason if there is one."""
        return f"{headline}: {self.reason}" if self.reason else headline

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.explained(f"{self.status} {self.id}".strip())

    def __repr__(self) -> str:
        return f"<{self}>"


def exit_status(verdicts: Iterable[Verdict], strict: bool = False) -> int:
    """Return 1 if a case failed; else 2 if a file was unreadable or no case passed; else 0."""
    verdicts = list(verdicts)
    if any(verdict.fails(strict) for verdict in verdicts):
        return 1
    if any(verdict.cause == "unreadable" for verdict in verdicts):
        return 2
    return 0 if any(verdict.passed for verdict in verdicts) else 2
