"""Working out the grid of a kernel launch, such as Triton's, for other sizes than the recorded ones.

The *grid* is the number of blocks that are launched along each axis. A case has only those numbers, and not the code
that computed them. So all the usual formulas that give the recorded number are collected. Other sizes are tried only if
those formulas agree on them. A *formula* is one `BlockCount`, or the product of two.

A *variant* is a copy of a recorded call with other sizes, layouts or values. An `IntArgumentPath` is the place of an
integer among the call's arguments.
"""

import math
from itertools import combinations
from typing import NamedTuple

from optrace.diagnose.variants.sizes import IntArgumentPath, SizeLocation
from optrace.diagnose.variants.variant import Variant


class BlockCount(NamedTuple):
    """How many blocks cover the axes `start` to `stop` of a tensor.

    `block` is the argument that gives the block size. If it is None, each element is a block.
    """

    tensor: str
    start: int
    stop: int
    block: IntArgumentPath | None

    def value_in(self, variant: Variant) -> int:
        elements = math.prod(variant.shapes[self.tensor][self.start : self.stop])
        block_size = max(variant.integer_arguments[self.block], 1) if self.block else 1
        return math.ceil(elements / block_size)


class LaunchGrid:
    """The grid of a recorded call. `arguments` are the places of its numbers, and are empty if the call has no grid."""

    def __init__(self, recorded: Variant) -> None:
        self._recorded = recorded
        # A case stores the grid under `params.grid`, beside the call's own arguments.
        self.arguments = [
            argument for argument in recorded.integer_arguments if argument.path[:2] == ("params", "grid")
        ]
        counts = self._block_counts() if self.arguments else {}
        self._formulas = {
            argument: _formulas_for(recorded.integer_arguments[argument], counts) for argument in self.arguments
        }

    def _block_counts(self) -> dict[BlockCount, int]:
        """Return each block count that a formula may use, with its value in the recorded call."""
        recorded = self._recorded
        axis_sizes = {size for shape in recorded.shapes.values() for size in shape}
        blocks = [
            argument
            for argument, value in recorded.integer_arguments.items()
            if value > 1 and argument.path[0] != "params" and (value.bit_count() == 1 or value not in axis_sizes)
        ]
        counts = [
            BlockCount(name, start, stop, block)
            for name, shape in recorded.shapes.items()
            for start, stop in combinations(range(len(shape) + 1), 2)
            for block in (None, *blocks)
        ]
        return {count: count.value_in(recorded) for count in counts}

    def fit(self, variant: Variant) -> Variant | None:
        """Return the variant with the grid for its sizes, or None if that is not known."""
        if not self.arguments or variant.shapes == self._recorded.shapes:
            return variant
        grid: dict[SizeLocation, int] = {}
        for argument, formulas in self._formulas.items():
            values = {math.prod(count.value_in(variant) for count in formula) for formula in formulas}
            # A recorded 1 may be a constant, so the formulas must give 1 too. If it is the grid's only number and no
            # formula gives it, the block size may be hidden in the code. Then -1 marks the number as unknown.
            if self._recorded.integer_arguments[argument] == 1:
                values.add(1 if formulas or len(self.arguments) > 1 else -1)
            if len(values) != 1 or min(values) < 0:
                return None
            grid[argument] = values.pop()
        return variant.with_sizes(grid)


def _formulas_for(value: int, counts: dict[BlockCount, int]) -> list[tuple[BlockCount, ...]]:
    """Return the counts that equal the value, and the pairs of counts above 1 whose product does."""
    formulas: list[tuple[BlockCount, ...]] = [(count,) for count in counts if counts[count] == value]
    factors = [count for count in counts if 1 < counts[count] < value and value % counts[count] == 0]
    pairs = [pair for pair in combinations(factors, 2) if counts[pair[0]] * counts[pair[1]] == value]
    return formulas + [pair for pair in pairs if not _may_overlap(*pair)]


def _may_overlap(first: BlockCount, second: BlockCount) -> bool:
    """Return whether two counts may cover the same elements. Only different axes of one tensor surely do not."""
    return first.tensor != second.tensor or (first.start < second.stop and second.start < first.stop)
