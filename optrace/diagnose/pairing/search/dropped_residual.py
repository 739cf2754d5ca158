"""Correcting the pair of a first layer's result, if run B forgot to add the residual to that result.

A layer's result is usually its input, the *residual*, plus a *branch*, such as an MLP's result. If run B drops the
residual, its result equals the branch of run A, and so the search by values pairs it with that branch. In a later
layer, the pairs of the earlier layers show that this is wrong. The first layer has no earlier ones.

A *tap* is a value that the program recorded with `optrace.tap`. A tensor's *role* is its `name_without_numbers`, which
is the same in every layer, and its `layer_name` is like `layers.3`. The *distance* of two tensors is 0 for equal
values, and about 0.7 for unrelated ones. A *layout* says how their elements line up. A *rank* is one process of a
distributed run.
"""

from optrace.diagnose.pairing.layouts import Layout
from optrace.diagnose.pairing.likeness import UNRELATED_DISTANCE, TensorMatcher
from optrace.diagnose.pairing.pairs import PairSet, split_at_first_wrong_pair
from optrace.diagnose.pairing.tensor_runs import TensorRun
from optrace.diagnose.pairing.tensors import RunTensor

_LATER_LAYERS = 3  # how many later layers are checked to see whether the tap stands for the branch or the result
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
    distance_to_branch = _measure_later_layers(pairs, matcher, pair.a, pair.b, pair.layout)
    distance_to_result = _measure_later_layers(pairs, matcher, result, pair.b, pair.layout)
    if distance_to_branch < min(distance_to_result, _STILL_ALIKE):
        return  # The tap is meant to be the branch, and the fault lies after it.
    pairs.remove(pair)
    pairs.add_match(matcher.measure(result, pair.b, pair.layout), paired_by="place")


def _is_last_tap_of_first_layer(run: TensorRun, tap: RunTensor) -> bool:
    """Return whether this tap is the first in its role, and the next tap repeats a role, so begins the next layer."""
    taps = [
        tensor for tensor in run.tensors if tensor.is_tap and tensor.rank == tap.rank and not tensor.is_sum_over_ranks
    ]
    if tap not in taps[:-1]:
        return False
    position = taps.index(tap)
    earlier_roles = {tensor.name_without_numbers for tensor in taps[:position]}
    role = tap.name_without_numbers
    next_role = taps[position + 1].name_without_numbers
    return role not in earlier_roles and (next_role == role or next_role in earlier_roles)


def _find_result_of_layer(run: TensorRun, branch: RunTensor) -> RunTensor | None:
    """Return the last tensor of the branch's shape that its layer returns, if that comes after the branch."""
    result = None
    for tensor in run.unrepeated_tensors:
        if tensor.position_in_run <= branch.position_in_run or tensor.rank != branch.rank or tensor.is_sum_over_ranks:
            continue
        if not branch.layer_name or tensor.layer_name != branch.layer_name:
            break
        # A tensor that was stored in an argument, such as a KV cache, is not the layer's result.
        if tensor.is_output and tensor.shape == branch.shape and not tensor.is_stored_in_argument:
            result = tensor
    return result


def _measure_later_layers(pairs: PairSet, matcher: TensorMatcher, a: RunTensor, b: RunTensor, layout: Layout) -> float:
    """Return the least distance between the tensors that have the roles of `a` and `b` in the next few layers."""
    later = zip(_list_later_in_role(pairs.run_a, a), _list_later_in_role(pairs.run_b, b), strict=False)
    distances = [matcher.measure(later_a, later_b, layout).distance for later_a, later_b in later]
    return min(distances, default=UNRELATED_DISTANCE)


def _list_later_in_role(run: TensorRun, first: RunTensor) -> list[RunTensor]:
    """Return the next few tensors that have the role, the shape and the rank of `first`."""
    wanted = (first.name_without_numbers, first.shape, first.rank)
    later = [
        tensor
        for tensor in run.tensors[first.position_in_run + 1 :]
        if (tensor.name_without_numbers, tensor.shape, tensor.rank) == wanted and not tensor.is_sum_over_ranks
    ]
    return later[:_LATER_LAYERS]
