"""The error curve: every pair of tensors in the order of run A, with its error and its incoming error.

A *pair* is a tensor `a` of run A and a tensor `b` of run B, which stand for the same thing. A tensor's *incoming error*
is the largest error among the tensors that it may have been computed from: the arguments of the call that made it, and
the results of the calls inside that call. An unpaired tensor passes its incoming error on. These are *balanced* errors:
a tensor's largest rows are scaled down first, so that they hide no others.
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
    # Several calls of run A may return the pair's values. This is the result of the call that the report names.
    reported_tensor: RunTensor
    coarsest_dtype_so_far: str = "float32"  # the least precise float dtype that either run has used up to this pair
    unpaired_before: int = 0  # how many tensors of A lie between the last pair and this one
    incoming_error: float = 0.0
    growth: float = 0.0  # the error divided by the incoming error
    status: FindingKind = "same"  # such as "close" for rounding, or "cause" for a new difference
    largest_allowed_error: float = 0.0  # the relative error up to which the pair would count as rounding
    error_pattern: str = ""  # a sentence on a pattern in the errors that rounding does not make, if there is one


def measure_points(pairs: PairSet, values: TensorValues) -> list[CurvePoint]:
    """Return a point for each pair, with its errors. Its growth and its status are not set yet."""
    points = [CurvePoint(pair, measure_errors(pair, values), pair.a) for pair in pairs.in_order_of_a()]
    _set_coarsest_dtypes(points)
    _set_incoming_errors(points, pairs)
    calls_with_paired_input = {
        a.call for a in pairs.run_a.tensors if not a.is_output and (pairs.involving(a) or not a.is_float)
    }
    for point in points:
        # A pair that was found by its values or its place has no fixed name. Any call that returned it may be named.
        if point.pair.paired_by in ("values", "place"):
            point.reported_tensor = _choose_producer(point.pair.a, calls_with_paired_input)
    return points


def _set_coarsest_dtypes(points: list[CurvePoint]) -> None:
    coarsest = None
    for point in points:
        dtypes_of_runs = [tensor.coarsest_dtype_so_far for tensor in (point.pair.a, point.pair.b)]
        coarsest = coarsest_dtype(coarsest, *dtypes_of_runs, point.errors.narrow_dtype_of_values)
        point.coarsest_dtype_so_far = coarsest or "float32"


def _set_incoming_errors(points: list[CurvePoint], pairs: PairSet) -> None:
    """Follow the errors through run A, and set each point's `incoming_error` and `unpaired_before`."""
    points_by_tensor: dict[RunTensor, list[CurvePoint]] = defaultdict(list)
    for point in points:
        points_by_tensor[point.pair.a].append(point)
    error_by_bytes: dict[RunTensor, float] = {}  # Each key is the first tensor that has those bytes.
    # The largest error so far among each call's arguments and the results of the calls inside it. None is the program.
    largest_error_by_call: dict[RecordedCall | None, float] = defaultdict(float)
    unpaired = 0
    for a in pairs.run_a.tensors:
        parent = pairs.run_a.parent_of(a.call)
        # The kind is "layer" for a module, and None for an ordinary op. Other calls only record a value.
        is_made_by_call = a.is_output and a.call_kind in ("layer", None) and a.call in largest_error_by_call
        maker = a.call if is_made_by_call else parent
        incoming = error_by_bytes.get(a.first_with_same_bytes, largest_error_by_call[maker])
        for point in points_by_tensor.get(a, ()):
            point.incoming_error = incoming
            point.unpaired_before = unpaired
        if a in points_by_tensor:
            incoming = max(point.errors.balanced_error for point in points_by_tensor[a])
            unpaired = 0
        elif a.earlier_with_same_bytes is None:
            unpaired += 1
        error_by_bytes[a.first_with_same_bytes] = incoming
        receiver = parent if a.is_output else a.call
        largest_error_by_call[receiver] = max(largest_error_by_call[receiver], incoming)


def _choose_producer(a: RunTensor, calls_with_paired_input: set[RecordedCall]) -> RunTensor:
    """Return the tensor with the bytes of `a` that is the result of the innermost module whose input was compared.

    For example, an MLP returns the result of its last projection. If nothing inside the MLP was compared, a new error
    may have arisen anywhere in it, so the MLP's result is chosen.
    """
    # `layer_name` is like `layers.3`. It is empty outside the model's numbered layers.
    if not (a.is_output and a.layer_name):
        return a
    producer = a
    for repeat in a.later_with_same_bytes:
        if producer.call in calls_with_paired_input:
            break
        is_result_of_caller = repeat.is_output and repeat.call.number == producer.call.parent_number
        if is_result_of_caller and repeat.layer_name:
            producer = repeat
    return producer
