"""The error curve: every pair of tensors in the order of run A, with its error and the error that came in to it.

The error that *comes in* to a tensor is the largest among the tensors that it may have been computed from: the
arguments of the call that made it, and the results of the calls inside that one. An unpaired tensor passes on what came
in to it. These are *balanced* errors: a tensor's largest rows are scaled down first, so that they hide no others.
"""

from collections import defaultdict
from dataclasses import dataclass

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.differences import coarsest_dtype
from optrace.diagnose.diff.findings import FindingKind
from optrace.diagnose.pairing.errors import PairErrors, measure_errors
from optrace.diagnose.pairing.likeness import TensorValues
from optrace.diagnose.pairing.pairs import PairSet, TensorPair
from optrace.diagnose.pairing.tensors import RunTensor


@dataclass
class CurvePoint:
    """One pair, and what is known about its error."""

    pair: TensorPair
    errors: PairErrors
    reported_tensor: RunTensor  # A's tensor, as the result of the call in which a new error would have arisen
    coarsest_dtype_so_far: str = "float32"  # in either run
    unpaired_before: int = 0  # how many tensors of A lie between the last pair and this one
    incoming_error: float = 0.0
    growth: float = 0.0  # the error over the incoming error
    status: FindingKind = "same"
    largest_allowed_error: float = 0.0  # the relative error up to which the pair would pass for rounding
    error_pattern: str = ""  # a sentence on a pattern in the errors that rounding does not make, if there is one


def trace_curve(pairs: PairSet, values: TensorValues) -> list[CurvePoint]:
    """Return a point for each pair, with its errors. Its growth and its status are not set yet."""
    points = [CurvePoint(pair, measure_errors(pair, values), pair.a) for pair in pairs.in_order_of_a()]
    _set_coarsest_dtypes(points)
    _set_incoming_errors(points, pairs)
    calls_with_paired_input = {
        a.call for a in pairs.run_a.tensors if not a.is_output and (pairs.involving(a) or not a.is_float)
    }
    for point in points:
        # Such a pair was not found by a name, so the report may name any call that returned these bytes.
        if point.pair.paired_by in ("values", "place"):
            point.reported_tensor = _choose_producer(point.pair.a, calls_with_paired_input)
    return points


def _set_coarsest_dtypes(points: list[CurvePoint]) -> None:
    coarsest = None
    for point in points:
        dtypes_of_runs = [tensor.coarsest_dtype_so_far for tensor in (point.pair.a, point.pair.b)]
        coarsest = coarsest_dtype(coarsest, *dtypes_of_runs, point.errors.hidden_narrow_dtype)
        point.coarsest_dtype_so_far = coarsest or "float32"


def _set_incoming_errors(points: list[CurvePoint], pairs: PairSet) -> None:
    """Follow the errors through run A, and set each point's `incoming_error` and `unpaired_before`."""
    points_by_tensor: dict[RunTensor, list[CurvePoint]] = defaultdict(list)
    for point in points:
        points_by_tensor[point.pair.a].append(point)
    carried: dict[RunTensor, float] = {}  # the error in each tensor's bytes, by the first tensor that has them
    largest_error_by_call: dict[RecordedCall | None, float] = defaultdict(float)  # among what its code has had so far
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


def _choose_producer(a: RunTensor, calls_with_paired_input: set[RecordedCall]) -> RunTensor:
    """Return the tensor as the result of the innermost module whose input was compared.

    An MLP returns the result of its last projection. If nothing inside the MLP was compared, the MLP is named.
    """
    if not (a.is_output and a.numbered_layer):
        return a
    producer = a
    for repeat in a.later_with_same_bytes:
        if producer.call in calls_with_paired_input:
            break
        is_result_of_caller = repeat.is_output and repeat.call.number == producer.call.parent_number
        if is_result_of_caller and repeat.numbered_layer:
            producer = repeat
    return producer
