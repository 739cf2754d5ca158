"""Comparing one call of run A with the same call of run B, by their inputs, their outputs and how they ended.

A call's *case* is the file with its recorded values. An *operand* is one tensor or plain value among a call's inputs or
outputs, and an `OperandPair` has it as `a` in run A and as `b` in run B. A `Finding` is the result of comparing two
calls. `has_earlier_difference` says that some earlier call has made a difference that is more than rounding.

An `OperandDifference` says how one operand differs. Its `agreement` is "same", "close" (within the *criteria*, which
are the limits on the error), "differs" or "unknown" (not recorded). Its `error` is the root mean square of B - A.
"""

from collections.abc import Hashable
from typing import TypeAlias

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.differences import Agreement, OperandComparer, OperandDifference
from optrace.diagnose.diff.endings import compare_endings
from optrace.diagnose.diff.findings import Finding, FindingKind
from optrace.diagnose.diff.operand_pairs import OperandPair, pair_inputs, pair_outputs
from optrace.diagnose.diff.rounding import RoundingHistory, could_inputs_explain
from optrace.diagnose.operands import CallOperands, read_operands
from optrace.diagnose.outlines import are_equal_with_values
from optrace.model.criteria import Criteria
from optrace.model.errors import CaseError
from optrace.model.record import Record
from optrace.runtime.bounded_cache import BoundedCache

_Differences: TypeAlias = dict[str, OperandDifference]  # by the operands' names

_SAME = Finding("same")


class CallComparer:
    """Compares calls one after another, in the order in which they ended, and learns from each how the runs round."""

    def __init__(self, criteria: Criteria) -> None:
        self._criteria = criteria  # If it is empty, each case's own criteria apply.
        self._operand_comparer = OperandComparer()
        self._rounding = RoundingHistory()  # which values differ by rounding alone, and which dtypes the runs have used
        # Most calls repeat earlier cases, so findings are cached. A finding depends on what is known about rounding, so
        # each is kept with `_rounding.revision`, a number that grows whenever that knowledge changes.
        self._findings: BoundedCache[Hashable, tuple[Finding, int]] = BoundedCache(1 << 16)

    def compare(self, a: RecordedCall, b: RecordedCall, has_earlier_difference: bool) -> Finding:
        """Return the finding about two calls. It is `unknown` if a case is missing or damaged.

        Each call has the path of its case, and a `status` that says whether it returned, raised or never finished.
        """
        key = (a.case_path, b.case_path, a.status, b.status, has_earlier_difference)
        revision = self._rounding.revision
        if cached := self._findings.get(key):
            finding, cached_revision = cached
            if cached_revision == revision or finding.kind == "same":
                return finding
        finding = self._compare_cases(a, b, has_earlier_difference)
        self._findings.put(key, (finding, revision))
        return finding

    def note_unpaired(self, call: RecordedCall, run: str, has_earlier_difference: bool) -> None:
        """Do nothing about a call that only one run made. `compare_runs` calls this on every kind of comparer.

        This comparer need not follow that call's results, since each later call has the values of its own inputs.
        """

    def _compare_cases(self, a: RecordedCall, b: RecordedCall, has_earlier_difference: bool) -> Finding:
        # This check only saves time. It is true if the two files are equal and lack no values.
        if a.status == b.status == "ok" and are_equal_with_values(a.case_path, b.case_path):
            return _SAME
        try:
            operands_a = read_operands(a.case_path)
            operands_b = read_operands(b.case_path)
            if operands_a is None or operands_b is None:
                return Finding("unknown", f"its case is missing from {'A' if operands_a is None else 'B'}")
            endings = None
            if a.status != "ok" or b.status != "ok":
                endings = compare_endings(a, operands_a.record, b, operands_b.record)
            return self._compare_operands(operands_a, operands_b, endings, has_earlier_difference)
        except CaseError as error:
            return Finding("unknown", str(error))

    def _compare_operands(
        self, a: CallOperands, b: CallOperands, endings: OperandDifference | None, has_earlier_difference: bool
    ) -> Finding:
        """Compare two calls' operands.

        `endings` is given if either call did not return. It says how their endings differ, and replaces their outputs.
        """
        input_pairs = pair_inputs(a, b)
        output_pairs = pair_outputs(a, b) if endings is None else []
        self._rounding.note_dtypes(input_pairs + output_pairs)
        inputs = self._compare_inputs(input_pairs, is_short_reason_enough=has_earlier_difference)
        changed_inputs = {
            pair.name: inputs[pair.name]
            for pair in input_pairs
            if not self._rounding.is_only_rounding(pair, inputs[pair.name], has_earlier_difference)
        }
        # A call that inherits a difference needs no report of which elements are wrong, which is slow to make.
        is_short_reason_enough = has_earlier_difference and bool(changed_inputs)
        outputs = self._compare_outputs(output_pairs, inputs, a.record, is_short_reason_enough)
        if endings is not None:
            outputs["the call"] = endings
        is_random = a.record.random or b.record.random  # whether the op draws random numbers
        kind, reason = _classify(inputs, changed_inputs, outputs, is_random, has_earlier_difference)
        if not changed_inputs and kind in ("close", "drift"):
            self._rounding.note_rounded(input_pairs, inputs)
            self._rounding.note_rounded(output_pairs, outputs)
        has_values = bool(outputs) or any(operand.tensor for operand in a.inputs.values())
        return Finding(kind, reason, _largest_relative_error(inputs), _largest_relative_error(outputs), has_values)

    def _compare_inputs(self, pairs: list[OperandPair], is_short_reason_enough: bool) -> _Differences:
        # Where the runs have had different dtypes for one tensor, inputs may have been rounded to the coarser dtype.
        earlier_dtype = self._rounding.coarsest_one_sided_dtype
        return {
            pair.name: self._operand_comparer.compare(
                pair.a, pair.b, self._criteria, earlier_dtype, is_short_reason_enough
            )
            for pair in pairs
        }

    def _compare_outputs(
        self, pairs: list[OperandPair], inputs: _Differences, record_a: Record, is_short_reason_enough: bool
    ) -> _Differences:
        # Rounding at earlier calls can excuse an output only if it has reached the inputs.
        has_inexact_input = any(difference.error for difference in inputs.values())
        earlier_dtype = self._rounding.coarsest_one_sided_dtype if has_inexact_input else None
        return {
            pair.name: self._operand_comparer.compare(
                pair.a, pair.b, self._criteria_for(pair, record_a), earlier_dtype, is_short_reason_enough
            )
            for pair in pairs
        }

    def _criteria_for(self, output: OperandPair, record_a: Record) -> Criteria:
        """Return the user's criteria, or else those that run A recorded for this output, or else for the whole call."""
        if self._criteria:
            return self._criteria
        tensor = None if output.a is None else output.a.tensor
        if tensor is not None and tensor.criteria:
            return tensor.criteria
        return record_a.criteria


def _classify(
    inputs: _Differences,
    changed_inputs: _Differences,
    outputs: _Differences,
    is_random: bool,
    has_earlier_difference: bool,
) -> tuple[FindingKind, str]:
    """Return the kind of finding and its reason. `changed_inputs` are those that may differ by more than rounding.

    The kind says why the calls differ:

    - "inherited": the inputs differ, because an earlier call made a difference.
    - "inputs": the inputs differ, though no earlier call made a difference.
    - "random": the op draws random numbers.
    - "unexplained": the outputs differ, and an input could not be compared.
    - "cause": the outputs differ by more than the inputs can explain.
    - "drift": the outputs differ, but rounding in the inputs could explain that.
    """
    differing_input = _describe_first(changed_inputs, "differs")
    differing_output = _describe_first(outputs, "differs")
    if changed_inputs and (differing_input or differing_output):
        if has_earlier_difference:
            return "inherited", differing_output or differing_input
        return "inputs", differing_input
    if not differing_output:
        return _classify_without_difference(inputs, outputs)
    if is_random:
        return "random", differing_output
    if unknown_input := _describe_first(inputs, "unknown"):
        return "unexplained", f"{differing_output}; {unknown_input}"
    beyond_rounding = {
        name: difference
        for name, difference in outputs.items()
        if not could_inputs_explain(inputs.values(), difference)
    }
    if wrong_output := _describe_first(beyond_rounding, "differs"):
        return "cause", wrong_output
    return "drift", differing_output


def _classify_without_difference(inputs: _Differences, outputs: _Differences) -> tuple[FindingKind, str]:
    """Return the kind of finding and its reason, for a call none of whose outputs fails the criteria."""
    for differences in (inputs, outputs):
        if unknown_operand := _describe_first(differences, "unknown"):
            return "unknown", unknown_operand
    has_close_input = any(difference.agreement == "close" for difference in inputs.values())
    if has_close_input or any(difference.error for difference in outputs.values()):
        return "close", ""
    return "same", ""


def _describe_first(differences: _Differences, agreement: Agreement) -> str:
    """Return `name: reason` for the first operand whose `agreement` is the given one, or else an empty text."""
    for name, difference in differences.items():
        if difference.agreement == agreement:
            return f"{name}: {difference.reason}"
    return ""


def _largest_relative_error(differences: _Differences) -> float:
    return max([difference.relative_error for difference in differences.values()], default=0.0)
