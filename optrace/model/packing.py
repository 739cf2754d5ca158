"""The layout of a tensor set, which is a grid of tensors that lie one after another in one buffer.

A `Descriptor` gives one tensor's dtype, shape, strides and offset in bytes.
"""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from optrace.model.descriptor import Descriptor
from optrace.model.errors import UsageError


class PackedLayout:
    """The places of several tensors, the members, in one buffer.

    The members are indexed like the cells of a row-major grid. They lie in that order, with no padding between them.
    """

    def __init__(self, members: Iterable[Descriptor], grid: Sequence[int] | None = None) -> None:
        descriptors = list(members)
        self.grid = (len(descriptors),) if grid is None else tuple(grid)
        if math.prod(self.grid) != len(descriptors) or min(self.grid, default=0) < 0:
            raise UsageError(f"a grid of {list(self.grid)} cannot hold {len(descriptors)} members")
        if not all(map(_is_dense, descriptors)):
            raise UsageError("the members of a tensor set must be dense, since nothing lies between them")
        self.members: list[Descriptor] = []
        self.nbytes = 0
        for descriptor in descriptors:
            self.members.append(replace(descriptor, offset=self.nbytes))
            self.nbytes += descriptor.nbytes
        if self.nbytes >= 2**63:
            raise UsageError("the tensor set's size overflows 64 bits")

    def descriptor(self, *index: int) -> Descriptor:
        """Return the descriptor of the member at this place in the grid."""
        if len(index) != len(self.grid) or not all(0 <= i < size for i, size in zip(index, self.grid, strict=True)):
            raise IndexError(f"{list(index)} is outside the tensor set's grid of {list(self.grid)}")
        position = 0
        for coordinate, size in zip(index, self.grid, strict=True):
            position = position * size + coordinate
        return self.members[position]

    def offset(self, *index: int) -> int:
        """Return where the member at this place in the grid starts, in bytes from the start of the buffer."""
        return self.descriptor(*index).offset

    def __len__(self) -> int:
        return len(self.members)


def _is_dense(member: Descriptor) -> bool:
    """Return whether all elements lie within the `nbytes` bytes that start at the first element."""
    start, end = member.relative_byte_range  # the bytes that the elements lie in, counted from the first element
    return start >= 0 and end <= member.nbytes
