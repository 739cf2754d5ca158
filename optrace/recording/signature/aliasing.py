"""Finding a call's aliasing: which of its tensors share memory.

A *live* tensor is the program's own object, and a `Tensor` is its description. Tensors are identified here by their
index among the call's tensors. A tensor's *extent* is the range of bytes that it covers, counted from the address of
its first element. Tensors whose memory overlaps form a *group*. One of them is the group's *leader*, and the addresses
of the others are given as distances from it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from optrace.model.protocols import MemoryOwnership
from optrace.model.record import Tensor
from optrace.runtime import adapters


class AliasLink(NamedTuple):
    """A link from a tensor to a target: the first occurrence of the same object, or the leader of its group."""

    tensor: int
    target: int
    distance: int | None  # in bytes, from the target's address; None if the two are one object


Aliasing: TypeAlias = tuple[AliasLink, ...]

# These are plain tuples, which are quicker to make and to unpack than named ones.
_Span: TypeAlias = tuple[str, int, int, int]  # a device, a start address, an end address, and a tensor's index
_Pair: TypeAlias = tuple[int, int, int, int]  # see `AliasFinder.overlap_bounds_of_last`

_MOST_TENSORS_TO_PAIR = 8  # with more, sorting the tensors is quicker than testing each pair


class AliasFinder:
    """Finds the aliasing in any call whose tensors have these descriptions."""

    def __init__(
        self, tensors: Sequence[Tensor], addresses: Sequence[int], input_finder: "AliasFinder | None" = None
    ) -> None:
        """`addresses` are those of one such call.

        For a call's outputs, `tensors` starts with the inputs, and `input_finder` is the finder for the inputs alone.
        """
        self.tensors = tensors
        self._input_count = len(tensors) if input_finder is None else len(input_finder.tensors)
        self._extents: list[tuple[int, int]] = [] if input_finder is None else input_finder._extents.copy()
        self._pairs: list[_Pair] | None = None  # None if there are too many tensors, or an address is unknown (0)
        known_count = len(self._extents)
        for tensor in tensors[known_count:]:
            self._extents.append(tensor.relative_byte_range)
        if len(tensors) <= _MOST_TENSORS_TO_PAIR and all(addresses):
            self._pairs = self._bounds_of_pairs(known_count)

    def find(self, live_tensors: Sequence[Any], addresses: Sequence[int], input_links: Aliasing = ()) -> Aliasing:
        """Return the links between one call's tensors. For outputs, `input_links` are those between the inputs.

        This runs on every call. A quick test of each pair is enough for the two common cases: no tensors overlap, or
        one object occurs twice. Anything else needs `_search`.
        """
        if self._pairs is None:
            return self._search(live_tensors, addresses)
        links = input_links
        for first, second, low, high in self._pairs:
            if low < addresses[second] - addresses[first] < high:
                is_same = live_tensors[first] is live_tensors[second] and addresses[first] == addresses[second]
                if links or not is_same or self.tensors[first] is not self.tensors[second]:
                    return self._search(live_tensors, addresses)
                links = (AliasLink(second, first, None),)
        return links

    def overlap_bounds_of_last(self) -> list[_Pair]:
        """Return `(first, second, low, high)` for the last tensor as `second`, and each other tensor as `first`.

        Two tensors may share memory only if the second's address minus the first's is between `low` and `high`.
        """
        return self._bounds_of_pairs(len(self.tensors) - 1)

    def _bounds_of_pairs(self, start: int) -> list[_Pair]:
        """Return the bounds for each tensor from the index `start` on, paired with each tensor before it."""
        pairs = []
        for second in range(start, len(self._extents)):
            second_low, second_high = self._extents[second]
            for first in range(second):
                first_low, first_high = self._extents[first]
                # An extent includes 0, so `low <= 0 <= high`. A bound is 0 only if a tensor is empty. The range is then
                # widened by 1, so that an empty tensor that occurs twice is noticed.
                low = first_low - second_high
                high = first_high - second_low
                pairs.append((first, second, low or -1, high or 1))
        return pairs

    def _search(self, live_tensors: Sequence[Any], addresses: Sequence[int]) -> Aliasing:
        """Return all links: from each repeated object to its first occurrence, and from each tensor to its leader."""
        links = []
        spans = []
        first_indices: dict[int, int] = {}  # by the id of the live tensor
        for index, tensor in enumerate(self.tensors):
            address = addresses[index]
            low, high = self._extents[index]
            first = first_indices.setdefault(id(live_tensors[index]), index)
            if first != index and addresses[first] == address and self.tensors[first] == tensor:
                links.append(AliasLink(index, first, None))
            elif address and low < high:
                spans.append((tensor.device, address + low, address + high, index))
        for group in _overlapping_groups(spans):
            for part in self._split_by_allocation(group, spans, live_tensors):
                links += self._link_to_leader(part, addresses)
        return tuple(sorted(links))

    def _split_by_allocation(
        self, group: list[int], spans: list[_Span], live_tensors: Sequence[Any]
    ) -> list[list[int]]:
        """Return the groups that really share memory, among tensors whose addresses overlap.

        On a device such as Apple's MPS, an address is only a handle plus an offset, so separate allocations may seem to
        overlap.
        """
        if self.tensors[group[0]].device == "cpu":
            return [group]
        allocations = {index: _allocation_of(self.tensors[index], live_tensors[index]) for index in group}
        if None in allocations.values():
            return [group]
        parts = []
        for allocation in set(allocations.values()):
            parts += _overlapping_groups([span for span in spans if allocations.get(span[-1]) == allocation])
        return parts

    def _link_to_leader(self, group: list[int], addresses: Sequence[int]) -> list[AliasLink]:
        """Return the links within a group. The leader has the lowest address, and is an input if the group has one."""
        leader = min(group, key=lambda index: (index >= self._input_count, addresses[index], index))
        return [AliasLink(index, leader, addresses[index] - addresses[leader]) for index in group if index != leader]


def _allocation_of(description: Tensor, live_tensor: Any) -> int | None:
    """Return a number that identifies the tensor's allocation, or None if optrace cannot tell for its framework."""
    adapter = adapters.load(description.framework)
    return cast("MemoryOwnership", adapter).allocation_of(live_tensor) if hasattr(adapter, "allocation_of") else None


def _overlapping_groups(spans: list[_Span]) -> list[list[int]]:
    """Return the indices of each group of two or more tensors whose spans overlap, directly or through others."""
    groups: list[list[int]] = []
    group: list[int] = []
    group_device = ""
    group_end = 0
    for device, start, end, index in sorted(spans):
        if start >= group_end or device != group_device:
            group = [index]
            group_device = device
            group_end = end
            continue
        if len(group) == 1:
            groups.append(group)
        group.append(index)
        group_end = max(group_end, end)
    return groups
