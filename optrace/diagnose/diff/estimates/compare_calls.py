"""Comparing one call of run A with the same call of run B, by the fingerprints that `--stats` has logged.

A *fingerprint* is a few numbers that stand for a tensor's values. A call's *case* is the file that describes its
*operands*, which are its inputs and outputs. An `ErrorEstimate` says how one operand differs between the runs.
`has_earlier_difference` says that some earlier call has made a difference that is more than rounding. *Criteria* are
limits on the error.

A `Finding` is the result of comparing the whole call. Its kind is "same", "close" (within rounding), "drift" (rounding
that has grown too large), "cause" (a new difference), "inherited" (from an earlier difference), "inputs" (the inputs
differ for no known reason), "random" (the op draws random numbers) or "unknown".
"""

from collections import defaultdict, deque

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.endings import compare_endings
from optrace.diagnose.diff.estimates.errors import ErrorEstimate
from optrace.diagnose.diff.estimates.history import ErrorHistory
from optrace.diagnose.diff.estimates.inputs import CallCircumstances, InputEstimator
from optrace.diagnose.diff.estimates.limits import coarsest_eps_of_calls, relative_error_limit
from optrace.diagnose.diff.estimates.outputs import JudgedOutput, judge_mismatch, judge_output
from optrace.diagnose.diff.findings import Finding, FindingKind
from optrace.diagnose.diff.operand_pairs import pair_inputs, pair_outputs
from optrace.diagnose.fingerprinted_calls import name_sole_result, read_fingerprinted
from optrace.diagnose.operands import CallOperands
from optrace.model.criteria import Criteria
from optrace.model.errors import CaseError
from optrace.model.fingerprints import is_finite_and_unmasked

# A call gets the first of these kinds that any of its outputs has.
_KINDS_BY_IMPORTANCE: list[FindingKind] = ["cause", "inherited", "drift", "unknown", "close", "same"]
_MOST_UNDECODED_CALLS = 50_000  # more than the calls of a large model's training step
_SAME = Finding("same")


class FingerprintComparer:
    """Compares calls one after another, in the order in which they ended, and follows errors from each to the next."""

    def __init__(self, criteria: Criteria) -> None:
        # The relative error that the criteria allow. This raises if fingerprints cannot check them.
        self._users_error_limit = relative_error_limit(criteria, is_required=True)
        self._history = ErrorHistory()  # the errors of earlier results, by their addresses
        self._input_estimator = InputEstimator(self._history)
        # For each running call of run B, by its process and number: the worst error among the results inside it.
        self._inner_errors: dict[tuple[int, int], list[ErrorEstimate]] = defaultdict(list)
        # The latest calls of run B that were equal to those of A. They are decoded only if a later call differs.
        self._undecoded_equal_calls: deque[RecordedCall] = deque(maxlen=_MOST_UNDECODED_CALLS)

    def compare(self, a: RecordedCall, b: RecordedCall, has_earlier_difference: bool) -> Finding:
        """Return the finding about two calls. It is `unknown` if either has no fingerprints."""
        inner_errors = self._inner_errors.pop((b.context.pid, b.number), [])
        if _are_logged_alike(a, b):
            self._undecoded_equal_calls.append(b)
            return _SAME
        self._add_equal_calls_to_history()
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
        """Note a call that only one run made. `run` is "A" or "B".

        Like any call, it adds a rounding error to its results, which then reaches the later calls that read them.
        """
        self._add_equal_calls_to_history()
        operands = _read_if_possible(call)
        if operands is None:
            return
        pid = call.context.pid
        is_followed = run == "B"  # Only the addresses of run B are known to the history.
        sources = [self._history.find_by_address(pid, operand) for operand in operands.inputs.values() if is_followed]
        for output in operands.outputs.values():
            estimate = self._history.note_unpaired_result(output, list(filter(None, sources)))
            if estimate is not None:
                estimate.is_inherited = has_earlier_difference
            if is_followed:
                self._history.note_error_at_address(pid, output, estimate)

    def _add_equal_calls_to_history(self) -> None:
        while self._undecoded_equal_calls:
            call = self._undecoded_equal_calls.popleft()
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
        """Return what is known about a pair of calls before their outputs are judged, such as their inputs' errors."""
        # Results are followed by their addresses in one run only. That is run B, if it has logged the addresses.
        follows_run_b = b.logged_fingerprints is not None
        context = b.context if follows_run_b else a.context
        limit = self._users_error_limit
        if limit is None:
            limit = relative_error_limit(operands_a.record.criteria, is_required=False)
        eps = coarsest_eps_of_calls(operands_a, operands_b)  # the machine epsilon of their least precise dtype
        call = CallCircumstances(
            context.op, context.pid, follows_run_b, has_earlier_difference, eps, limit, inner_errors
        )
        for pair in pair_inputs(operands_a, operands_b):
            self._input_estimator.add(pair, call)
        return call

    def _judge_outputs(self, a: CallOperands, b: CallOperands, call: CallCircumstances) -> list[JudgedOutput]:
        # `uninitialised` marks a call whose results mean nothing yet, such as an all-reduce, which fills its inputs
        # after it has returned. The errors at those addresses are no longer known.
        if a.record.uninitialised:
            for operand in (b if call.follows_run_b else a).inputs.values():
                self._history.note_error_at_address(call.pid, operand, None)
        return [judge_output(pair, call, self._history) for pair in pair_outputs(a, b)]

    def _note_inner_errors(self, parent: tuple[int, int], outputs: list[JudgedOutput]) -> None:
        """Keep the worst error among the results inside a call. `parent` is that call's process id and number."""
        errors = [output.estimate for output in outputs if not output.estimate.are_values_only_noise]
        errors += self._inner_errors[parent]
        if errors:
            self._inner_errors[parent] = [max(errors, key=ErrorEstimate.severity_key)]


def _are_logged_alike(a: RecordedCall, b: RecordedCall) -> bool:
    """Return whether two calls have equal arguments and equal fingerprints of all their results. This is quick."""
    # A result with NaN, Inf or the hugely negative values of an attention mask always gets the full comparison.
    if (
        a.logged_fingerprints is None
        or b.logged_fingerprints is None
        or a.logged_fingerprints.text != b.logged_fingerprints.text
        or not is_finite_and_unmasked(a.logged_fingerprints.text)
    ):
        return False
    if a.case_path is None or b.case_path is None:
        # A run with `--mode 3` writes no cases. Its log has a summary of each call's arguments instead.
        return a.event_log_summary is not None and a.event_log_summary == b.event_log_summary
    return a.case_path.rpartition("/")[2] == b.case_path.rpartition("/")[2]  # A case's name is a digest of its content.


def _read_operands(call: RecordedCall) -> CallOperands | None:
    """Return a call's operands. If the call has values and no fingerprints, name its outputs as `--stats` does."""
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
    """Judge how the calls ended, as if that were an output. At least one of them raised or never finished."""
    difference = compare_endings(a, operands_a.record, b, operands_b.record)
    reason = f"the call: {difference.reason}"
    if difference.agreement == "differs":
        return judge_mismatch(reason, call)
    return JudgedOutput(difference.agreement, ErrorEstimate(error=0.0, magnitude=0.0), reason)


def _conclude(outputs: list[JudgedOutput], call: CallCircumstances, is_random: bool) -> Finding:
    """Return the finding about a call, given what each of its outputs shows."""
    no_output = JudgedOutput("same", ErrorEstimate(error=0.0, magnitude=0.0))
    worst = min(outputs, key=lambda output: _KINDS_BY_IMPORTANCE.index(output.kind), default=no_output)
    kind = worst.kind
    reason = "" if kind == "same" else worst.reason
    # `changed_input_reason` is set if some input differs by more than rounding.
    if call.changed_input_reason and not call.has_earlier_difference:
        kind, reason = "inputs", call.changed_input_reason
    elif call.changed_input_reason and kind != "inherited":
        kind, reason = "inherited", call.changed_input_reason
    elif kind == "cause" and is_random:
        kind = "random"
    # The errors of the inputs without a fingerprint are only guessed, so they are not reported.
    known_errors = [error for name, error in call.input_errors.items() if name not in call.inputs_without_fingerprint]
    input_error = max([error.relative_error for error in known_errors], default=0.0)
    output_error = max([output.estimate.relative_error for output in outputs], default=0.0)
    has_values = bool(outputs or known_errors)
    return Finding(
        kind,
        reason,
        input_error,
        output_error,
        has_values,
        inputs_without_fingerprint=tuple(call.inputs_without_fingerprint),
    )
