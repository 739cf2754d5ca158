"""The layout of a tensor set: a grid of descriptors, one after another in one buffer."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

from msgspec.structs import replace

from optrace.model.descriptor import Descriptor
from optrace.model.errors import UsageError


class Packing:
    """Members are indexed row-major, and lie unpadded: each one's offset sums the bytes before it."""

    def __init__(self, members: Iterable[Descriptor], grid: Sequence[int] | None = None) -> None:
        given = list(members)
        self.grid = tuple(grid) if grid is not None else (len(given),)
        if math.prod(self.grid) != len(given) or min(self.grid, default=0) < 0:
            raise UsageError(f"a grid of {list(self.grid)} cannot hold {len(given)} members")
        if any(member.extent[0] < 0 or member.extent[1] > member.nbytes for member in given):
            raise UsageError("the members of a tensor set must be dense, since nothing lies between them")
        *offsets, self.nbytes = accumulate((member.nbytes for member in given), initial=0)
        if self.nbytes >= 2**63:
            raise UsageError("the tensor set's size overflows 64 bits")
        self.members = [replace(member, offset=at) for member, at in zip(given, offsets, strict=True)]

    def descriptor(self, *index: int) -> Descriptor:
        if len(index) != len(self.grid) or not all(0 <= i < n for i, n in zip(index, self.grid, strict=True)):
            raise IndexError(f"{list(index)} is outside the tensor set's grid of {list(self.grid)}")
        position = 0
        for i, size in zip(index, self.grid, strict=True):
            position = position * size + i
        return self.members[position]

    def offset(self, *index: int) -> int:
        """In bytes, from the start of the buffer."""
        return self.descriptor(*index).offset

    def __len__(self) -> int:
        return len(self.members)
