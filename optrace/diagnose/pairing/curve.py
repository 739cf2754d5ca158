"""The error curve: every pair in the order of run A, with its error, the error that came in, and a status.

A *pair* is a tensor of each run. The error that *comes in* to a tensor is the largest among the tensors that it may
have been computed from: the arguments of the call that made it, and the results of the calls inside that one. An
unpaired tensor passes on what came in to it. *Growth* is a pair's error over the error that came in. *Drift* is the
error that every layer adds a little to, as in bfloat16 or int8.

The errors that are compared here are `balanced`: the large rows of a tensor are scaled down, so as to hide no others.

A tensor's `first` is the earliest one of its run with the same bytes. The later ones are its `repeats`, and have it as
their `original`. Its `role` is the name of its module or op with `#` for each number, as in `layers.#.mlp`. A call's
`kind` is "layer" for a module, and None for an op. `AGREEING_KINDS` are the statuses "same" (identical) and "close"
(within rounding).

The other statuses are "cause" (a new difference), "inputs" (the program gave other inputs), "random" (the op draws
random numbers), "drift", "inherited" (from an earlier difference) and "unknown". An error `is_estimate` if it comes
from *fingerprints*, the few numbers that `--stats` logs in place of values. Those cannot judge a tensor that
`may_be_transposed`. Criteria are the user's limits on the error.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.differences import coarsest_dtype
from optrace.diagnose.diff.findings import AGREEING_KINDS, FindingKind
from optrace.diagnose.pairing.errors import PairErrors, measure_errors
from optrace.diagnose.pairing.likeness import TensorValues
from optrace.diagnose.pairing.pairs import PairSet, TensorPair
from optrace.diagnose.pairing.tensors import RunTensor
from optrace.diagnose.pairing.weights import are_weights_quantised
from optrace.metrics.judge import judge
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES

_RECENT_PAIRS = 16  # The median error of this many pairs is the drift at a place.
_RECENT_LAYERS = 2  # A tensor's error in this many earlier layers counts as usual for it.
_FIRST_DRIFTING_PAIRS = 5  # This many first differences show how much error a quantised layer adds.
_INT8_ERROR = 2.0**-6  # about what one layer of int8 adds
_LARGEST_QUANTISATION_ERROR = 0.2
_SMALLEST_QUANTISATION_ERROR = 1e-3
_JUMP_FROM_DRIFT = 3  # In a quantised run, a larger growth is a fault.
_TENSORS_PER_LAYER = 16  # This many unpaired tensors are taken for one more layer that adds rounding.
_FINGERPRINT_ROUNDING = 2e-6  # the error that a fingerprint's own rounding can add to an estimate


@dataclass
class CurvePoint:
    """One pair, and what is known about its error."""

    pair: TensorPair
    errors: PairErrors
    reported_tensor: RunTensor  # A's tensor, as the result of the call in which a new error would have arisen
    coarsest_dtype_so_far: str = "float32"  # the coarsest dtype that either run has used up to here
    unpaired_before: int = 0  # how many tensors of A lie between the last pair and this one
    incoming_error: float = 0.0
    growth: float = 0.0
    status: FindingKind = "same"


def trace_curve(pairs: PairSet, values: TensorValues, criteria: Criteria) -> list[CurvePoint]:
    """Return a point for each pair. If there are `criteria`, they decide which pairs agree, in place of rounding."""
    points = [CurvePoint(pair, measure_errors(pair, values), pair.a) for pair in pairs.in_order_of_a()]
    _set_precisions(points)
    _set_incoming_errors(points, pairs)
    _set_statuses(points, values, criteria)
    has_quantised_weights = are_weights_quantised(pairs)
    drift = _find_quantisation_drift(points, has_quantised_weights)
    _set_growths(points, drift)
    if drift and has_quantised_weights:
        _mark_jump_from_drift(points)
    return points


def _set_precisions(points: list[CurvePoint]) -> None:
    precision = None
    for point in points:
        pair = point.pair
        # `rounded_to` is a 16-bit dtype in which the values are exact, though they are stored wider.
        precision = coarsest_dtype(
            precision, pair.a.coarsest_dtype_so_far, pair.b.coarsest_dtype_so_far, point.errors.hidden_narrow_dtype
        )
        point.coarsest_dtype_so_far = precision or "float32"


def _set_incoming_errors(points: list[CurvePoint], pairs: PairSet) -> None:
    """Follow the errors through run A, and set each point's `incoming`, `unpaired_before` and `tensor`."""
    points_by_tensor: dict[RunTensor, list[CurvePoint]] = defaultdict(list)
    for point in points:
        points_by_tensor[point.pair.a].append(point)
    carried: dict[RunTensor, float] = {}  # the error in each tensor's bytes, by the first tensor that has them
    largest_error_by_call: dict[RecordedCall | None, float] = defaultdict(float)  # among what its code has had so far
    calls_with_paired_input: set[RecordedCall] = set()
    unpaired = 0
    for a in pairs.run_a.tensors:
        parent = pairs.run_a.parent_of(a.call)
        is_made_by_call = a.is_output and a.call_kind in ("layer", None) and a.call in largest_error_by_call
        incoming = carried.get(a.first_with_same_bytes, largest_error_by_call[a.call if is_made_by_call else parent])
        for point in points_by_tensor.get(a, ()):
            point.incoming_error = incoming
            point.unpaired_before = unpaired
        if a in points_by_tensor:
            incoming = max(point.errors.balanced_error for point in points_by_tensor[a])
            unpaired = 0
        elif a.earlier_with_same_bytes is None:
            unpaired += 1
        carried[a.first_with_same_bytes] = incoming
        receiver = parent if a.is_output else a.call
        largest_error_by_call[receiver] = max(largest_error_by_call[receiver], incoming)
        if not a.is_output and (pairs.involving(a) or not a.is_float):
            calls_with_paired_input.add(a.call)
    for point in points:
        # Such a pair was not found by a name, so the report may name any call that returned these bytes.
        if point.pair.paired_by in ("values", "place"):
            point.reported_tensor = _choose_producer(point.pair.a, calls_with_paired_input)


def _choose_producer(a: RunTensor, calls_with_paired_input: set[RecordedCall]) -> RunTensor:
    """Return the tensor as the result of the innermost module whose input was compared.

    An MLP returns the result of its last projection. If nothing inside the MLP was compared, the MLP is named.
    """
    is_in_numbered_layer = "#" in a.name_without_numbers
    producer = a
    for repeat in a.later_with_same_bytes if a.is_output and is_in_numbered_layer else ():
        if producer.call in calls_with_paired_input:
            break
        if (
            repeat.is_output
            and repeat.call.number == producer.call.parent_number
            and "#" in repeat.name_without_numbers
        ):
            producer = repeat
    return producer


def _set_statuses(points: list[CurvePoint], values: TensorValues, criteria: Criteria) -> None:
    """Mark the first pair that rounding cannot explain as the cause, and later ones as inheriting its difference."""
    rounding = PairErrors(0.0)  # the largest errors so far among the pairs that agree
    first_kind: FindingKind | None = None
    for point in points:
        errors = point.errors
        if not errors.relative_error:
            continue
        kind = _apply_criteria(point, values, criteria) or _classify(point, rounding)
        if kind == "unknown" or errors.may_be_transposed:
            kind = "unknown"
        elif kind == "close" and first_kind is None:
            balanced = max(rounding.balanced_error, errors.balanced_error)
            rounding = PairErrors(
                0.0, balanced_error=balanced, worst_row_error=max(rounding.worst_row_error, errors.worst_row_error)
            )
        elif kind != "close" and first_kind is None:
            first_kind = kind
        elif kind != "close":
            kind = "drift" if first_kind == "drift" else "inherited"
        point.status = kind


def _apply_criteria(point: CurvePoint, values: TensorValues, criteria: Criteria) -> FindingKind | None:
    """Return the status that the user's `--criteria` give the pair, or None if they do not apply."""
    pair = point.pair
    if not criteria or pair.layout is None:
        return None
    if point.errors.is_estimate:
        return "unknown"
    # The layout says which parts of the tensors are compared, and `align` gives them one shape.
    a, b = pair.layout.align(values.read(pair.a), values.read(pair.b))
    return "close" if judge(b, a, criteria) else "cause"


def _classify(point: CurvePoint, rounding: PairErrors) -> FindingKind:
    """Return whether a pair's error is rounding ("close"), too much of it ("drift"), or something new."""
    a = point.pair.a
    is_given = not a.is_output and a.call.parent_number is None  # The program passed it to its outermost call.
    new_kind: FindingKind = (
        "inputs" if is_given and not a.is_from_framework_op else "cause"
    )  # built in: a framework's own op
    if a.is_output and a.operand.case.record.random:
        new_kind = "random"
    errors = point.errors
    if not (a.is_float or point.pair.b.is_float):  # A `problem` is why an error is infinite, such as other shapes.
        return (
            "drift" if rounding.balanced_error and not errors.why_infinite else new_kind
        )  # Rounding can flip an index.
    eps = DTYPES[point.coarsest_dtype_so_far].eps
    # A 16-bit kernel keeps its sums in float32, so its error is about one rounding. In float32 the sums add more.
    is_narrow = eps > DTYPES["float32"].eps
    roundings, amplification = (2, 4) if is_narrow else (24, 8)
    floor = roundings * eps * math.sqrt(max(point.unpaired_before / _TENSORS_PER_LAYER, 1))
    if errors.is_estimate:
        floor = 2 * floor + _FINGERPRINT_ROUNDING
        amplification *= 2
    # `worst_row` is the largest relative error of a row. `scale` is f - 1 if B is about f times A.
    is_too_large = errors.balanced_error > max(floor, amplification * rounding.balanced_error)
    has_wrong_row = errors.worst_row_error > 2 * max(floor, amplification * rounding.worst_row_error)
    # Rounding errors have either sign, so they hardly scale a tensor. A wrong eps does little else.
    is_scaled = a.element_count >= 256 and abs(errors.scale) > max(
        floor / 2, 2 * rounding.balanced_error, errors.balanced_error / 2
    )
    if is_too_large or has_wrong_row or is_scaled:
        return new_kind
    return "drift" if errors.balanced_error > min(max(math.sqrt(eps), 32 * eps), 0.25) else "close"


def _find_quantisation_drift(points: list[CurvePoint], has_quantised_weights: bool) -> float:
    """Return the error that one layer adds if run B is quantised, and otherwise 0.

    Without this, the first quantised layer would have by far the largest growth, since no error comes in to it.
    If the weights do not show quantisation, the errors do: they begin with the run, and later jump once more.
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
    """Set each point's growth. What came in counts as no less than one rounding, or than the drift at that place."""
    # Some tensors, such as attention's result, have more error than their neighbours in every layer.
    errors_by_role: dict[str, list[float]] = defaultdict(list)  # A role is a tensor's name without the numbers.
    for position, point in enumerate(points):
        if point.errors.may_be_transposed:
            continue
        in_earlier_layers = errors_by_role[point.pair.a.name_without_numbers]
        recent = [earlier.errors.balanced_error for earlier in points[max(position - _RECENT_PAIRS, 0) : position]]
        usual = max(DTYPES[point.coarsest_dtype_so_far].eps, drift, statistics.median_high(recent or [0.0]))
        incoming = max(point.incoming_error, usual, *in_earlier_layers[-_RECENT_LAYERS:])
        in_earlier_layers.append(point.errors.balanced_error)
        point.growth = 1.0 if incoming == math.inf else min(point.errors.balanced_error, 1e30) / incoming


def _mark_jump_from_drift(points: list[CurvePoint]) -> None:
    """In a quantised run, call all differences drift up to the steepest jump, if one stands out."""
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
