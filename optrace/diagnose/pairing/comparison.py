"""Comparing two runs tensor by tensor, and deciding when that is needed in place of comparing them call by call.

Run A is trusted, and run B is examined. A *tap* is a value that the program recorded with `optrace.tap`.

A `RecordedCall` is one call as its run's log lists it. Its *operands* are its arguments and results. A
*fingerprint* is the few numbers that `--stats` logs in place of a tensor's values. `Criteria` are the user's limits on
the error. A `TensorMatcher` measures how alike two tensors are. A `CurvePoint` is a pair of tensors with its error and
its `status`, and a `RunCoverage` says how much of a run the pairs compare.
"""

from collections.abc import Iterable
from typing import NamedTuple

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.findings import ComparedCall
from optrace.diagnose.fingerprinted_calls import describe_operands
from optrace.diagnose.operands import CallOperands
from optrace.diagnose.pairing.by_names import pair_by_calls, pair_by_equal_names, pair_by_option
from optrace.diagnose.pairing.by_place import pair_by_place
from optrace.diagnose.pairing.by_values import pair_by_values
from optrace.diagnose.pairing.coverage import RunCoverage, measure_coverage
from optrace.diagnose.pairing.curve import CurvePoint, trace_curve
from optrace.diagnose.pairing.likeness import TensorMatcher
from optrace.diagnose.pairing.pairs import PairSet
from optrace.diagnose.pairing.tensors import TensorRun, kind_of_call
from optrace.model.criteria import Criteria
from optrace.model.errors import CaseError
from optrace.model.scope import ChosenCalls
from optrace.model.scope.matching import ScopeFilter


class TensorComparison(NamedTuple):
    """All that pairing two runs' tensors has shown."""

    pairs: PairSet
    points: list[CurvePoint]  # one for each pair, in the order of run A
    coverage: dict[str, RunCoverage]  # of "A" and of "B"
    tries: int  # how many pairs of tensors the search looked at

    def within(self, scope: ChosenCalls) -> "TensorComparison":
        """Return the comparison with only the pairs whose tensor of A lies in the chosen steps, modules and ranks."""
        is_chosen = ScopeFilter(scope).is_chosen
        chosen = [
            point
            for point in self.points
            if is_chosen(point.reported_tensor.call.step, point.reported_tensor.module, point.reported_tensor.rank)
        ]
        return self._replace(points=chosen)


def can_pair_calls(a: list[RecordedCall], b: list[RecordedCall]) -> bool:
    """Return whether two runs make the same kinds of calls, so that each call can be compared with its like.

    They do not if each has ops that the other lacks, or if only one has some tap. Runs of nothing but modules
    and taps are compared by their tensors too, since one module may do its work in several ways.
    """
    calls_by_op_a = {call.context.op: call for call in a}
    calls_by_op_b = {call.context.op: call for call in b}
    one_sided = calls_by_op_a.keys() ^ calls_by_op_b.keys()
    if one_sided & calls_by_op_a.keys() and one_sided & calls_by_op_b.keys():
        return False
    kinds = {op: _read_kind(call) for op, call in (calls_by_op_a | calls_by_op_b).items()}
    if None in kinds.values():
        return all(kinds[op] != "tap" for op in one_sided)
    # Fingerprints show little of a tensor, so the calls' inputs are worth more here, if the modules do the same work.
    return (
        "tap" not in kinds.values()
        and not one_sided
        and all(_have_like_results_without_values(call, calls_by_op_b[op]) for op, call in calls_by_op_a.items())
    )


def _have_like_results_without_values(a: RecordedCall, b: RecordedCall) -> bool:
    results = [operands.outputs for operands in map(_describe, (a, b)) if operands is not None]
    # A result has a `stored_values_id`, which is a hash, only if its values were kept.
    has_values = all(
        any(result.tensor and result.stored_values_id for result in outputs.values()) for outputs in results
    )
    return not has_values and len({tuple(outputs) for outputs in results}) == 1


def _read_kind(call: RecordedCall) -> str | None:
    """Return what the call records, such as "layer" (a module) or "tap". It is None for an ordinary op."""
    operands = _describe(call)
    return None if operands is None else kind_of_call(call, operands)


def _describe(call: RecordedCall) -> CallOperands | None:
    try:
        return describe_operands(call)
    except CaseError:
        return None  # The damage is reported when the call is compared.


def compare_tensors(
    a: list[RecordedCall], b: list[RecordedCall], named: list[str], criteria: Criteria
) -> TensorComparison:
    """Pair and compare the tensors of two runs' calls. `named` has the text of each `--pair`."""
    pairs = PairSet(TensorRun(a), TensorRun(b))
    matcher = TensorMatcher()
    for text in named:
        pair_by_option(pairs, matcher, text)
    pair_by_equal_names(pairs, matcher)
    pair_by_values(pairs, matcher)
    pair_by_place(pairs, matcher)  # This goes by where the tensors lie between the pairs so far.
    return _compare_pairs(pairs, matcher, criteria)


def tabulate_calls(a: list[RecordedCall], b: list[RecordedCall], compared: Iterable[ComparedCall]) -> TensorComparison:
    """Return the tensors of calls that have been compared as calls. Each result gets the status of its call."""
    # A finding is the result of comparing two calls, and its `kind` is such a status.
    kinds = {call.b: call.finding.kind for call in compared}
    pairs = PairSet(TensorRun(a), TensorRun(b))
    pair_by_calls(pairs)
    comparison = _compare_pairs(pairs, TensorMatcher(), {})
    for point in comparison.points:
        if point.pair.b.is_output:
            point.status = kinds[point.pair.b.call]
        elif point.status == "cause":  # A difference begins here. In an argument, it means that the inputs differ.
            point.status = "inputs"
    return comparison


def _compare_pairs(pairs: PairSet, matcher: TensorMatcher, criteria: Criteria) -> TensorComparison:
    # The curve is the error of each pair, in the order of run A.
    points = trace_curve(pairs, matcher.values, criteria)
    runs = {"A": pairs.run_a, "B": pairs.run_b}
    coverage = {name: measure_coverage(run, pairs, matcher.values) for name, run in runs.items()}
    return TensorComparison(pairs, points, coverage, matcher.tries)
