"""Comparing run B with the trusted run A tensor by tensor: pairing their tensors, and judging each pair.

A *pair* is a tensor of each run, which stand for the same thing. A *point* is a pair with its errors and its status,
such as "close" or "cause". *Criteria* are the user's limits on the error. A *rank* is one process of a distributed run.
"""

from collections.abc import Iterable
from typing import NamedTuple

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.findings import ComparedCall
from optrace.diagnose.pairing.coverage import RunCoverage, measure_coverage
from optrace.diagnose.pairing.curve import CurvePoint, measure_points
from optrace.diagnose.pairing.growth import judge_growths
from optrace.diagnose.pairing.likeness import TensorMatcher
from optrace.diagnose.pairing.pairs import PairSet
from optrace.diagnose.pairing.search.by_constants import find_pairs_of_constants
from optrace.diagnose.pairing.search.by_names import pair_by_calls, pair_by_equal_names, pair_by_option
from optrace.diagnose.pairing.search.by_place import pair_by_place
from optrace.diagnose.pairing.search.by_values import pair_by_values
from optrace.diagnose.pairing.statuses import set_statuses
from optrace.diagnose.pairing.tensor_runs import TensorRun
from optrace.model.criteria import Criteria
from optrace.model.scope import ChosenCalls
from optrace.model.scope.matching import ScopeFilter


class TensorComparison(NamedTuple):
    """All that pairing two runs' tensors has shown."""

    pairs: PairSet
    points: list[CurvePoint]  # one for each pair, in the order of run A
    coverage: dict[str, RunCoverage]  # how much of each run the pairs compare, under the keys "A" and "B"
    tries: int  # how many pairs of tensors the search looked at

    def within(self, scope: ChosenCalls) -> "TensorComparison":
        """Return the comparison with only the pairs whose tensor of A lies in the chosen steps, modules and ranks."""
        is_chosen = ScopeFilter(scope).is_chosen
        chosen = []
        for point in self.points:
            tensor = point.reported_tensor  # the tensor of A under whose name the report shows the pair
            if is_chosen(tensor.call.step, tensor.module, tensor.rank):
                chosen.append(point)
        return self._replace(points=chosen)


def compare_tensors(
    a: list[RecordedCall], b: list[RecordedCall], pair_options: list[str], criteria: Criteria
) -> TensorComparison:
    """Pair and compare the tensors of two runs' calls. `pair_options` has the text of each `--pair A=B`."""
    pairs = PairSet(TensorRun(a), TensorRun(b))
    matcher = TensorMatcher()  # It reads the tensors' values, and measures how similar they are.
    for text in pair_options:
        pair_by_option(pairs, matcher, text)
    pair_by_equal_names(pairs, matcher)
    pair_by_values(pairs, matcher)
    pairs_of_constants = find_pairs_of_constants(pairs, matcher.values)
    # `pair_by_place` uses the order of the pairs so far. A program may make a constant, such as a mask, at any point.
    # The pairs of constants would mislead it, so they are added afterwards.
    pair_by_place(pairs, matcher)
    for pair in pairs_of_constants:
        pairs.add(pair)
    return _compare_pairs(pairs, matcher, criteria)


def compare_tensors_of_paired_calls(
    a: list[RecordedCall], b: list[RecordedCall], compared: Iterable[ComparedCall]
) -> TensorComparison:
    """Return a comparison of the tensors of two runs that have already been compared call by call.

    `compared` has the finding about each call. The pair of each result gets the kind of that finding as its status.
    """
    kinds = {call.b: call.finding.kind for call in compared}
    pairs = PairSet(TensorRun(a), TensorRun(b))
    pair_by_calls(pairs)
    comparison = _compare_pairs(pairs, TensorMatcher(), criteria={})
    for point in comparison.points:
        if point.pair.b.is_output:
            point.status = kinds[point.pair.b.call]
        elif point.status == "cause":  # A difference that begins in an argument is reported as "inputs".
            point.status = "inputs"
    return comparison


def _compare_pairs(pairs: PairSet, matcher: TensorMatcher, criteria: Criteria) -> TensorComparison:
    points = measure_points(pairs, matcher.values)
    set_statuses(points, matcher.values, criteria)
    judge_growths(points, pairs)  # A point's growth is its error divided by that of its inputs.
    runs = {"A": pairs.run_a, "B": pairs.run_b}
    coverage = {name: measure_coverage(run, pairs, matcher.values) for name, run in runs.items()}
    return TensorComparison(pairs, points, coverage, matcher.tries)
