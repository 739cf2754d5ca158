"""The text, the JSON rows and the exit status of `optrace diff`, when it pairs two runs' tensors and not their calls.

A *run* is one recorded execution of a program. Run A is trusted, and run B is examined. A *point* is a pair of tensors,
one from each run, with its errors and its status. Its *growth* is its error divided by the largest error among the
tensors that it was computed from. Its `reported_tensor` is A's tensor, named after the call in which a new error would
have arisen.

A *doubt* is a sentence that says why the runs cannot be said to agree. A *tap* is a value that the program recorded
with `optrace.tap`. A *fingerprint* is a few numbers that `--stats` logs in place of a tensor's values.
"""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from optrace.cli.diff_table import describe_errors, describe_pairing, name_with_rank, point_json_row
from optrace.cli.diff_uncompared import UncomparedTensors
from optrace.cli.output import format_count
from optrace.diagnose.diff.findings import AGREEING_KINDS
from optrace.diagnose.pairing.comparison import TensorComparison
from optrace.diagnose.pairing.curve import CurvePoint
from optrace.diagnose.pairing.statuses import has_coarse_rounding
from optrace.diagnose.pairing.tensor_runs import TensorRun
from optrace.diagnose.pairing.weights import list_changed_attributes

_MAX_LISTED_EMPTY_TAPS = 10
_NOTABLE_GROWTH = 2  # The pair with the largest growth is reported only if its growth is more than this.

_LABEL_BY_STATUS = {
    "same": "identical",
    "close": "within rounding",
    "cause": "causing a difference",
    "inputs": "given other inputs",
    "random": "random",
    "drift": "drifting",
    "inherited": "inheriting a difference",
    "unknown": "unknown",
}
_EXPLANATION_BY_STATUS = {
    "random": "It draws random numbers: seed both runs alike.",
    "cause": "It differs more than the difference of its inputs explains.",
    "inputs": "The runs were given other inputs.",
    "inherited": "It inherits a difference from outside the selected calls.",
    "drift": "Rounding or quantisation has grown too large here, and could explain all that differs.",
}
# Tensors are paired by the user's option, by equal names, by being from the same call, by similar values, or by lying
# at similar places in the two runs.
_LABEL_BY_PAIRING_METHOD = {
    "option": "by --pair",
    "name": "by name",
    "call": "by call",
    "values": "by values",
    "place": "by place",
}


class TensorDiffSummary:
    """What is printed about two runs whose tensors were paired."""

    def __init__(
        self, comparison: TensorComparison, doubts: list[str], left_out: str, runs_with_ignored_rows: Collection[str]
    ) -> None:
        """`left_out` is a phrase for what the user did not select, such as "6 calls". It may be empty.

        `runs_with_ignored_rows` has "A" or "B" if rows that only this run has, such as padding, are to be ignored.
        """
        self._comparison = comparison
        self._points = comparison.points
        self._differing = [point for point in self._points if point.status not in (*AGREEING_KINDS, "unknown")]
        self._left_out = left_out
        self._uncompared = UncomparedTensors(comparison, runs_with_ignored_rows)
        self.doubts = [*doubts, *self._find_doubts(), *self._uncompared.describe_doubts()]

    @property
    def exit_status(self) -> int:
        """1 if the runs differ. Otherwise 2 if something that matters was not compared, and 0 if they agree."""
        if self._differing:
            return 1
        return 2 if self.doubts else 0

    def conclusion(self) -> str:
        if self._differing:
            return "The runs differ."
        if self.doubts:
            return "The runs are not known to agree."
        conclusion = "The runs agree"
        if self._left_out:
            conclusion += f" on the selected calls, which leave out {self._left_out}"
        if ignored_runs := self._uncompared.list_runs_with_ignored_rows():
            conclusion += f", apart from the extra rows of {' and '.join(ignored_runs)}"
        return f"{conclusion}."

    def json_rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row for each pair that does not agree, and for each tensor that causes a doubt by being unpaired."""
        yield from (point_json_row(point) for point in self._points if point.status not in AGREEING_KINDS)
        yield from self._uncompared.json_rows()

    def lines(self) -> Iterator[str]:
        """Yield the text: where the runs begin to differ, how they were paired, and what was left out."""
        if self._differing:
            yield from self._describe_difference()
        yield ""
        yield from self.totals()
        yield from self.doubts
        yield self.conclusion()

    def totals(self) -> Iterator[str]:
        """Yield sentences that say how many tensors were paired, in which way, and with what result."""
        if self._points:
            methods = Counter(_LABEL_BY_PAIRING_METHOD[point.pair.paired_by] for point in self._points)
            statuses = Counter(_LABEL_BY_STATUS.get(point.status, point.status) for point in self._points)
            pair_count = format_count(len(self._points), "pair")
            yield f"{pair_count} of tensors ({_format_counts(methods)}): {_format_counts(statuses)}."
        yield from self._uncompared.describe_totals()
        # A tensor without values has only a fingerprint. `unrepeated_tensors` leaves out copies of earlier tensors.
        if any(not tensor.has_values for run in self._runs().values() for tensor in run.unrepeated_tensors):
            yield (
                "Fingerprints show errors only to a factor of 2, and no largest difference, transpose, fused part, "
                "shard or padding. Record with --mode 2 for those."
            )

        if not self._differing:
            yield from self._describe_what_rounding_hides()

    def _describe_what_rounding_hides(self) -> Iterator[str]:
        """If a dtype had 16 bits or fewer, yield a sentence on how large a bug could be mistaken for rounding."""
        coarse = [point for point in self._points if point.largest_allowed_error and has_coarse_rounding(point)]
        if coarse:
            limits = [point.largest_allowed_error for point in coarse]
            sizes = dict.fromkeys(f"{limit:.1%}" for limit in (min(limits), max(limits)))
            yield (
                f"Rounding to {coarse[-1].coarsest_dtype_so_far} can hide a fault that changes a tensor by less than "
                f"{' to '.join(sizes)}, such as a wrong eps or form of GELU. Run both in float32 to find those."
            )

    def _runs(self) -> dict[str, TensorRun]:
        return {"A": self._comparison.pairs.run_a, "B": self._comparison.pairs.run_b}

    def _describe_difference(self) -> Iterator[str]:
        first = next((point for point in self._differing if point.status != "drift"), self._differing[0])
        yield f"\nThe runs part at {_describe_location(first)}"
        # `error_pattern` is a sentence about a pattern in the errors that rounding does not make, if there is one.
        yield f"  {first.error_pattern or _EXPLANATION_BY_STATUS[first.status]}"
        yield from self._describe_pair(first)
        before = [point for point in self._points[: self._points.index(first)] if point.status in AGREEING_KINDS]
        if before:
            yield f"  The last pair that agrees is {before[-1].reported_tensor.name} = {before[-1].pair.b.name}."
        steepest = max(self._differing, key=lambda point: point.growth)
        if steepest is not first and steepest.growth > _NOTABLE_GROWTH:
            yield f"\nThe error grows most at {_describe_location(steepest)}"
            yield from self._describe_pair(steepest)

    def _describe_pair(self, point: CurvePoint) -> Iterator[str]:
        growth = "" if point.errors.why_infinite else f"; growth {point.growth:,.1f}"
        yield f"  {point.reported_tensor.name} = {name_with_rank(point.pair.b)}, paired by {describe_pairing(point)}"
        yield f"  {describe_errors(point)}{growth}"
        # These are attributes, such as `self.weight`, that differ between the two layers that made the tensors.
        if changed := list_changed_attributes(self._comparison.pairs, point.pair):
            yield f"  The modules differ in {', '.join(changed[:3])}."
        for run, tensor in (("A", point.reported_tensor), ("B", point.pair.b)):
            yield f"  {run}: {shlex.quote(tensor.call.case_path or str(tensor.call))}"

    def _find_doubts(self) -> Iterator[str]:
        run_a, run_b = self._runs().values()
        if not (run_a.tensors and run_b.tensors):
            yield "A run has no values to compare. Record both with --mode 2, or with --stats."
        elif not self._are_runs_related():
            yield "No tensor of B is like one of A. Give both runs the same inputs and weights, or name a --pair."
        if empty_taps := sorted(run_a.empty_taps ^ run_b.empty_taps)[:_MAX_LISTED_EMPTY_TAPS]:
            yield f"Taps that are empty in one run, and not in the other: {', '.join(empty_taps)}."
        if unknown := [point.reported_tensor.name for point in self._points if point.status == "unknown"]:
            count = format_count(len(unknown), "pair")
            yield f"Fingerprints cannot judge {count}, first {unknown[0]}: a transpose and --criteria need values."
        for name, run in self._runs().items():
            if run.unreadable_calls:
                call, reason = run.unreadable_calls[0]
                count = format_count(len({call for call, _ in run.unreadable_calls}), "call")
                yield f"{name}: {count} could not be compared, first {call} ({reason})."

    def _are_runs_related(self) -> bool:
        """Return whether any pair shows that the runs are related. Pairing by place is a guess, so it shows nothing."""
        return any(point.pair.paired_by != "place" for point in self._points)


def _describe_location(point: CurvePoint) -> str:
    step = point.pair.a.call.step
    return point.reported_tensor.module + (f" in step {step}" if step else "")


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts.items())
