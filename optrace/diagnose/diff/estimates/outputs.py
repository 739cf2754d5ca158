"""Judging one output of a call: whether its error is rounding, comes from an earlier difference, or begins here.

A fingerprint is a few numbers that stand for a tensor's values. An `OperandPair` has one output as `a` in run A and as
`b` in run B, and an `ErrorEstimate` says how the two differ. `CallCircumstances` has the errors of the call's inputs.
The runs have *parted* once some earlier call has made a difference that is more than rounding. An output is *noise* if
its values are themselves mostly rounding errors.

A `FindingKind` is "same", "close" (within rounding), "drift" (rounding that has grown too large), "cause" (a new
difference), "inherited" (from an earlier one) or "unknown". The call's `limit` is the relative error that the user or
the op allows, and its `eps` is that of its coarsest dtype. `inner` has the errors of the calls inside it, and
`inputs_without_fingerprint` names the inputs whose errors are only guessed. An output's *sources* are the errors that
may have reached it.
"""

import math
from typing import NamedTuple

from optrace.diagnose.diff.estimates.errors import ErrorEstimate, PairedFingerprints, describe_error, pair_fingerprints
from optrace.diagnose.diff.estimates.explanations import Explanation, explain, largest_rounding_of_op
from optrace.diagnose.diff.estimates.history import ErrorHistory
from optrace.diagnose.diff.estimates.inputs import CallCircumstances
from optrace.diagnose.diff.estimates.limits import drift_limit, underflow_error
from optrace.diagnose.diff.findings import FindingKind
from optrace.diagnose.diff.operand_pairs import OperandPair
from optrace.diagnose.fingerprinted_calls import fingerprint_of

_LARGEST_HONEST_SCALE = 0.75  # in units of eps; rounding one factor, such as a norm, scales a result by up to 0.5
_SMALLEST_SEEN_SCALE = 2e-5  # A smaller change of scale is lost in the rounding of the fingerprints themselves.
_LARGEST_TELLING_SCALE = 0.5  # Two tensors of noise may differ in scale by more.
_INCOMING_ERROR_FACTOR = 8  # An input's error may scale a result by this many times its own size.


class JudgedOutput(NamedTuple):
    """What one output shows about its call."""

    kind: FindingKind
    estimate: ErrorEstimate
    reason: str = ""


def judge_output(pair: OperandPair, call: CallCircumstances, history: ErrorHistory) -> JudgedOutput:
    """Return what one output shows about the call, and remember its error for the calls that will read it."""
    fingerprints = pair_fingerprints(pair)
    if pair.a is None or pair.b is None:
        judged = judge_mismatch(f"{pair.name}: only {'A' if pair.a else 'B'} has it", call)
    elif pair.a.shape != pair.b.shape:
        judged = judge_mismatch(f"{pair.name}: {pair.a} in A, {pair.b} in B", call)
    elif fingerprints is None:
        run = "A" if fingerprint_of(pair.a) is None else "B"
        judged = JudgedOutput("unknown", ErrorEstimate(0.0, 0.0), f"{pair.name}: it has no fingerprint in {run}")
    else:
        if pair.a.tensor is not None and pair.b.tensor is not None:
            history.note_dtypes(pair.a.tensor.dtype, pair.b.tensor.dtype)
        judged = _judge_fingerprints(pair, fingerprints, call, history)
    # Later calls find this error by the output's address. Only one run's addresses are followed.
    if traced_operand := call.traced_operand(pair):
        history.note_memory(call.pid, traced_operand, None if judged.kind == "unknown" else judged.estimate)
    return judged


def judge_mismatch(reason: str, call: CallCircumstances) -> JudgedOutput:
    """Return the judgement of an output that the other run lacks, or has in another shape."""
    is_inherited = any(source.is_inherited for source in [*call.inputs.values(), *call.errors_of_inner_calls])
    kind = "inherited" if is_inherited else _cause_or_inherited(call)
    return JudgedOutput(kind, ErrorEstimate(math.inf, 1.0, is_inherited=True), reason)


def _cause_or_inherited(call: CallCircumstances) -> FindingKind:
    """Return the kind of finding for an error that nothing known explains. An unseen input may have brought it."""
    return "inherited" if call.has_earlier_difference and call.inputs_without_fingerprint else "cause"


def _judge_fingerprints(
    pair: OperandPair, fingerprints: PairedFingerprints, call: CallCircumstances, history: ErrorHistory
) -> JudgedOutput:
    # `precision` is set once the runs have used different dtypes. They then fill attention masks with other values.
    estimate = fingerprints.estimate_error(may_masks_differ=history.coarsest_one_sided_dtype is not None)
    if not estimate.error:
        return JudgedOutput("same", estimate)
    sources = call.sources_of(pair.name)
    has_inherited_source = any(source.is_inherited for source in sources)
    is_systematic = call.allowed_relative_error is None and _is_systematic(
        fingerprints, estimate, sources, call.coarsest_eps
    )
    kind: FindingKind
    if not is_systematic and _is_within_limit(estimate, call):
        kind = "close"
    elif has_inherited_source:
        kind = "inherited"
    else:
        explanation = "none" if is_systematic else _explain(pair, estimate, sources, call)
        estimate.is_mostly_rounding_noise = explanation == "noise"
        kind = _cause_or_inherited(call) if explanation == "none" else _close_or_drift(estimate, call, history)
    estimate.is_inherited = has_inherited_source or kind in ("cause", "inherited")
    history.note_result(fingerprints.hashes, estimate)
    reason = "" if kind == "close" else f"{pair.name}: {describe_error(fingerprints, estimate)}"
    return JudgedOutput(kind, estimate, reason)


def _is_within_limit(estimate: ErrorEstimate, call: CallCircumstances) -> bool:
    """Return whether an error meets the criteria, or, if there are none, is no more than the op's own rounding."""
    if call.allowed_relative_error is not None:
        return estimate.relative_error <= call.allowed_relative_error
    return not estimate.has_whole_numbers and estimate.relative_error <= largest_rounding_of_op(
        estimate, call.coarsest_eps
    )


def _explain(
    pair: OperandPair, estimate: ErrorEstimate, sources: list[ErrorEstimate], call: CallCircumstances
) -> Explanation:
    """Return how a correct op could give this error: by "rounding", as "noise", or in no way ("none")."""
    has_exact_inputs = not any(source.error for source in sources)
    if estimate.error == math.inf or (call.allowed_relative_error is not None and has_exact_inputs):
        return "none"
    explanation = explain(call.op, sources, estimate, call.coarsest_eps)
    return "noise" if explanation == "none" and estimate.error <= underflow_error(pair) else explanation


def _close_or_drift(estimate: ErrorEstimate, call: CallCircumstances, history: ErrorHistory) -> FindingKind:
    """Return the kind of finding for an error that rounding explains, though not the op's own rounding alone."""
    if call.allowed_relative_error is not None:
        return "drift"
    is_small = estimate.relative_error <= drift_limit(max(call.coarsest_eps, history.one_sided_dtype_eps))
    return "close" if is_small or estimate.is_mostly_rounding_noise else "drift"


def _is_systematic(
    fingerprints: PairedFingerprints, estimate: ErrorEstimate, sources: list[ErrorEstimate], eps: float
) -> bool:
    """Return whether an error is of a kind that rounding does not make: all values are scaled alike, or some moved."""
    incoming = max([source.relative_error for source in sources], default=0.0)
    if not incoming and fingerprints.is_reordering():
        return True
    smallest_change = max(_LARGEST_HONEST_SCALE * eps + _INCOMING_ERROR_FACTOR * incoming, _SMALLEST_SEEN_SCALE)
    if estimate.has_whole_numbers or estimate.relative_error < smallest_change:
        return False
    factor = fingerprints.find_scale()
    return factor is not None and smallest_change < abs(factor - 1) < _LARGEST_TELLING_SCALE
