"""From pairs of outputs to a verdict on their values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from optrace.metrics.default.cancellation import Nudge, is_cancellation
from optrace.metrics.error_map import error_map
from optrace.metrics.judge import judge
from optrace.metrics.rounding import dtype_of
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.replay.checking.matching import Match
from optrace.replay.checking.observation import Output
from optrace.replay.checking.verdict import Verdict


@dataclass
class Judge:
    given: Criteria  # by the user, over all others
    own: Criteria = field(default_factory=dict)  # the case's, for outputs that have none of their own
    number_precision: str | None = None  # of the tensors that a Python float was computed from
    precise: Callable[[Output, Nudge | None], Array | None] = lambda *_: None  # the reference's, in double precision
    maps_errors: bool = False

    def verdict(self, matches: list[Match]) -> Verdict:
        verdicts = list(self._each(matches))
        if unchecked := [verdict for verdict in verdicts if not verdict]:
            return min(unchecked, key=lambda verdict: verdict.status != "fail")
        if not verdicts:
            return Verdict("ran", "there is nothing to compare: no result, and no input changed")
        metrics: dict[str, float] = {}
        for verdict in verdicts:
            metrics |= {name: max(value, metrics.get(name, value)) for name, value in verdict.metrics.items()}
        weak = all(verdict.weak for verdict in verdicts)
        return Verdict("pass", f"could hardly have failed: {verdicts[0].reason}" if weak else "", metrics, weak=weak)

    def _each(self, matches: list[Match]) -> Iterator[Verdict]:
        for name, actual, expected in matches:
            if missing := expected.missing or actual.missing:
                yield Verdict("ran", f"{name} was not compared: {missing}")
            elif actual.array is not None and expected.array is not None:
                yield self._arrays(name, actual, actual.array, expected.array)
            elif actual.plain != expected.plain:
                yield Verdict("fail", f"{name} is {actual}, expected {expected}", cause="values")
            elif actual.plain != "None":
                yield Verdict("pass")

    def _arrays(self, name: str, output: Output, actual: Array, expected: Array) -> Verdict:
        dtype = (
            self.number_precision
            if output.is_python_number and actual.dtype.kind == expected.dtype.kind == "f"
            else None
        )
        if dtype and (
            DTYPES[dtype].kind != "float"
            or not DTYPES[dtype].smallest_normal <= abs(expected.item()) <= DTYPES[dtype].max
        ):
            dtype = None  # rounded to that dtype, any two such numbers would agree
        return self.compare(name, output, actual, expected, dtype)

    def compare(self, name: str, output: Output, actual: Array, expected: Array, dtype: str | None) -> Verdict:
        """At the precision of `dtype`, or else the arrays' own."""
        criteria, precise = self.given or (output.declared and output.declared.criteria) or self.own, None
        comparison = judge(actual, expected, criteria, dtype=dtype)
        if not comparison and not criteria and (precise := self.precise(output, None)) is not None:
            precise = precise if precise.shape == expected.shape else None
            comparison = judge(actual, expected, dtype=dtype, precise=precise)
            held_as = DTYPES[dtype] if dtype else dtype_of(actual.dtype)
            if not comparison and is_cancellation(actual, held_as, partial(self.precise, output)):
                return Verdict("pass", metrics={"max_abs_error": comparison.metrics["max_abs_error"]})
        if comparison:
            return Verdict("pass", comparison.weak, comparison.metrics, weak=bool(comparison.weak))
        mapped = error_map(actual, expected, dtype=dtype, precise=precise) if self.maps_errors else None
        return Verdict("fail", f"{name}: {comparison.reason}", comparison.metrics, "values", error_map=mapped)
