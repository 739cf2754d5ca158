"""`optrace diff`."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from optrace.cli.options import CriteriaText, Json, Ops
from optrace.cli.output import complain, count, print_json, say
from optrace.diagnose.diff.findings import AGREEMENTS, ORIGINS, Line, diff
from optrace.diagnose.steps import Step, steps_of
from optrace.model.criteria import parse_criteria
from optrace.model.errors import UsageError
from optrace.store.log.call_log import Log, logs_of_run, runs_in
from optrace.store.log.calls import all_logs, scope_of

_SHOWN = 5

_WORDS = {
    "same": "identical",
    "close": "within rounding",
    "cause": "causing a difference",
    "inputs": "given other inputs",
    "random": "random",
    "unexplained": "unexplained",
    "drift": "drifting",
    "inherited": "inheriting a difference",
    "only_a": "only in A",
    "only_b": "only in B",
    "unknown": "unknown",
}
_MEANINGS = {
    "cause": "Its inputs agree, and its outputs do not.",
    "inputs": "Its inputs differ, and no compared call is to blame: look at the code that runs before it.",
    "random": "It draws random numbers: seed both runs alike.",
    "unexplained": "Its outputs differ, but its inputs could not be compared.",
    "drift": "Rounding has grown past the criterion here, and could explain all that differs.",
}


def command(
    a: Annotated[Path, Argument(metavar="A", help="The gen_case folder of the run to trust, or its parent.")],
    b: Annotated[Path | None, Argument(metavar="[B]", help="The other run's. By default, the same folder.")] = None,
    run: Annotated[list[str] | None, Option("--run", help="A run's name: once for A, and again for B.")] = None,
    ops: Ops = None,
    criteria: CriteriaText = None,
    json: Json = False,
) -> None:
    """Find the call at which two runs part."""
    thresholds, runs, summary = parse_criteria(criteria), _choose(a, b, run or []), _Summary()
    first, second = (list(steps_of(logs, ops, scope_of(path))) for logs, path in zip(runs, (a, b or a), strict=True))
    if not first and not second:
        raise UsageError(f"no call matches {ops!r}" if ops else "neither run has any calls")
    lines = summary.noting(diff(first, second, thresholds))
    if json:
        print_json(map(_row, lines))
        if summary.status == 2:
            complain(summary.conclusion())
    else:
        for side, logs, steps in zip("AB", runs, (first, second), strict=True):
            say(f"{side}: run {logs[0].header.run} in {logs[0].path.parent}, {count(len(steps), 'call')}")
        for _ in lines:
            pass
        say(*summary.text())
    raise Exit(summary.status)


def _choose(a: Path, b: Path | None, names: list[str]) -> tuple[list[Log], list[Log]]:
    """Each folder's latest run, or one folder's last two."""
    if len(names) > 2:
        raise UsageError("--run names a run of A, and then one of B: give it at most twice")
    ours, theirs = all_logs(a), all_logs(b or a)
    first, second = [*names, None, None][:2]
    if ours[0].path.samefile(theirs[0].path) and not second:
        others = [name for name in runs_in(ours) if name != first]
        if len(others) >= (1 if first else 2):
            first, second = first or others[-2], others[-1]
        elif b is None:
            raise UsageError(f"{a} holds only one run; name another folder to compare it with")
    elif not second and first not in runs_in(ours) and first in runs_in(theirs):
        first, second = None, first
    return logs_of_run(ours, first), logs_of_run(theirs, second)


def _step(line: Line) -> Step:
    step = line.b or line.a
    assert step is not None
    return step


def _row(line: Line) -> dict[str, Any]:
    kind, reason, input_error, output_error = line.finding
    place = _step(line).place
    return {
        "status": kind,
        **{name: getattr(place, name) for name in ("op", "module", "site", "rank")},
        "reason": reason,
        "input_error": input_error,
        "output_error": output_error,
        "a": line.a and line.a.row(),
        "b": line.b and line.b.row(),
    }


def _errors(line: Line) -> str:
    return (
        f"Relative error: {line.finding.input_error:.1e} in its inputs, {line.finding.output_error:.1e} in its outputs."
    )


class _Summary:
    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._firsts: dict[str, Line] = {}  # by kind
        self._origins: dict[tuple[str, str, int], Line] = {}  # the first of each kind, op and rank
        self._repeats = Counter[tuple[str, str, int]]()
        self._steepest: Line | None = None  # the drifting call that adds the most error

    def noting(self, lines: Iterable[Line]) -> Iterator[Line]:
        """The lines on which the runs are not known to agree."""
        for line in lines:
            kind = line.finding.kind
            self.counts[kind] += 1
            self._firsts.setdefault(kind, line)
            if kind in ORIGINS or kind in ("only_a", "only_b"):
                key = (kind, _step(line).place.op, _step(line).place.rank)
                self._origins.setdefault(key, line)
                self._repeats[key] += 1
            if kind == "drift":
                self._steepest = max(self._steepest or line, line, key=lambda line: line.finding.added_error)
            if kind not in AGREEMENTS:
                yield line

    @property
    def status(self) -> int:
        return 1 if self.counts.keys() - {*AGREEMENTS, "unknown"} else 2 if "unknown" in self.counts else 0

    def text(self) -> Iterator[str]:
        origins = self._of_kinds(*ORIGINS)
        for index, (line, repeats) in enumerate(origins):
            yield from self._about("Also" if index else "The runs part at", line, repeats)
        if self._steepest and not origins:
            yield from self._about_drift(self._steepest)
        yield from self._lone("only_a", "A")
        yield from self._lone("only_b", "B")
        tally = ", ".join(f"{self.counts[kind]:,} {words}" for kind, words in _WORDS.items() if kind in self.counts)
        yield from ("", f"{count(self.counts.total(), 'call')}: {tally}.", self.conclusion())

    def _of_kinds(self, *kinds: str) -> list[tuple[Line, int]]:
        return [(line, self._repeats[key]) for key, line in self._origins.items() if key[0] in kinds]

    def _lone(self, kind: str, side: str) -> Iterator[str]:
        if lone := self._of_kinds(kind):
            yield f"\nOnly in {side}:"
        for line, repeats in lone[:_SHOWN]:
            yield f"  {_step(line)}" + f", and {count(repeats - 1, 'more call')} of it" * (repeats > 1)
        if len(lone) > _SHOWN:
            yield f"  ... and {count(len(lone) - _SHOWN, 'other op')}"

    def _about_drift(self, steepest: Line) -> Iterator[str]:
        yield from self._about("The runs part at", self._firsts["drift"], 1)
        yield f"\nThe error grows most at {_step(steepest)}"
        yield f"  {_errors(steepest)}"
        yield "  A fault can hide in drift: optrace replay judges each call on its own inputs."

    def _about(self, headline: str, line: Line, repeats: int) -> Iterator[str]:
        kind, reason, input_error, _ = line.finding
        yield from (f"\n{headline} {_step(line)}", f"  {_MEANINGS[kind]}", f"  {reason}")
        if input_error and kind in ("cause", "drift"):
            yield f"  {_errors(line)}"
            if start := self._firsts.get("close"):
                yield f"  Rounding first differs at {_step(start)}"
        for side, step in (("A", line.a), ("B", line.b)):
            yield f"  {side}: {shlex.quote((step and step.path) or '')}"
        if repeats > 1:
            yield f"  The same goes for {count(repeats - 1, 'later call')} of this op."

    def conclusion(self) -> str:
        if unknown := self._firsts.get("unknown"):
            verdict = "The runs differ, and" if self.status == 1 else "The runs are not known to agree:"
            first = f"{_step(unknown).place.op} #{_step(unknown).number} ({unknown.finding.reason})"
            return f"{verdict} {count(self.counts['unknown'], 'call')} could not be compared, first {first}."
        return "The runs differ." if self.status else "The runs agree."
