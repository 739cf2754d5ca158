"""Comparing one call of run A with the same call of run B, by the fingerprints that `--stats` has logged.

A fingerprint is a few numbers that stand for a tensor's values, and a call's `stats` has their text. An operand is one
tensor or plain value among a call's inputs or outputs. An `ErrorEstimate` says how one operand differs between the
runs, and a `Finding` is the result of comparing the whole call. The runs have *parted* once some earlier call has made
a difference that is more than rounding.

A finding's kind is "same", "close" (within rounding), "drift" (rounding that has grown too large), "cause" (a new
difference), "inherited" (from an earlier one), "inputs" (they differ for no known reason), "random" or "unknown".
`CallCircumstances` is what is known of a call before its outputs are judged. The `ErrorHistory` has the errors of
earlier results, by their addresses. Criteria are the user's limits on the error.
"""

from collections import defaultdict, deque

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.endings import compare_endings
from optrace.diagnose.diff.estimates.errors import ErrorEstimate
from optrace.diagnose.diff.estimates.history import ErrorHistory
from optrace.diagnose.diff.estimates.inputs import CallCircumstances, InputEstimator
from optrace.diagnose.diff.estimates.limits import relative_error_limit, rounding_eps
from optrace.diagnose.diff.estimates.outputs import JudgedOutput, judge_mismatch, judge_output
from optrace.diagnose.diff.findings import Finding, FindingKind
from optrace.diagnose.diff.operand_pairs import pair_inputs, pair_outputs
from optrace.diagnose.fingerprinted_calls import name_sole_result, read_fingerprinted
from optrace.diagnose.operands import CallOperands
from optrace.model.criteria import Criteria
from optrace.model.errors import CaseError
from optrace.model.fingerprints import has_only_plain_outputs

# The kinds of finding about an output, from the one that says most about its call to the one that says least.
_KINDS_BY_WEIGHT: list[FindingKind] = ["cause", "inherited", "drift", "unknown", "close", "same"]
_MOST_UNREAD_CALLS = 50_000  # more than the calls of a large model's training step
_SAME = Finding("same")


class FingerprintComparer:
    """Compares calls one after another, in the order in which they ended, and follows errors from each to the next."""

    def __init__(self, criteria: Criteria) -> None:
        # The relative error that the criteria allow. This raises if fingerprints cannot check them.
        self._limit = relative_error_limit(criteria, is_required=True)
        self._history = ErrorHistory()
        self._inputs = InputEstimator(self._history)
        # For each running call of run B, by its process and number: the worst error among the results inside it.
        self._inner_errors: dict[tuple[int, int], list[ErrorEstimate]] = defaultdict(list)
        # The latest calls of run B that were equal to those of A. They are decoded only if a later call differs.
        self._unread_calls: deque[RecordedCall] = deque(maxlen=_MOST_UNREAD_CALLS)

    def compare(self, a: RecordedCall, b: RecordedCall, has_earlier_difference: bool) -> Finding:
        """Return the finding about two calls. It is `unknown` if either has no fingerprints."""
        inner_errors = self._inner_errors.pop((b.context.pid, b.number), [])
        if _are_logged_alike(a, b):
            self._unread_calls.append(b)
            return _SAME
        self._note_unread_calls()
        try:
            operands_a = _read_operands(a)
            operands_b = _read_operands(b)
            if operands_a is None or operands_b is None:
                return Finding("unknown", f"its case is missing from {'A' if operands_a is None else 'B'}")
            call = self._describe_circumstances(a, b, operands_a, operands_b, has_earlier_difference, inner_errors)
            if a.status == b.status == "ok":
                outputs = self._judge_outputs(operands_a, operands_b, call)
            else:
                outputs = [_judge_endings(a, b, operands_a, operands_b, call)]
        except CaseError as error:
            return Finding("unknown", str(error))
        if b.parent_number is not None:
            self._note_inner_errors((b.context.pid, b.parent_number), outputs)
        return _conclude(outputs, call, is_random=operands_a.record.random or operands_b.record.random)

    def note_unpaired(self, call: RecordedCall, run: str, has_earlier_difference: bool) -> None:
        """Note a call that only this run, "A" or "B", made.

        Like any call, it adds a rounding error to its results, which the later calls that read them then inherit.
        """
        self._note_unread_calls()
        operands = _read_if_possible(call)
        if operands is None:
            return
        pid = call.context.pid
        is_traced = run == "B"  # Only the addresses of run B are known to the history.
        sources = [self._history.find_by_address(pid, operand) for operand in operands.inputs.values() if is_traced]
        for output in operands.outputs.values():
            estimate = self._history.note_unpaired_result(output, list(filter(None, sources)))
            if estimate is not None:
                estimate.is_inherited = has_earlier_difference
            if is_traced:
                self._history.note_memory(pid, output, estimate)

    def _note_unread_calls(self) -> None:
        while self._unread_calls:
            call = self._unread_calls.popleft()
            if operands := _read_if_possible(call):
                for output in operands.outputs.values():
                    self._history.note_equal_result(call.context.pid, output)

    def _describe_circumstances(
        self,
        a: RecordedCall,
        b: RecordedCall,
        operands_a: CallOperands,
        operands_b: CallOperands,
        has_earlier_difference: bool,
        inner_errors: list[ErrorEstimate],
    ) -> CallCircumstances:
        traces_run_b = b.logged_fingerprints is not None  # whether results are traced by B's addresses, and not by A's
        context = b.context if traces_run_b else a.context
        limit = (
            relative_error_limit(operands_a.record.criteria, is_required=False) if self._limit is None else self._limit
        )
        eps = rounding_eps(operands_a, operands_b)
        call = CallCircumstances(
            context.op, context.pid, traces_run_b, has_earlier_difference, eps, limit, inner_errors
        )
        for pair in pair_inputs(operands_a, operands_b):
            self._inputs.add(pair, call)
        return call

    def _judge_outputs(self, a: CallOperands, b: CallOperands, call: CallCircumstances) -> list[JudgedOutput]:
        # `uninitialised` marks a call whose results mean nothing yet. A collective, such as an all-reduce, fills its
        # buffers after it has returned.
        if a.record.uninitialised:
            for operand in (b if call.traces_run_b else a).inputs.values():
                self._history.note_memory(call.pid, operand, None)
        return [judge_output(pair, call, self._history) for pair in pair_outputs(a, b)]

    def _note_inner_errors(self, parent: tuple[int, int], outputs: list[JudgedOutput]) -> None:
        """Keep, for the call around this one, the worst error among the results inside it."""
        # Noise is a result whose values are themselves mostly rounding errors.
        errors = [
            output.estimate for output in outputs if not output.estimate.is_mostly_rounding_noise
        ] + self._inner_errors[parent]
        if errors:
            self._inner_errors[parent] = [max(errors, key=ErrorEstimate.severity_key)]


def _are_logged_alike(a: RecordedCall, b: RecordedCall) -> bool:
    """Return whether two calls have equal arguments and equal fingerprints of all their results. This is quick."""
    # Plain outputs have no NaN, no Inf, and none of the hugely negative values of an attention mask.
    if (
        a.logged_fingerprints is None
        or b.logged_fingerprints is None
        or a.logged_fingerprints.text != b.logged_fingerprints.text
        or not has_only_plain_outputs(a.logged_fingerprints.text)
    ):
        return False
    if a.case_path is None or b.case_path is None:
        # A run with GEN_CASE=3 writes no cases. It describes each call in a line of its log, which is the `event`.
        return a.mode_3_signature is not None and a.mode_3_signature == b.mode_3_signature
    return a.case_path.rpartition("/")[2] == b.case_path.rpartition("/")[2]  # A case's name is a digest of its content.


def _read_operands(call: RecordedCall) -> CallOperands | None:
    """Return a call's operands. If it was recorded with values, list its outputs as `--stats` would have."""
    operands = read_fingerprinted(call)
    if operands is None or call.logged_fingerprints is not None:
        return operands
    outputs = {output.name: output for output in operands.outputs.values() if output.is_numeric}
    return operands._replace(outputs=name_sole_result(outputs))


def _read_if_possible(call: RecordedCall) -> CallOperands | None:
    try:
        return read_fingerprinted(call)
    except CaseError:
        return None


def _judge_endings(
    a: RecordedCall,
    b: RecordedCall,
    operands_a: CallOperands,
    operands_b: CallOperands,
    call: CallCircumstances,
) -> JudgedOutput:
    """Return what it shows that one of the calls, or both, raised or never finished."""
    difference = compare_endings(a, operands_a.record, b, operands_b.record)
    reason = f"the call: {difference.reason}"
    if difference.agreement == "differs":
        return judge_mismatch(reason, call)
    return JudgedOutput(difference.agreement, ErrorEstimate(0.0, 0.0), reason)


def _conclude(outputs: list[JudgedOutput], call: CallCircumstances, is_random: bool) -> Finding:
    """Return the finding about a call, given what each of its outputs shows."""
    no_output = JudgedOutput("same", ErrorEstimate(0.0, 0.0))
    worst = min(outputs, key=lambda output: _KINDS_BY_WEIGHT.index(output.kind), default=no_output)
    kind = worst.kind
    reason = "" if kind == "same" else worst.reason
    # `changed_input_reason` describes an input that differs by more than rounding. `inputs_without_fingerprint` inputs
    # have guessed errors.
    if call.changed_input_reason and not call.has_earlier_difference:
        kind, reason = "inputs", call.changed_input_reason
    elif call.changed_input_reason and kind != "inherited":
        kind, reason = "inherited", call.changed_input_reason
    elif kind == "cause" and is_random:
        kind = "random"
    seen_inputs = [error for name, error in call.inputs.items() if name not in call.inputs_without_fingerprint]
    input_error = max([error.relative_error for error in seen_inputs], default=0.0)
    output_error = max([output.estimate.relative_error for output in outputs], default=0.0)
    has_values = bool(outputs or seen_inputs)
    return Finding(
        kind,
        reason,
        input_error,
        output_error,
        has_values,
        inputs_without_fingerprint=tuple(call.inputs_without_fingerprint),
    )
