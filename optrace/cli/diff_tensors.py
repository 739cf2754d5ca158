"""The text, the rows and the exit status of `optrace diff`, when it pairs two runs' tensors in place of their calls.

Run A is trusted, and run B is examined. A *point* is a pair of tensors with its errors and its status. A *tap* is a
value that the program recorded with `optrace.tap`. A *doubt* is a reason why the runs cannot be said to agree. A
*fingerprint* is the few numbers that `--stats` logs in place of a tensor's values.

A point's `tensor` is A's, and its `growth` is its error over that of the tensors it was computed from. `AGREEING_KINDS`
are the statuses "same" and "close". A tensor's `name` is that of the module, op or `optrace.tap` that had it, such as
`layers.0.mlp`. Its *partner* is the tensor that it is paired with. A run's *coverage* says which of its tensors the
pairs leave out, wholly or in part. Its *last result* is that of its last call.
"""

import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Any

from optrace.cli.diff_table import describe_errors, describe_pairing, describe_point, describe_tensor, name_with_rank
from optrace.cli.output import format_count
from optrace.diagnose.diff.findings import AGREEING_KINDS
from optrace.diagnose.pairing.comparison import TensorComparison
from optrace.diagnose.pairing.curve import CurvePoint
from optrace.diagnose.pairing.tensors import RunTensor, TensorRun
from optrace.diagnose.pairing.weights import list_changed_attributes

_MAX_LISTED_TAPS = 10
_NOTABLE_GROWTH = 2

_LABELS = {
    "same": "identical",
    "close": "within rounding",
    "cause": "causing a difference",
    "inputs": "given other inputs",
    "random": "random",
    "drift": "drifting",
    "inherited": "inheriting a difference",
    "unknown": "unknown",
}
_EXPLANATIONS = {
    "random": "It draws random numbers: seed both runs alike.",
    "cause": "The error that came in does not explain its error.",
    "inputs": "The runs were given other inputs.",
    "inherited": "It inherits a difference from outside the selected calls.",
    "drift": "Rounding or quantisation has grown too large here, and could explain all that differs.",
}
_METHODS = {"option": "by --pair", "name": "by name", "call": "by call", "values": "by values", "place": "by place"}


class TensorDiffSummary:
    """What is printed about two runs whose tensors were paired."""

    def __init__(self, comparison: TensorComparison, doubts: list[str], left_out: str) -> None:
        """`left_out` is what the user did not select of run B, such as "6 calls", or else empty."""
        self._comparison = comparison
        self._points = comparison.points
        self._differing = [point for point in self._points if point.status not in (*AGREEING_KINDS, "unknown")]
        self._left_out = left_out
        self.doubts = [*doubts, *self._find_doubts()]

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
        if self._left_out:
            return f"The runs agree on the selected calls, which leave out {self._left_out}."
        return "The runs agree."

    def json_rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row for each pair that does not agree, and for each tap or last result that lacks a partner."""
        yield from (describe_point(point) for point in self._points if point.status not in AGREEING_KINDS)
        for run, coverage in self._comparison.coverage.items():
            for tensor in dict.fromkeys([*coverage.unpaired_taps, coverage.unpaired_last_result]):
                if tensor is not None:
                    yield _describe_unpaired(tensor, run, "has no partner")
            for tensor in coverage.partly_paired:
                yield _describe_unpaired(tensor, run, "has a partner for only a part")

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
            methods = Counter(_METHODS[point.pair.paired_by] for point in self._points)
            statuses = Counter(_LABELS.get(point.status, point.status) for point in self._points)
            yield f"{format_count(len(self._points), 'pair')} of tensors ({_list(methods)}): {_list(statuses)}."
        coverage = self._comparison.coverage
        shares = [f"{len(run.unpaired):,} of {run.tensors:,} tensors in {name}" for name, run in coverage.items()]
        yield f"Unpaired: {', '.join(shares)}."
        if padded := sum(run.padded for run in coverage.values()):
            yield f"Of {format_count(padded, 'tensor')}, a part was taken for padding and not compared."
        # A run's `distinct` tensors leave out those that repeat earlier bytes.
        if any(not tensor.has_values for run in self._runs().values() for tensor in run.unrepeated_tensors):
            yield (
                "Fingerprints show errors only to a factor of 2, and no largest difference, transpose, fused part, "
                "shard or padding. Record with --mode 2 for those."
            )

    def _runs(self) -> dict[str, TensorRun]:
        return {"A": self._comparison.pairs.run_a, "B": self._comparison.pairs.run_b}

    def _describe_difference(self) -> Iterator[str]:
        first = next((point for point in self._differing if point.status != "drift"), self._differing[0])
        yield f"\nThe runs part at {_locate(first)}"
        yield f"  {_EXPLANATIONS[first.status]}"
        yield from self._describe_pair(first)
        before = [point for point in self._points[: self._points.index(first)] if point.status in AGREEING_KINDS]
        if before:
            yield f"  The last pair that agrees is {before[-1].reported_tensor.name} = {before[-1].pair.b.name}."
        steepest = max(self._differing, key=lambda point: point.growth)
        if steepest is not first and steepest.growth > _NOTABLE_GROWTH:
            yield f"\nThe error grows most at {_locate(steepest)}"
            yield from self._describe_pair(steepest)

    def _describe_pair(self, point: CurvePoint) -> Iterator[str]:
        # A `problem` is the reason why the error is infinite, such as shapes that do not fit.
        growth = "" if point.errors.why_infinite else f"; growth {point.growth:,.1f}"
        yield f"  {point.reported_tensor.name} = {name_with_rank(point.pair.b)}, paired by {describe_pairing(point)}"
        yield f"  {describe_errors(point)}{growth}"
        if changed := list_changed_attributes(self._comparison.pairs, point.pair):
            yield f"  The modules differ in {', '.join(changed[:3])}."
        for run, tensor in (("A", point.reported_tensor), ("B", point.pair.b)):
            yield f"  {run}: {shlex.quote(tensor.call.case_path or str(tensor.call))}"

    def _find_doubts(self) -> Iterator[str]:
        run_a, run_b = self._runs().values()
        if not (run_a.tensors and run_b.tensors):
            yield "A run has no values to compare. Record both with --mode 2, or with --stats."
        # A pair by place was guessed from where its tensors lie in their runs, and not from their names or values.
        elif all(point.pair.paired_by == "place" for point in self._points):
            yield "No tensor of B is like one of A. Give both runs the same inputs and weights, or name a --pair."
        if empty_taps := sorted(run_a.empty_taps ^ run_b.empty_taps):
            yield f"Taps that are empty in one run, and not in the other: {', '.join(empty_taps[:_MAX_LISTED_TAPS])}."
        if unknown := [point.reported_tensor.name for point in self._points if point.status == "unknown"]:
            count = format_count(len(unknown), "pair")
            yield f"Fingerprints cannot judge {count}, first {unknown[0]}: a transpose and --criteria need values."
        for name, run in self._runs().items():
            if run.unreadable_calls:  # the calls whose results are not all known, each with the reason
                call, reason = run.unreadable_calls[0]
                count = format_count(len({call for call, _ in run.unreadable_calls}), "call")
                yield f"{name}: {count} could not be compared, first {call} ({reason})."
        for name, coverage in self._comparison.coverage.items():
            yield from self._list_taps(f"Taps of {name} with no partner", coverage.unpaired_taps)
            partly_paired_taps = [tensor for tensor in coverage.partly_paired if tensor.is_tap]
            yield from self._list_taps(f"Taps of {name} with a partner for only a part", partly_paired_taps)
            if results := [tensor.name for tensor in coverage.partly_paired if not tensor.is_tap]:
                count = format_count(len(results), "result")
                yield f"Only a part was compared of {count} of {name}, first {results[0]}. Is a shard or a row missing?"
            if coverage.unpaired_last_result is not None:
                yield f"The last result of {name} has no partner: {coverage.unpaired_last_result.name}."

    def _list_taps(self, title: str, taps: list[RunTensor]) -> Iterator[str]:
        first_of_each_name = {name_with_rank(tap): tap for tap in reversed(taps)}
        names = [self._name_tap(first_of_each_name[name]) for name in dict.fromkeys(map(name_with_rank, taps))]
        if names:
            others = len(names) - _MAX_LISTED_TAPS
            ending = f", and {others:,} more" if others > 0 else ""
            hint = "Name a partner with --pair, or leave a tap out with --ops=-NAME."
            yield f"{title}: {', '.join(names[:_MAX_LISTED_TAPS])}{ending}. {hint}"

    def _name_tap(self, tap: RunTensor) -> str:
        # A look-alike is a pair that was taken back, because its tensors are similar but not the same thing.
        look_alike = self._comparison.pairs.look_alikes.get(tap)
        return name_with_rank(tap) + ("" if look_alike is None else f" (a little like {look_alike.a.name})")


def _locate(point: CurvePoint) -> str:
    step = point.pair.a.call.step
    return point.reported_tensor.module + (f" in step {step}" if step else "")


def _list(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts.items())


def _describe_unpaired(tensor: RunTensor, run: str, problem: str) -> dict[str, Any]:
    context = tensor.call.context
    return {
        "status": f"only_{run.lower()}",
        "op": context.op,
        "module": tensor.module,
        "step": tensor.call.step,
        "site": context.site,
        "rank": context.rank,
        "reason": f"{tensor.name} {problem}",
        "input_error": 0.0,
        "output_error": 0.0,
        "a": describe_tensor(tensor) if run == "A" else None,
        "b": describe_tensor(tensor) if run == "B" else None,
    }
