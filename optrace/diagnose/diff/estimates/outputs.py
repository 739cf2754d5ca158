"""Judging one output of a call: whether its error is rounding, comes from an earlier difference, or begins here.

The runs have only *fingerprints*, which are a few numbers in place of a tensor's values. An `OperandPair` has one
output as `a` in run A and as `b` in run B, and an `ErrorEstimate` says how the two differ. `CallCircumstances` is what
is known of the call, such as the errors of its inputs. An output's *sources* are the errors that may have reached it.
An output is *noise* if its values are themselves mostly rounding errors. A dtype's `eps` is the distance from 1 to its
next number.

A `FindingKind` is "same", "close" (within rounding), "drift" (rounding that has grown too large), "cause" (a new
difference), "inherited" (from an earlier difference) or "unknown".
"""

import math
from typing import NamedTuple

from optrace.diagnose.diff.estimates.errors import ErrorEstimate, PairedFingerprints, describe_error, pair_fingerprints
from optrace.diagnose.diff.estimates.explanations import Explanation, explain, largest_rounding_of_op
from optrace.diagnose.diff.estimates.history import ErrorHistory
from optrace.diagnose.diff.estimates.inputs import CallCircumstances
from optrace.diagnose.diff.estimates.limits import largest_error_without_drift, underflow_error
from optrace.diagnose.diff.findings import FindingKind
from optrace.diagnose.diff.operand_pairs import OperandPair
from optrace.diagnose.fingerprinted_calls import fingerprint_of

# If B is A times a factor, the *scale change* is the distance of that factor from 1.
_LARGEST_SCALE_CHANGE_BY_ROUNDING = 0.75  # in units of eps; rounding a shared factor, such as a norm, gives up to 0.5
_SMALLEST_VISIBLE_SCALE_CHANGE = 2e-5  # A smaller change is lost in the rounding of the fingerprints themselves.
_LARGEST_SUSPECT_SCALE_CHANGE = 0.5  # A larger change proves nothing, since two tensors of noise may show one.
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
        reason = f"{pair.name}: it has no fingerprint in {run}"
        judged = JudgedOutput("unknown", ErrorEstimate(error=0.0, magnitude=0.0), reason)
    else:
        if pair.a.tensor is not None and pair.b.tensor is not None:
            history.note_dtypes(pair.a.tensor.dtype, pair.b.tensor.dtype)
        judged = _judge_fingerprints(pair, fingerprints, call, history)
    # Later calls find this error by the output's address. Only one run's addresses are followed from call to call.
    if followed_operand := call.followed_operand(pair):
        history.note_error_at_address(call.pid, followed_operand, None if judged.kind == "unknown" else judged.estimate)
    return judged


def judge_mismatch(reason: str, call: CallCircumstances) -> JudgedOutput:
    """Return the judgement of an output that the other run lacks, or has in another shape."""
    is_inherited = any(source.is_inherited for source in [*call.input_errors.values(), *call.errors_of_inner_calls])
    kind = "inherited" if is_inherited else _cause_or_inherited(call)
    return JudgedOutput(kind, ErrorEstimate(math.inf, magnitude=1.0, is_inherited=True), reason)


def _cause_or_inherited(call: CallCircumstances) -> FindingKind:
    """Return the kind of finding for an error that nothing known explains.

    It is "inherited" if the runs already differ, and the error may have come through an input of which nothing is
    known.
    """
    return "inherited" if call.has_earlier_difference and call.inputs_without_fingerprint else "cause"


def _judge_fingerprints(
    pair: OperandPair, fingerprints: PairedFingerprints, call: CallCircumstances, history: ErrorHistory
) -> JudgedOutput:
    # Once one run has used a dtype that the other has not, they may fill attention masks with different values.
    estimate = fingerprints.estimate_error(may_attention_masks_differ=history.coarsest_one_sided_dtype is not None)
    if not estimate.error:
        return JudgedOutput("same", estimate)
    sources = call.sources_of(pair.name)
    has_inherited_source = any(source.is_inherited for source in sources)
    has_stated_limit = call.allowed_relative_error is not None
    is_systematic = not has_stated_limit and _is_systematic(fingerprints, estimate, sources, call.coarsest_eps)
    kind: FindingKind
    if not is_systematic and _is_within_limit(estimate, call):
        kind = "close"
    elif has_inherited_source:
        kind = "inherited"
    else:
        explanation = "none" if is_systematic else _explain(pair, estimate, sources, call)
        estimate.are_values_only_noise = explanation == "noise"
        kind = _cause_or_inherited(call) if explanation == "none" else _close_or_drift(estimate, call, history)
    estimate.is_inherited = has_inherited_source or kind in ("cause", "inherited")
    history.note_result(fingerprints.hashes, estimate)
    reason = "" if kind == "close" else f"{pair.name}: {describe_error(fingerprints, estimate)}"
    return JudgedOutput(kind, estimate, reason)


def _is_within_limit(estimate: ErrorEstimate, call: CallCircumstances) -> bool:
    """Return whether an error is within the limit that the user or the op states, or else within the op's rounding."""
    if call.allowed_relative_error is not None:
        return estimate.relative_error <= call.allowed_relative_error
    if estimate.has_whole_numbers:  # Integers and booleans are never rounded.
        return False
    return estimate.relative_error <= largest_rounding_of_op(estimate, call.coarsest_eps)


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
    """Return the kind of finding for an error that rounding explains, but that `_is_within_limit` has refused."""
    if call.allowed_relative_error is not None:
        return "drift"
    # An earlier call of one run may have used a less precise dtype than this call does.
    eps = max(call.coarsest_eps, history.one_sided_dtype_eps)
    is_small = estimate.relative_error <= largest_error_without_drift(eps)
    return "close" if is_small or estimate.are_values_only_noise else "drift"


def _is_systematic(
    fingerprints: PairedFingerprints, estimate: ErrorEstimate, sources: list[ErrorEstimate], eps: float
) -> bool:
    """Return whether rounding cannot make such an error: all values are scaled alike, or they are in another order."""
    incoming = max([source.relative_error for source in sources], default=0.0)
    if not incoming and fingerprints.is_reordering():
        return True
    explained_change = _LARGEST_SCALE_CHANGE_BY_ROUNDING * eps + _INCOMING_ERROR_FACTOR * incoming
    smallest_change = max(explained_change, _SMALLEST_VISIBLE_SCALE_CHANGE)
    if estimate.has_whole_numbers or estimate.relative_error < smallest_change:
        return False
    factor = fingerprints.find_scale()  # None unless B is A times some factor
    return factor is not None and smallest_change < abs(factor - 1) < _LARGEST_SUSPECT_SCALE_CHANGE
