"""Removing the pairs whose tensors are similar, and yet are two different things.

A *pair* joins a tensor `a` of run A with a tensor `b` of run B. Its *distance* is 0 for equal values, and about 0.7 for
unrelated ones. A *rank* is one process of a distributed run.

Run A may not have recorded the tensor that a correct tensor of B stands for. That tensor of B may then be paired with a
similar one, such as a query before its rotary embedding with the query after it. Such a *look-alike* differs as a
faulty tensor would. But a real fault spreads to the later pairs, and the difference of a look-alike does not.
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
    """Remove each pair of one rank whose values differ, though the pairs after it are as close as those before it."""
    ordered = pairs.in_order_of_b(rank)
    # For each name without its numbers, such as `layers.#.mlp`: the full names that occur.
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
        # A tensor that occurs only once may be the result of a part, such as an encoder, that is used much later. Its
        # fault would not reach the next few pairs, so the run's last pair must be close too.
        is_in_every_layer = len(names_in_all_layers[pair.b.name_without_numbers]) > 1 or pair.b.is_from_framework_op
        is_last_pair_close = ordered[-1].distance < pair.distance / NEW_DIFFERENCE_FACTOR
        if _may_be_look_alike(pairs, pair) and is_lone_difference and (is_in_every_layer or is_last_pair_close):
            pairs.remove(pair)
            pairs.look_alikes[pair.b] = pair
        else:
            largest_distance = max(largest_distance, pair.distance)


def _may_be_look_alike(pairs: PairSet, pair: TensorPair) -> bool:
    """Return whether a pair was found in a way that could have joined two different things.

    A *framework op* is a built-in one like `aten.mul`, whose name says little. A *tap* is a value that the program
    itself named with `optrace.tap`.
    """
    if pair.paired_by == "values":
        return pair.distance > SAME_TENSOR_DISTANCE or (pair.b.is_from_framework_op and pair.a.is_from_framework_op)
    # A sum of the ranks' partial results lacks the bias, which the program adds only after it has summed them.
    is_sum = pair.a.is_sum_over_ranks or pair.b.is_sum_over_ranks
    return pair.paired_by == "name" and (is_sum or pair.b.is_from_framework_op) and not pair.b.is_tap
