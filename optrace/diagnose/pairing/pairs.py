"""The pairs of tensors that have been found so far. Each joins a tensor of run A with one of run B.

A *layout* says which part of one tensor, in which order, stands for which part of the other. A *tap* is a value that
the program recorded with `optrace.tap`. A *rank* is one process of a distributed run. A tensor may be the sum of one
tensor from each rank, which are its `summed_tensors`.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, TypeAlias

from optrace.diagnose.pairing.layouts import Layout
from optrace.diagnose.pairing.likeness import TensorMatch, TensorValues
from optrace.diagnose.pairing.masks import FlagMeaning, to_flags
from optrace.diagnose.pairing.tensor_runs import TensorRun
from optrace.diagnose.pairing.tensors import RunTensor
from optrace.model.elements import Array

# What joined a pair: the user's option `--pair`, equal names, the same call, similar values, or places in the runs.
PairedBy: TypeAlias = Literal["option", "name", "call", "values", "place"]

SAME_TENSOR_DISTANCE = 0.02  # Two different tensors of a model are hardly ever closer than this.
ROUNDING_DISTANCE = 1e-5  # Rounding in float32 can cause this distance.
NEW_DIFFERENCE_FACTOR = 5  # A distance that is this many times the earlier ones is a new difference.


@dataclass(eq=False)
class TensorPair:
    """A tensor of each run, which stand for the same thing."""

    a: RunTensor
    b: RunTensor
    layout: Layout | None  # None if the two were paired by name, and their shapes do not fit each other
    distance: float  # 0 for equal values, and about 0.7 for unrelated ones
    paired_by: PairedBy
    # If the tensors are masks, both are turned into flags of 0 and 1 to be compared. This says what a 1 means.
    flag_meaning: FlagMeaning | None = None

    def read_aligned(self, values: TensorValues) -> tuple[Array, Array]:
        """Return the compared parts of A's tensor and of B's, in one shape. The pair must have a layout."""
        assert self.layout is not None
        values_a = values.read(self.a)
        values_b = values.read(self.b)
        if self.flag_meaning is not None:
            values_a = to_flags(values_a, self.flag_meaning)
            values_b = to_flags(values_b, self.flag_meaning)
        return self.layout.align(values_a, values_b)

    def describe_layout(self) -> str:
        """Return what is done to the tensors before they are compared, such as "reshaped". It may be empty."""
        steps = [] if self.layout is None else [self.layout.describe(self.a.shape, self.b.shape)]
        for run, tensor in (("A", self.a), ("B", self.b)):
            if tensor.is_sum_over_ranks:
                steps.append(f"{run} summed over {len(tensor.summed_tensors)} ranks")
        if self.flag_meaning is not None:
            steps.append("as masks")
        return ", ".join(step for step in steps if step)


class PairSet:
    """The pairs of two runs, which can be looked up by either tensor."""

    def __init__(self, run_a: TensorRun, run_b: TensorRun) -> None:
        self.run_a = run_a
        self.run_b = run_b
        # The pairs that were removed because their tensors are similar but are different things, by their tensor of B.
        self.look_alikes: dict[RunTensor, TensorPair] = {}
        self._pairs: dict[TensorPair, None] = {}  # an ordered set
        self._by_first_with_same_bytes: dict[RunTensor, list[TensorPair]] = defaultdict(list)
        self._by_tap: dict[RunTensor, list[TensorPair]] = defaultdict(list)

    def add(self, pair: TensorPair) -> None:
        self._pairs[pair] = None
        for pairs in self._lists_of(pair):
            pairs.append(pair)

    def add_match(self, match: TensorMatch, paired_by: PairedBy) -> None:
        self.add(TensorPair(match.a, match.b, match.layout, match.distance, paired_by))

    def remove(self, pair: TensorPair) -> None:
        del self._pairs[pair]
        for pairs in self._lists_of(pair):
            pairs.remove(pair)

    def involving(self, tensor: RunTensor) -> list[TensorPair]:
        """Return the pairs that have this tensor, or another of its run with the same bytes.

        For a tap, return only the pairs that have the tap itself.
        """
        if tensor.is_tap:
            return self._by_tap.get(tensor, [])
        return self._by_first_with_same_bytes.get(tensor.first_with_same_bytes, [])

    def in_order_of_a(self) -> list[TensorPair]:
        """Return all the pairs, in the order in which run A had their tensors."""
        return sorted(self._pairs, key=lambda pair: (pair.a.position_in_run, pair.b.rank, pair.b.position_in_run))

    def in_order_of_b(self, rank: int) -> list[TensorPair]:
        """Return the pairs of one rank of run B, in the order in which that rank had their tensors."""
        pairs = [pair for pair in self._pairs if pair.b.rank == rank]
        return sorted(pairs, key=lambda pair: (pair.b.position_in_run, pair.a.position_in_run))

    def _lists_of(self, pair: TensorPair) -> list[list[TensorPair]]:
        """Return the lists through which the pair can be looked up."""
        tensors = [pair.a, pair.b, *pair.a.summed_tensors, *pair.b.summed_tensors]
        by_tap = [self._by_tap[tensor] for tensor in tensors if tensor.is_tap]
        firsts = {tensor.first_with_same_bytes for tensor in tensors}
        return by_tap + [self._by_first_with_same_bytes[first] for first in firsts]


def split_at_first_wrong_pair(pairs: list[TensorPair]) -> tuple[list[TensorPair], list[TensorPair]]:
    """Split the pairs at the first whose distance is far above all earlier ones. That pair begins the second list."""
    largest_distance = ROUNDING_DISTANCE
    for position, pair in enumerate(pairs):
        if pair.distance > max(NEW_DIFFERENCE_FACTOR * largest_distance, SAME_TENSOR_DISTANCE):
            return pairs[:position], pairs[position:]
        largest_distance = max(largest_distance, pair.distance)
    return pairs, []
