"""Finding the layer at which the error grows most, in runs whose every layer adds some error.

A *point* is a pair of tensors, one from each run, with its errors and its status. Its *growth* is its error divided by
its *incoming error*, which is the error of the tensors that it was computed from. *Drift* is an error to which every
layer adds a little, as in bfloat16 or int8. A *balanced error* is the relative error after a tensor's largest rows have
been scaled down, so that they hide no others.
"""

import math
import statistics
from collections import defaultdict

from optrace.diagnose.diff.findings import AGREEING_KINDS, FindingKind
from optrace.diagnose.pairing.curve import CurvePoint
from optrace.diagnose.pairing.pairs import PairSet
from optrace.diagnose.pairing.weights import are_weights_quantised
from optrace.model.dtypes import DTYPES

_RECENT_PAIRS = 16  # The median error of this many preceding pairs is the drift at a point.
_RECENT_LAYERS = 2  # The errors of the same tensor in this many earlier layers count as usual for that tensor.
_FIRST_DRIFTING_PAIRS = 5  # This many first differences show how much error a quantised layer adds.
_INT8_ERROR = 2.0**-6  # about what one layer of int8 adds
# A first error between these two sizes may come from quantisation.
_LARGEST_QUANTISATION_ERROR = 0.2
_SMALLEST_QUANTISATION_ERROR = 1e-3
_JUMP_FROM_DRIFT = 3  # In a quantised run, a larger growth is a fault.


def judge_growths(points: list[CurvePoint], pairs: PairSet) -> None:
    """Set each point's growth. If run B is quantised, also correct the statuses that the points already have."""
    has_quantised_weights = are_weights_quantised(pairs)
    drift = _find_quantisation_drift(points, has_quantised_weights)
    _set_growths(points, drift)
    if drift and has_quantised_weights:
        _mark_jump_from_drift(points)


def _find_quantisation_drift(points: list[CurvePoint], has_quantised_weights: bool) -> float:
    """Return the error that one layer adds if run B is quantised, and otherwise 0.

    Without this drift, the first quantised layer would have by far the largest growth, since it has no incoming error.
    If the weights do not show quantisation, the errors may: they begin at the start of the run, and jump again later.
    """
    differing = [position for position, point in enumerate(points) if point.status not in AGREEING_KINDS]
    errors = [points[position].errors.balanced_error for position in differing]
    if not errors:
        return 0.0
    first_errors = errors[: min(_FIRST_DRIFTING_PAIRS, len(errors) // 4 + 1)]
    first_level = statistics.median_low(first_errors)
    largest = first_level
    has_later_jump = False
    for error in errors[1:]:
        has_later_jump = has_later_jump or error > _JUMP_FROM_DRIFT * largest
        largest = max(largest, error)
    if has_quantised_weights:
        level_of_int8 = min(max(first_errors), _INT8_ERROR)  # A larger first error may be the fault itself.
        return max(first_level, level_of_int8) if has_later_jump else level_of_int8
    begins_with_run = differing[0] < _FIRST_DRIFTING_PAIRS
    is_like_quantisation = _SMALLEST_QUANTISATION_ERROR < first_level < _LARGEST_QUANTISATION_ERROR
    return first_level if begins_with_run and is_like_quantisation and has_later_jump else 0.0


def _set_growths(points: list[CurvePoint], drift: float) -> None:
    """Set each point's growth. The incoming error counts as no less than one rounding, or than the drift there."""
    # Some tensors, such as attention's result, have more error than their neighbours in every layer.
    errors_by_name: dict[str, list[float]] = defaultdict(list)
    for position, point in enumerate(points):
        if point.errors.may_be_transposed:  # One tensor may be the other transposed, so the error means nothing.
            continue
        in_earlier_layers = errors_by_name[point.pair.a.name_without_numbers]
        recent = [earlier.errors.balanced_error for earlier in points[max(position - _RECENT_PAIRS, 0) : position]]
        usual = max(DTYPES[point.coarsest_dtype_so_far].eps, drift, statistics.median_high(recent or [0.0]))
        incoming = max(point.incoming_error, usual, *in_earlier_layers[-_RECENT_LAYERS:])
        in_earlier_layers.append(point.errors.balanced_error)
        point.growth = 1.0 if incoming == math.inf else min(point.errors.balanced_error, 1e30) / incoming


def _mark_jump_from_drift(points: list[CurvePoint]) -> None:
    """Correct the statuses of a quantised run, in which every layer differs a little.

    If the largest growth stands out, its point is the "cause", and later differences are "inherited" from it. All other
    differences are "drift".
    """
    steepest = max(points, key=lambda point: point.growth)
    is_result_that_differs = steepest.pair.a.is_output and steepest.status not in AGREEING_KINDS
    has_jump = is_result_that_differs and steepest.growth > _JUMP_FROM_DRIFT
    status: FindingKind = "drift"
    for point in points:
        if has_jump and point is steepest:
            point.status = "cause"
            status = "inherited"
        elif point.status not in AGREEING_KINDS:
            point.status = status
