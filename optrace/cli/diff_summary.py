"""The text and the exit status of `optrace diff`, when it compares two recorded runs, A and B, call by call.

A *finding* is the result of comparing one call in the two runs. `_LABELS` and `_EXPLANATIONS` describe its kinds. An
*origin* is a call at which a new difference begins, and its kind is in `NEW_DIFFERENCE_KINDS`. An *unpaired* call is
one that only one run made. A call *drifts* if its outputs differ too much, but rounding in its inputs could explain
that. *Gaps* are calls that are missing from a run's logs.

A `ComparedCall` has a finding, and the call as each run made it: `a` and `b`. Its `call` is `b`, or `a` if run B lacks
the call. A call's `context` says which op was called, and on which rank (process of a distributed job).
"""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from optrace.cli.output import format_count
from optrace.diagnose.diff.findings import (
    AGREEING_KINDS,
    NEW_DIFFERENCE_KINDS,
    UNPAIRED_KINDS,
    ComparedCall,
    Finding,
    FindingKind,
)

_MAX_LISTED_OPS = 5
_MAX_LISTED_INPUTS = 4

# How the line of totals describes each kind of finding, in the order in which it lists them.
_LABELS: dict[FindingKind, str] = {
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
_EXPLANATIONS: dict[FindingKind, str] = {
    "cause": "Its inputs agree, and its outputs do not.",
    "inputs": "Its inputs differ, and no compared call is to blame: look at the code that runs before it.",
    "random": "It draws random numbers: seed both runs alike.",
    "unexplained": "Its outputs differ, but its inputs could not be compared.",
    "drift": "Rounding has grown past the criterion here, and could explain all that differs.",
}
_CONCLUSIONS = {0: "The runs agree.", 1: "The runs differ.", 2: "The runs are not known to agree."}  # by exit status


@dataclass
class _SimilarCalls:
    """The calls of one op, on one rank, that have the same kind of finding. Only the first is described."""

    first: ComparedCall
    later_calls: int = 0


class DiffSummary:
    """Takes the compared calls of two runs one at a time, and keeps only the counts and examples that are printed."""

    def __init__(self, doubts: list[str], has_gaps: bool, left_out: str) -> None:
        """`doubts` are sentences that say why the runs cannot be said to agree, such as that their logs have gaps.

        `left_out` is what the user did not select of run B, such as "6 calls", or else empty.
        """
        self._doubts = doubts
        self._has_gaps = has_gaps
        self._left_out = left_out
        self._has_compared_values = False
        self._counts: Counter[FindingKind] = Counter()
        self._first_by_kind: dict[FindingKind, ComparedCall] = {}
        self._groups: dict[tuple[FindingKind, str, int], _SimilarCalls] = {}  # by kind, op and rank
        self._steepest_drift: ComparedCall | None = None  # the drifting call that raises the relative error most

    def add(self, compared: ComparedCall) -> None:
        """Count a call's finding. If it corrects an earlier finding about that call, remove that from the counts."""
        kind = compared.finding.kind
        self._counts[kind] += 1
        if compared.finding.replaced_kind:  # the kind of the earlier finding
            self._counts -= Counter([compared.finding.replaced_kind])
        if compared.finding.has_values:  # Some calls, such as allocations, have no values to compare.
            self._has_compared_values = True
        self._first_by_kind.setdefault(kind, compared)
        if kind in NEW_DIFFERENCE_KINDS or kind in UNPAIRED_KINDS:
            self._add_to_group(compared)
        elif kind == "drift":
            steepest = self._steepest_drift
            if steepest is None or compared.finding.error_added_by_call > steepest.finding.error_added_by_call:
                self._steepest_drift = compared

    def _add_to_group(self, compared: ComparedCall) -> None:
        context = compared.call.context
        key = (compared.finding.kind, context.op, context.rank)
        if key in self._groups:
            self._groups[key].later_calls += 1
        else:
            self._groups[key] = _SimilarCalls(compared)

    @property
    def exit_status(self) -> int:
        """1 if the runs differ. Otherwise 2 if something could not be compared, and 0 if the runs agree."""
        differences = self._counts.keys() - {*AGREEING_KINDS, "unknown"}
        if self._has_gaps:  # An unpaired call may then only be missing from the other run's log.
            differences -= set(UNPAIRED_KINDS)
        if differences:
            return 1
        return 2 if "unknown" in self._counts or self.doubts() else 0

    def doubts(self) -> list[str]:
        """Return sentences that say what was not compared, besides the calls whose finding is `unknown`."""
        if self._has_compared_values:
            return self._doubts
        return [*self._doubts, "None of these calls has values to compare."]

    def lines(self) -> Iterator[str]:
        """Yield the text: where the runs begin to differ, the calls that only one run made, and the totals."""
        origins = self._groups_of(*NEW_DIFFERENCE_KINDS)
        for index, group in enumerate(origins):
            headline = "The runs part at" if index == 0 else "Also"
            yield from self._describe_call(headline, group.first)
            if group.later_calls:
                yield f"  The same goes for {format_count(group.later_calls, 'later call')} of this op."
        if self._steepest_drift is not None and not origins:
            yield from self._describe_drift(self._steepest_drift)
        elif not origins and "close" in self._first_by_kind:
            yield f"\nRounding first differs at {self._first_by_kind['close'].call}"
        yield from self._list_unpaired("only_a", "A")
        yield from self._list_unpaired("only_b", "B")
        totals = [f"{self._counts[kind]:,} {label}" for kind, label in _LABELS.items() if kind in self._counts]
        yield f"\n{format_count(self._counts.total(), 'call')}: {', '.join(totals)}."
        yield from self.doubts()
        yield self.conclusion()

    def conclusion(self) -> str:
        """Return one sentence that says whether the runs agree, and whether any call could not be compared."""
        first_unknown = self._first_by_kind.get("unknown")
        if first_unknown is None:
            if self.exit_status == 0 and self._left_out:
                return f"The runs agree on the selected calls, which leave out {self._left_out}."
            return _CONCLUSIONS[self.exit_status]
        opening = "The runs differ, and" if self.exit_status == 1 else "The runs are not known to agree:"
        call = first_unknown.call
        example = f"{call.context.op} #{call.number} ({first_unknown.finding.reason})"
        return f"{opening} {format_count(self._counts['unknown'], 'call')} could not be compared, first {example}."

    def _groups_of(self, *kinds: str) -> list[_SimilarCalls]:
        return [group for group in self._groups.values() if group.first.finding.kind in kinds]

    def _describe_call(self, headline: str, compared: ComparedCall) -> Iterator[str]:
        finding = compared.finding
        yield f"\n{headline} {compared.call}"
        # A fingerprint is a summary of a tensor's values, which a run logs with `--stats`. An input that has none could
        # not be compared.
        if finding.kind == "cause" and finding.inputs_without_fingerprint:
            yield "  Its outputs differ, and no earlier result explains that."
        else:
            yield f"  {_EXPLANATIONS[finding.kind]}"
        yield f"  {finding.reason}"
        if finding.kind == "cause" and finding.inputs_without_fingerprint:
            names = _list_names(finding.inputs_without_fingerprint)
            yield f"  Inputs that have no fingerprint, and so may differ too: {names}."
        if finding.input_error and finding.kind in ("cause", "drift"):
            yield f"  {_describe_errors(finding)}"
            if "close" in self._first_by_kind:
                yield f"  Rounding first differs at {self._first_by_kind['close'].call}"
        for run, call in (("A", compared.a), ("B", compared.b)):
            if call is not None and call.case_path is not None:  # A recording may have only logs, and no cases.
                yield f"  {run}: {shlex.quote(call.case_path)}"

    def _describe_drift(self, steepest: ComparedCall) -> Iterator[str]:
        yield from self._describe_call("The runs part at", self._first_by_kind["drift"])
        yield f"\nThe error grows most at {steepest.call}"
        yield f"  {_describe_errors(steepest.finding)}"
        yield "  A fault can hide in drift: optrace replay judges each call on its own inputs."

    def _list_unpaired(self, kind: FindingKind, run: str) -> Iterator[str]:
        groups = self._groups_of(kind)
        if groups:
            yield f"\nOnly in {run}:"
        for group in groups[:_MAX_LISTED_OPS]:
            more = f", and {format_count(group.later_calls, 'more call')} of it" if group.later_calls else ""
            yield f"  {group.first.call}{more}"
        if len(groups) > _MAX_LISTED_OPS:
            yield f"  ... and {format_count(len(groups) - _MAX_LISTED_OPS, 'other op')}"


def _describe_errors(finding: Finding) -> str:
    return f"Relative error: {finding.input_error:.1e} in its inputs, {finding.output_error:.1e} in its outputs."


def _list_names(names: tuple[str, ...]) -> str:
    listed = ", ".join(names[:_MAX_LISTED_INPUTS])
    return listed if len(names) <= _MAX_LISTED_INPUTS else f"{listed} and {len(names) - _MAX_LISTED_INPUTS} more"
