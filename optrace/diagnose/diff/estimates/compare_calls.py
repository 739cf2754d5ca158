"""Comparing one call of run A with the same call of run B, by the fingerprints that `--stats` has logged.

A fingerprint is a few numbers that stand for a tensor's values. An operand is one tensor or plain value among a call's
inputs or outputs, and an `OperandPair` has it as `a` in run A and as `b` in run B. An `ErrorEstimate` says how the two
differ, and a `Finding` is the result of comparing the whole call. The runs have *parted* once some earlier call has
made a difference that is more than rounding.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from optrace.diagnose.compact_calls import CompactCall
from optrace.diagnose.diff.differences import OperandComparer
from optrace.diagnose.diff.endings import compare_endings
from optrace.diagnose.diff.estimates.errors import (
    ErrorEstimate,
    describe_error,
    estimate_error,
    find_scale,
    is_reordering,
)
from optrace.diagnose.diff.estimates.explanations import explain, habits_of, own_rounding
from optrace.diagnose.diff.estimates.history import ErrorHistory
from optrace.diagnose.diff.estimates.limits import drift_limit, limit_in, rounding_eps, underflow_error
from optrace.diagnose.diff.findings import Finding, FindingKind
from optrace.diagnose.diff.operand_pairs import OperandPair, pair_inputs, pair_outputs
from optrace.diagnose.diff.rounding import amplify
from optrace.diagnose.fingerprinted_calls import fingerprint_of, name_sole_result, read_fingerprinted
from optrace.diagnose.operands import CallOperands, Operand
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES
from optrace.model.errors import CaseError
from optrace.model.fingerprints import ValueFingerprint

# The kinds of finding about an output, from the one that says most about its call to the one that says least.
_KINDS_BY_WEIGHT: list[FindingKind] = ["cause", "inherited", "drift", "unknown", "close", "same"]
_LARGEST_HONEST_SCALE = 0.75  # in units of eps; rounding one factor, such as a norm, scales a result by up to 0.5


@dataclass
class _CallEvidence:
    """What is known about a pair of calls before their outputs are looked at."""

    op: str
    pid: int  # of the process whose addresses are followed
    follows_b: bool  # whether those are run B's addresses
    have_runs_parted: bool
    eps: float  # of the coarsest dtype that the op may have rounded to
    limit: float | None  # the relative error that the user or the op allows, if either has said
    inputs: dict[str, ErrorEstimate] = field(default_factory=dict)  # of the tensors, and of numbers that differ
    inner: list[ErrorEstimate] = field(default_factory=list)  # of the worst result of the calls inside this one
    uncompared: list[str] = field(default_factory=list)  # the input tensors whose errors are only guessed
    changed_input: str = ""  # says how the first input differs that rounding cannot explain

    def followed(self, pair: OperandPair) -> Operand | None:
        return pair.b if self.follows_b else pair.a

    def sources_of(self, output: OperandPair) -> list[ErrorEstimate]:
        """Return the errors that an output may have got its own from."""
        if habits_of(self.op).has_lists and "[" in output.name:
            index = output.name[output.name.rindex("[") :]
            return [error for name, error in self.inputs.items() if name.endswith(index) or "[" not in name]
        return [*self.inner, *self.inputs.values()]


class FingerprintComparer:
    """Compares calls one after another, in the order in which they ended, and follows errors from each to the next."""

    def __init__(self, criteria: Criteria) -> None:
        self._limit = limit_in(criteria, is_required=True)
        self._history = ErrorHistory()
        self._plain_values = OperandComparer()
        # For each running call of run B, by its process and number: the errors of the results inside it.
        self._inner_errors: dict[tuple[int, int], list[ErrorEstimate]] = defaultdict(list)

    def compare(self, a: CompactCall, b: CompactCall, have_runs_parted: bool) -> Finding:
        """Return the finding about two calls. It is `unknown` if either has no fingerprints."""
        try:
            operands_a = _read_operands(a)
            operands_b = _read_operands(b)
            if operands_a is None or operands_b is None:
                return Finding("unknown", f"its case is missing from {'A' if operands_a is None else 'B'}")
            return self._compare_operands(a, b, operands_a, operands_b, have_runs_parted)
        except CaseError as error:
            return Finding("unknown", str(error))

    def note_unpaired(self, call: CompactCall, run: str, have_runs_parted: bool) -> None:
        """Note a call that only this run, "A" or "B", made. Its results are rounded, and later calls may read them."""
        try:
            operands = read_fingerprinted(call)
        except CaseError:
            return
        for output in operands.outputs.values() if operands else ():
            estimate = self._history.note_unpaired_result(output)
            if estimate is not None:
                estimate.is_inherited = have_runs_parted
            if run == "B":
                self._history.note_memory(call.context.pid, output, estimate)

    def _compare_operands(
        self, call_a: CompactCall, call_b: CompactCall, a: CallOperands, b: CallOperands, have_runs_parted: bool
    ) -> Finding:
        follows_b = call_b.stats is not None
        context = (call_b if follows_b else call_a).context
        limit = limit_in(a.record.criteria, is_required=False) if self._limit is None else self._limit
        evidence = _CallEvidence(context.op, context.pid, follows_b, have_runs_parted, rounding_eps(a, b), limit)
        evidence.inner = self._inner_errors.pop((call_b.context.pid, call_b.number), [])
        for pair in pair_inputs(a, b):
            self._add_input(pair, evidence)

        if call_a.status == call_b.status == "ok":
            outputs = [self._judge_output(pair, evidence) for pair in pair_outputs(a, b)]
            if a.record.uninitialised:  # A collective fills its buffers after it has returned.
                for operand in (b if follows_b else a).inputs.values():
                    self._history.note_memory(context.pid, operand, None)
        else:
            outputs = [_judge_endings(call_a, call_b, a, b, evidence)]
        if call_b.parent is not None:
            self._note_inner_errors((call_b.context.pid, call_b.parent), outputs)
        return _conclude(outputs, evidence, is_random=a.record.random or b.record.random)

    def _note_inner_errors(self, parent: tuple[int, int], outputs: list["_JudgedOutput"]) -> None:
        """Keep, for the call around this one, the largest error that rounding has given a result inside it."""
        errors = [output.estimate for output in outputs if not output.estimate.is_noise]
        errors += self._inner_errors[parent]
        self._inner_errors[parent] = sorted(errors, key=lambda error: (error.is_inherited, error.relative_error))[-1:]

    def _add_input(self, pair: OperandPair, evidence: _CallEvidence) -> None:
        """Add the error of one input: measured if both runs have its fingerprint, or else that of its source."""
        if pair.a is None or pair.b is None or pair.a.tensor is None or pair.b.tensor is None or _shapes_differ(pair):
            self._add_plain_input(pair, evidence)
            return
        history = self._history
        history.note_dtypes(pair.a.tensor.dtype, pair.b.tensor.dtype)
        followed = evidence.followed(pair)
        assert followed is not None
        source = history.find_by_address(evidence.pid, followed)
        fingerprints = _fingerprints_of(pair) if followed.fingerprint is not None else None
        if fingerprints is not None:
            estimate = self._measure_input(pair, fingerprints, source, evidence)
        elif source is not None:
            estimate = source
        else:
            estimate = _guess_input_error(pair, history)
            evidence.uncompared.append(pair.name)
        evidence.inputs[pair.name] = estimate

    def _add_plain_input(self, pair: OperandPair, evidence: _CallEvidence) -> None:
        """Add the error of an input that is not a tensor of one shape in both runs, if it has any."""
        difference = self._plain_values.compare(pair.a, pair.b, {}, self._history.precision)
        if not difference.error:
            return
        estimate = ErrorEstimate(difference.error, difference.magnitude)
        if difference.agreement == "differs" and not self._could_be_rounding(estimate, 0.0, evidence):
            estimate.is_inherited = True
            evidence.changed_input = evidence.changed_input or f"{pair.name}: {difference.reason}"
        evidence.inputs[pair.name] = estimate

    def _measure_input(
        self,
        pair: OperandPair,
        fingerprints: tuple[ValueFingerprint, ValueFingerprint],
        source: ErrorEstimate | None,
        evidence: _CallEvidence,
    ) -> ErrorEstimate:
        """Return the error of an input that has fingerprints. `source` is that of the result at its address."""
        a, b = fingerprints
        estimate = self._estimate(pair, a, b)
        if not estimate.error:
            return estimate
        if same_result := self._history.find_by_hashes((a.hash, b.hash)):
            return same_result
        if source is not None and source.error and estimate.relative_error <= amplify(source.relative_error):
            estimate.is_noise = source.is_noise
            estimate.is_inherited = source.is_inherited
        elif not self._could_be_rounding(estimate, evidence.eps, evidence):
            estimate.is_inherited = True
            evidence.changed_input = evidence.changed_input or f"{pair.name}: {describe_error(a, b, estimate)}"
        return estimate

    def _could_be_rounding(self, estimate: ErrorEstimate, eps: float, evidence: _CallEvidence) -> bool:
        """Return whether unrecorded code could have given an input this error, by rounding or from earlier errors."""
        earlier_error = self._history.largest_rounding
        if estimate.is_discrete:
            return earlier_error > 0 and not evidence.have_runs_parted
        allowed = own_rounding(estimate, max(eps, self._history.precision_eps))
        if evidence.limit is not None:
            allowed = evidence.limit
        if not evidence.have_runs_parted:
            allowed = max(allowed, min(amplify(earlier_error), 1))
        return estimate.relative_error <= allowed

    def _estimate(self, pair: OperandPair, a: ValueFingerprint, b: ValueFingerprint) -> ErrorEstimate:
        tensor = None if pair.a is None else pair.a.tensor
        estimate = estimate_error(a, b, tensor.count if tensor else 1, self._history.precision is not None)
        estimate.is_discrete = tensor is not None and not DTYPES[tensor.dtype].inexact
        return estimate

    def _judge_output(self, pair: OperandPair, evidence: _CallEvidence) -> "_JudgedOutput":
        """Return what one output shows about the call, and remember its error for the calls that will read it."""
        followed = evidence.followed(pair)
        fingerprints = _fingerprints_of(pair)
        if pair.a is None or pair.b is None or _shapes_differ(pair) or fingerprints is None:
            judged = self._judge_without_fingerprints(pair, evidence)
        else:
            judged = self._judge_fingerprints(pair, *fingerprints, evidence)
        if followed is not None:
            self._history.note_memory(evidence.pid, followed, None if judged.kind == "unknown" else judged.estimate)
        return judged

    def _judge_without_fingerprints(self, pair: OperandPair, evidence: _CallEvidence) -> "_JudgedOutput":
        difference = self._plain_values.compare(pair.a, pair.b, {}, None)
        if difference.agreement == "differs":
            return _judge_mismatch(f"{pair.name}: {difference.reason}", evidence)
        if difference.agreement == "unknown":
            run = "A" if pair.a is not None and fingerprint_of(pair.a) is None else "B"
            return _JudgedOutput("unknown", ErrorEstimate(0.0, 0.0), f"{pair.name}: it has no fingerprint in {run}")
        return _JudgedOutput("same", ErrorEstimate(0.0, 0.0))

    def _judge_fingerprints(
        self, pair: OperandPair, a: ValueFingerprint, b: ValueFingerprint, evidence: _CallEvidence
    ) -> "_JudgedOutput":
        assert pair.a is not None and pair.b is not None
        if pair.a.tensor is not None and pair.b.tensor is not None:
            self._history.note_dtypes(pair.a.tensor.dtype, pair.b.tensor.dtype)
        estimate = self._estimate(pair, a, b)
        if not estimate.error:
            return _JudgedOutput("same", estimate)
        kind = self._classify(pair, a, b, estimate, evidence)
        estimate.is_inherited = estimate.is_inherited or kind in ("cause", "inherited")
        self._history.note_result((a.hash, b.hash), estimate)
        return _JudgedOutput(
            kind, estimate, "" if kind == "close" else f"{pair.name}: {describe_error(a, b, estimate)}"
        )

    def _classify(
        self,
        pair: OperandPair,
        a: ValueFingerprint,
        b: ValueFingerprint,
        estimate: ErrorEstimate,
        evidence: _CallEvidence,
    ) -> FindingKind:
        """Return the kind of finding for an output that differs. Set its estimate's `is_noise` and `is_inherited`."""
        sources = evidence.sources_of(pair)
        estimate.is_inherited = any(source.is_inherited for source in sources)
        is_systematic = evidence.limit is None and _is_systematic(a, b, estimate, sources, evidence.eps)
        if not is_systematic and _is_within_own_rounding(pair, estimate, evidence):
            return "close"
        if estimate.is_inherited:
            return "inherited"
        explanation = "none"
        may_be_explained = evidence.limit is None or any(source.error for source in sources)
        if may_be_explained and estimate.error < math.inf and not is_systematic:
            explanation = explain(evidence.op, sources, estimate, evidence.eps)
        if explanation == "none" and estimate.error <= underflow_error(pair):
            explanation = "noise"
        if explanation == "none":
            return "inherited" if evidence.have_runs_parted and evidence.uncompared else "cause"
        estimate.is_noise = explanation == "noise"
        if evidence.limit is not None:
            return "drift"
        eps = max(evidence.eps, self._history.precision_eps)
        return "close" if estimate.is_noise or estimate.relative_error <= drift_limit(eps) else "drift"


@dataclass
class _JudgedOutput:
    """What one output shows about its call."""

    kind: FindingKind
    estimate: ErrorEstimate
    reason: str = ""


def _read_operands(call: CompactCall) -> CallOperands | None:
    """Return a call's operands. If it was recorded with values, list its outputs as `--stats` would have."""
    operands = read_fingerprinted(call)
    if operands is None or call.stats is not None:
        return operands
    outputs = {output.name: output for output in operands.outputs.values() if output.is_numeric}
    return operands._replace(outputs=name_sole_result(outputs))


def _shapes_differ(pair: OperandPair) -> bool:
    return pair.a is not None and pair.b is not None and pair.a.shape != pair.b.shape


def _fingerprints_of(pair: OperandPair) -> tuple[ValueFingerprint, ValueFingerprint] | None:
    a = None if pair.a is None else fingerprint_of(pair.a)
    b = None if pair.b is None else fingerprint_of(pair.b)
    return None if a is None or b is None else (a, b)


def _guess_input_error(pair: OperandPair, history: ErrorHistory) -> ErrorEstimate:
    """Return the error to assume for a tensor that has no fingerprint, and that no compared call has made."""
    assert pair.a is not None and pair.a.tensor is not None
    tensor = pair.a.tensor
    if not DTYPES[tensor.dtype].inexact:
        return ErrorEstimate(0.0, 0.0, tensor.count, is_discrete=True)
    # Its size is not known. A tiny one lets its error count only in proportion, and never as a term of a sum.
    magnitude = 1e-100
    return ErrorEstimate(magnitude * history.recent_rounding, magnitude, tensor.count)


def _is_within_own_rounding(pair: OperandPair, estimate: ErrorEstimate, evidence: _CallEvidence) -> bool:
    if evidence.limit is not None:
        return estimate.relative_error <= evidence.limit
    return not estimate.is_discrete and estimate.relative_error <= own_rounding(estimate, evidence.eps)


def _is_systematic(
    a: ValueFingerprint, b: ValueFingerprint, estimate: ErrorEstimate, sources: list[ErrorEstimate], eps: float
) -> bool:
    """Return whether an error is of a kind that rounding does not make: all values are scaled alike, or some moved."""
    incoming = max([source.relative_error for source in sources], default=0.0)
    if not incoming and is_reordering(a, b, estimate.count):
        return True
    smallest_change = max(_LARGEST_HONEST_SCALE * eps + 8 * incoming, 2e-5)  # Fingerprints have a little noise too.
    if estimate.is_discrete or estimate.relative_error < smallest_change:
        return False
    factor = find_scale(a, b, estimate.count)
    return factor is not None and smallest_change < abs(factor - 1) < 0.5


def _judge_endings(
    call_a: CompactCall, call_b: CompactCall, a: CallOperands, b: CallOperands, evidence: _CallEvidence
) -> _JudgedOutput:
    """Return what it shows that one of the calls, or both, raised or never finished."""
    difference = compare_endings(call_a, a.record, call_b, b.record)
    reason = f"the call: {difference.reason}"
    if difference.agreement == "differs":
        return _judge_mismatch(reason, evidence)
    return _JudgedOutput(difference.agreement, ErrorEstimate(0.0, 0.0), reason)


def _judge_mismatch(reason: str, evidence: _CallEvidence) -> _JudgedOutput:
    """Return the judgement of an output that has no counterpart of the same shape."""
    has_inherited_input = any(source.is_inherited for source in [*evidence.inputs.values(), *evidence.inner])
    is_inherited = has_inherited_input or (evidence.have_runs_parted and bool(evidence.uncompared))
    return _JudgedOutput(
        "inherited" if is_inherited else "cause", ErrorEstimate(math.inf, 1, is_inherited=True), reason
    )


def _conclude(outputs: list[_JudgedOutput], evidence: _CallEvidence, is_random: bool) -> Finding:
    """Return the finding about a call, given what each of its outputs shows."""
    nothing = _JudgedOutput("same", ErrorEstimate(0.0, 0.0))
    worst = min(outputs, key=lambda output: _KINDS_BY_WEIGHT.index(output.kind), default=nothing)
    kind = worst.kind
    reason = "" if kind == "same" else worst.reason
    compared_inputs = [error for name, error in evidence.inputs.items() if name not in evidence.uncompared]
    if evidence.changed_input:
        kind = "inherited" if evidence.have_runs_parted else "inputs"
        reason = worst.reason if worst.kind == "inherited" and evidence.have_runs_parted else evidence.changed_input
    elif kind == "cause" and is_random:
        kind = "random"
    input_error = max([error.relative_error for error in compared_inputs], default=0.0)
    output_error = max([output.estimate.relative_error for output in outputs], default=0.0)
    return Finding(
        kind,
        reason,
        input_error,
        output_error,
        bool(outputs or compared_inputs),
        unseen_inputs=tuple(evidence.uncompared),
    )
