"""Finding the partner of a layer's result that lacks its residual, in the first layer of run B.

A layer's result is usually its input, the *residual*, plus a *branch*, such as an MLP's result. If run B drops the
residual, its result equals the branch of run A, and so the values pair it with the branch. In a later layer, the pairs
of the earlier layers show that this is the wrong partner. The first layer has no earlier ones.

A *tap* is a value that the program recorded with `optrace.tap`. A tensor's *role* is its name without the numbers. The
*distance* of two tensors is 0 for equal values, and about 0.7 for unrelated ones.
"""

from optrace.diagnose.pairing.layouts import Layout
from optrace.diagnose.pairing.likeness import UNRELATED_DISTANCE, TensorMatcher
from optrace.diagnose.pairing.pairs import PairSet, split_at_first_wrong_pair
from optrace.diagnose.pairing.tensor_runs import TensorRun
from optrace.diagnose.pairing.tensors import RunTensor

_LATER_LAYERS = 3  # how many later layers are asked what the tap stands for
_STILL_ALIKE = 0.4  # Up to this distance, a tensor that inherits an error is still recognised.


def pair_dropped_residual(pairs: PairSet, matcher: TensorMatcher, rank: int) -> None:
    """Pair the last tap of B's first layer with that layer's result in A, if the runs differ from there on."""
    agreeing, _ = split_at_first_wrong_pair(pairs.in_order_of_b(rank))
    if not agreeing:
        return
    pair = agreeing[-1]
    if pair.paired_by != "values" or pair.layout is None or not _is_last_tap_of_first_layer(pairs.run_b, pair.b):
        return
    result = _find_result_of_layer(pairs.run_a, pair.a)
    if result is None or any(other.b.rank == rank for other in pairs.involving(result)):
        return
    from_branch = _measure_later_layers(pairs, matcher, pair.a, pair.b, pair.layout)
    from_result = _measure_later_layers(pairs, matcher, result, pair.b, pair.layout)
    if from_branch < min(from_result, _STILL_ALIKE):
        return  # The tap is meant to be the branch, and the fault lies after it.
    pairs.remove(pair)
    pairs.add_match(matcher.measure(result, pair.b, pair.layout), "place")


def _is_last_tap_of_first_layer(run: TensorRun, tap: RunTensor) -> bool:
    """Return whether no earlier tap has this one's role, and the next tap begins the second round of a loop."""
    taps = [tensor for tensor in run.tensors if tensor.is_tap and tensor.rank == tap.rank and not tensor.summed_tensors]
    if tap not in taps[:-1]:
        return False
    position = taps.index(tap)
    earlier_roles = {tensor.name_without_numbers for tensor in taps[:position]}
    return tap.name_without_numbers not in earlier_roles and taps[position + 1].name_without_numbers in {
        tap.name_without_numbers,
        *earlier_roles,
    }


def _find_result_of_layer(run: TensorRun, branch: RunTensor) -> RunTensor | None:
    """Return the last tensor of the branch's shape that its layer returns, if that comes after the branch."""
    result = None
    for tensor in run.unrepeated_tensors:
        if tensor.position_in_run <= branch.position_in_run or tensor.rank != branch.rank or tensor.summed_tensors:
            continue
        if not branch.numbered_layer or tensor.numbered_layer != branch.numbered_layer:
            break
        if tensor.is_output and tensor.shape == branch.shape and not tensor.is_stored_in_argument:
            result = tensor
    return result


def _measure_later_layers(pairs: PairSet, matcher: TensorMatcher, a: RunTensor, b: RunTensor, layout: Layout) -> float:
    """Return the least distance between the tensors that have the roles of `a` and `b` in the next few layers."""
    later = zip(_list_later_in_role(pairs.run_a, a), _list_later_in_role(pairs.run_b, b), strict=False)
    distances = [matcher.measure(later_a, later_b, layout).distance for later_a, later_b in later]
    return min(distances, default=UNRELATED_DISTANCE)


def _list_later_in_role(run: TensorRun, first: RunTensor) -> list[RunTensor]:
    return [
        tensor
        for tensor in run.tensors[first.position_in_run + 1 :]
        if (tensor.name_without_numbers, tensor.shape, tensor.rank)
        == (first.name_without_numbers, first.shape, first.rank)
        and not tensor.summed_tensors
    ][:_LATER_LAYERS]
