"""Deciding, for each pair of tensors, whether rounding explains its error or a difference begins there.

A *pair* has a tensor `a` of run A and a tensor `b` of run B, and a *point* is a pair with its errors. A point's status
is "same", "close" (within rounding), "cause" (a new difference), "inputs" (the program gave other inputs), "random"
(the op draws random numbers), "drift" (rounding that has grown too large), "inherited" (from an earlier difference) or
"unknown".

A *balanced error* is the relative error after a tensor's largest rows have been scaled down. A *fingerprint* is the few
numbers that `--stats` logs in place of a tensor's values. A dtype's `eps` is the distance from 1 to its next number.
"""

import math
from dataclasses import dataclass

from optrace.diagnose.diff.findings import FindingKind
from optrace.diagnose.pairing.curve import CurvePoint
from optrace.diagnose.pairing.likeness import TensorValues
from optrace.diagnose.pairing.patterns import describe_error_pattern
from optrace.diagnose.pairing.tensors import RunTensor
from optrace.metrics.judge import judge
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES

_TENSORS_PER_LAYER = 16  # Between two pairs, this many unpaired tensors count as one layer that adds rounding.
_FINGERPRINT_ROUNDING = 2e-6  # the error that a fingerprint's own rounding can add to an estimate
_FEWEST_SCALED_ELEMENTS = 256  # With fewer elements, B may look like A times a factor by chance.


@dataclass
class _EarlierRounding:
    """The largest errors among the pairs that have agreed so far."""

    balanced_error: float = 0.0
    worst_row_error: float = 0.0


def set_statuses(points: list[CurvePoint], values: TensorValues, criteria: Criteria) -> None:
    """Mark the first pair that rounding cannot explain as the cause, and later ones as inheriting its difference.

    If the user gave `criteria`, which are limits on the error, they decide in place of rounding.
    """
    earlier = _EarlierRounding()
    first_kind: FindingKind | None = None
    for point in points:
        errors = point.errors
        if not errors.relative_error:
            continue
        kind = _apply_criteria(point, values, criteria) or _classify(point, earlier)
        if kind == "close" and first_kind is None and not criteria and _note_error_pattern(point, values):
            kind = _kind_of_new_difference(point.pair.a)
        # Fingerprints cannot compare a tensor with its transpose.
        if kind == "unknown" or errors.may_be_transposed:
            kind = "unknown"
        elif kind == "close" and first_kind is None:
            earlier.balanced_error = max(earlier.balanced_error, errors.balanced_error)
            earlier.worst_row_error = max(earlier.worst_row_error, errors.worst_row_error)
        elif kind != "close" and first_kind is None:
            first_kind = kind
        elif kind != "close":
            kind = "drift" if first_kind == "drift" else "inherited"
        point.status = kind


def has_coarse_rounding(point: CurvePoint) -> bool:
    """Return whether either run has used a dtype of 16 bits or fewer up to this pair."""
    return DTYPES[point.coarsest_dtype_so_far].eps > DTYPES["float32"].eps


def _apply_criteria(point: CurvePoint, values: TensorValues, criteria: Criteria) -> FindingKind | None:
    """Return the status that the user's `--criteria` give the pair, or None if they do not apply."""
    if not criteria or point.pair.layout is None:  # A pair has no layout if its shapes do not fit each other.
        return None
    if point.errors.is_from_fingerprints:
        return "unknown"
    a, b = point.pair.read_aligned(values)
    return "close" if judge(actual=b, expected=a, criteria=criteria) else "cause"


def _classify(point: CurvePoint, earlier: _EarlierRounding) -> FindingKind:
    """Return whether a pair's error is rounding ("close"), too much of it ("drift"), or something new."""
    pair = point.pair
    errors = point.errors
    if not (pair.a.is_float or pair.b.is_float):
        # Rounding can flip an index or a flag. It cannot change a constant, nor make the error infinite.
        may_be_flipped_by_rounding = earlier.balanced_error > 0 and not errors.why_infinite
        is_drift = may_be_flipped_by_rounding and not pair.b.is_paired_as_constant
        return "drift" if is_drift else _kind_of_new_difference(pair.a)
    own_rounding, amplification = _find_limits(point)
    limit = max(own_rounding, amplification * earlier.balanced_error)
    has_wrong_row = errors.worst_row_error > 2 * max(own_rounding, amplification * earlier.worst_row_error)
    # Rounding errors have either sign, so they hardly scale a tensor. A wrong epsilon in a layer norm does scale it.
    # `scale_error` is f - 1, if B is about A times a factor f.
    limit_of_scale = max(own_rounding / 2, 2 * earlier.balanced_error, errors.balanced_error / 2)
    is_scaled = pair.a.element_count >= _FEWEST_SCALED_ELEMENTS and abs(errors.scale_error) > limit_of_scale
    if errors.balanced_error > limit or has_wrong_row or is_scaled:
        return _kind_of_new_difference(pair.a)
    eps = DTYPES[point.coarsest_dtype_so_far].eps
    limit_of_drift = min(max(math.sqrt(eps), 32 * eps), 0.25)
    point.largest_allowed_error = min(limit, limit_of_drift)
    return "drift" if errors.balanced_error > limit_of_drift else "close"


def _find_limits(point: CurvePoint) -> tuple[float, float]:
    """Return the error that rounding may add since the last pair, and the factor by which an earlier error may grow."""
    # A 16-bit kernel keeps its sums in float32, so its error is about one rounding. In float32 the sums add more.
    roundings, amplification = (2, 4) if has_coarse_rounding(point) else (24, 8)
    unpaired_layers = max(point.unpaired_before / _TENSORS_PER_LAYER, 1)
    own_rounding = roundings * DTYPES[point.coarsest_dtype_so_far].eps * math.sqrt(unpaired_layers)
    if point.errors.is_from_fingerprints:  # An estimate from fingerprints may be twice the true error.
        return 2 * own_rounding + _FINGERPRINT_ROUNDING, 2 * amplification
    return own_rounding, amplification


def _note_error_pattern(point: CurvePoint, values: TensorValues) -> bool:
    """Look for a pattern in the errors that shows a fault smaller than the limits. Return whether there is one.

    A description of the pattern is stored in the point.
    """
    # If the runs are compared call by call, the comparison of the calls decides the status.
    is_judged_as_call = point.pair.paired_by == "call"
    if has_coarse_rounding(point) and not (point.errors.is_from_fingerprints or is_judged_as_call):
        eps = DTYPES[point.coarsest_dtype_so_far].eps
        point.error_pattern = describe_error_pattern(point.pair, values, eps, point.errors.balanced_error)
    return bool(point.error_pattern)


def _kind_of_new_difference(a: RunTensor) -> FindingKind:
    """Return the status of a pair at which a difference begins, given its tensor of run A."""
    if a.is_output:
        return "random" if a.operand.case.record.random else "cause"
    # An argument of an outermost call comes from the program, unless that call is of a built-in op like `aten.add`.
    is_given_by_program = a.call.parent_number is None and not a.is_from_framework_op
    return "inputs" if is_given_by_program else "cause"
