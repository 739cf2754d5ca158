"""The verdict on one case, and the exit status that a run's verdicts add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias, final, get_args

from optrace.metrics.error_map import ErrorMap
from optrace.store.case import Case

# "fail" is a wrong result, "error" an exception or a wrong setup, and "crash" a process that died or hung.
# "ran" means that the kernel returned, but nothing showed whether its values are right.
Status: TypeAlias = Literal["pass", "fail", "error", "crash", "ran", "skipped"]
STATUSES: tuple[Status, ...] = ("pass", "fail", "error", "crash", "ran", "skipped")
FAILURES = ("fail", "error", "crash")

# A verdict's `cause` says why it has its status. It is for code to act on, whereas `reason` is for people to read.
# An "overrun" is a write outside the call's tensors. "aliasing" is a result that wrongly shares an input's memory.
# "structure" means that the results differ in number or in type. "unwritten" means that part of an output was not set.
FailCause: TypeAlias = Literal[
    "values", "shape", "dtype", "structure", "unwritten", "overrun", "input changed", "aliasing"
]
CrashCause: TypeAlias = Literal["signal", "timeout", "waiting for other ranks"]
# With one of these causes, nothing is known about the kernel until the user has acted. The run cannot count as a
# success. "guessed inputs" are generated integers that may be invalid. "undecided" means that a fact is missing which
# the verdict needs, such as whether an input should change.
BlockingCause: TypeAlias = Literal["unreadable", "guessed inputs", "undecided", "no memory"]
# "random" is a result that cannot be compared. "reference" means that the reference raised or crashed.
Cause: TypeAlias = FailCause | CrashCause | BlockingCause | Literal["", "random", "not implemented", "reference"]


class CrashTrace(NamedTuple):
    """What a process left when it died or hung: its Python stack, and the end of what it printed during the case."""

    stack: str
    output: str


@final
@dataclass(slots=True, repr=False)
class Verdict:
    """The result of judging a kernel on one case. It is true only if the kernel passed."""

    status: Status
    reason: str = ""
    metrics: dict[str, float] = field(default_factory=dict)  # the errors of the failed output, or the worst output's
    cause: Cause = ""
    # If a function raised, this has the exception's class and line. If a process died, it says how the process ended.
    crash_or_exception: str = ""
    notes: list[str] = field(default_factory=list)  # what the kernel's author should know, although it passed
    could_hardly_fail: bool = False  # The expected values are so trivial that the case could hardly have failed.
    lacks_reference: bool = False  # The user gave `--ref`, and no module of references has this op.
    is_in_backward: bool = False  # The result was right, and the failure or exception is in the backward pass.
    error_map: ErrorMap | None = None  # where in the output the wrong elements lie
    crash_trace: CrashTrace | None = None  # only if the user asked for a report that shows it
    op: str = ""
    id: str = ""
    path: str = ""

    @property
    def passed(self) -> bool:
        return self.status == "pass"

    @property
    def needs_user_action(self) -> bool:
        """Whether the kernel could not be judged, because of a problem that the user has to fix."""
        return self.cause in get_args(BlockingCause)

    def fails_the_command(self, strict: bool = False) -> bool:
        """Return whether this verdict fails the run. With `strict`, so does a case whose values were not compared."""
        if self.status in FAILURES and not self.needs_user_action:
            return True
        return strict and not self.passed and self.cause not in ("random", "unreadable")

    def for_case(self, case: Case) -> Self:
        """Label this verdict with the case's op, id and path, and return it."""
        self.op = case.op
        self.id = case.id
        self.path = str(case.path)
        return self

    def json_row(self) -> dict[str, Any]:
        """Return the verdict as `--json` prints it."""
        fields = ("op", "id", "path", "status", "reason", "metrics", "notes")
        return {name: getattr(self, name) for name in fields}

    def with_headline(self, headline: str) -> str:
        """Return the headline, followed by the reason if there is one."""
        return f"{headline}: {self.reason}" if self.reason else headline

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.with_headline(f"{self.status} {self.id}".strip())

    def __repr__(self) -> str:
        return f"<{self}>"


def verdict_on_unreadable(error: Exception, path: Path) -> Verdict:
    """Return the verdict that stands for a file, or a case in it, that cannot be read."""
    return Verdict("skipped", str(error), cause="unreadable", id=path.stem, path=str(path))


def ops_that_the_reference_never_ran(verdicts: Iterable[Verdict]) -> list[str]:
    """Return the ops for which the user's reference raised or crashed, and of which no case was compared."""
    refused, compared = set(), set()
    for verdict in verdicts:
        if verdict.cause == "reference":
            refused.add(verdict.op)
        elif verdict.status in ("pass", "fail"):
            compared.add(verdict.op)
    return sorted(refused - compared)


def exit_status(verdicts: list[Verdict], strict: bool = False) -> int:
    """Return 1 if a case failed; else 2 if something kept a kernel from being judged, or no case passed; else 0."""
    if any(verdict.fails_the_command(strict) for verdict in verdicts):
        return 1
    if any(verdict.needs_user_action for verdict in verdicts) or ops_that_the_reference_never_ran(verdicts):
        return 2
    return 0 if any(verdict.passed for verdict in verdicts) else 2
