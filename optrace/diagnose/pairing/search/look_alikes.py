"""Taking back the pairs whose tensors are alike, and yet are two different things.

A correct tensor of run B whose partner run A did not record may look like another tensor of A, as a query does before
and after its rotary embedding. A real fault would spread to the later pairs, and the difference of such a *look-alike*
does not. A pair's *distance* is 0 for equal values, and about 0.7 for unrelated ones.
"""

from collections import defaultdict

from optrace.diagnose.pairing.pairs import (
    NEW_DIFFERENCE_FACTOR,
    ROUNDING_DISTANCE,
    SAME_TENSOR_DISTANCE,
    PairSet,
    TensorPair,
)

_FOLLOWING_PAIRS = 6  # how many later pairs show whether a difference lasts


def remove_look_alikes(pairs: PairSet, rank: int) -> None:
    """Take back each pair whose values differ though those that follow are as close as those before."""
    ordered = pairs.in_order_of_b(rank)
    names_in_all_layers: dict[str, set[str]] = defaultdict(set)
    for pair in ordered:
        names_in_all_layers[pair.b.name_without_numbers].add(pair.b.name)
    largest_distance = ROUNDING_DISTANCE  # among the pairs so far
    for position, pair in enumerate(ordered):
        following = ordered[position + 1 : position + 1 + _FOLLOWING_PAIRS]
        later = [other.distance for other in following if other.a.call.step == pair.a.call.step and other.a.is_float]
        is_lone_difference = (
            bool(later)
            and min(later) <= 2 * largest_distance
            and pair.distance > NEW_DIFFERENCE_FACTOR * largest_distance
        )
        # A tensor that only one layer has may end a branch, such as an encoder, which is used much later.
        is_in_every_layer = len(names_in_all_layers[pair.b.name_without_numbers]) > 1 or pair.b.is_from_framework_op
        does_run_recover = ordered[-1].distance < pair.distance / NEW_DIFFERENCE_FACTOR
        if _may_be_look_alike(pairs, pair) and is_lone_difference and (is_in_every_layer or does_run_recover):
            pairs.remove(pair)
            pairs.look_alikes[pair.b] = pair
        else:
            largest_distance = max(largest_distance, pair.distance)


def _may_be_look_alike(pairs: PairSet, pair: TensorPair) -> bool:
    """Return whether the way in which a pair was found leaves room for its tensors to be two different things."""
    if pair.paired_by == "values":
        return pair.distance > SAME_TENSOR_DISTANCE or (pair.b.is_from_framework_op and pair.a.is_from_framework_op)
    # A sum over ranks lacks the bias that the program adds after it has summed them.
    is_sum = bool(pair.a.summed_tensors or pair.b.summed_tensors)
    return pair.paired_by == "name" and (is_sum or pair.b.is_from_framework_op) and not pair.b.is_tap
