"""Which of a call's tensors share memory. Tensors whose extents overlap form a group."""

from collections.abc import Sequence
from itertools import combinations, starmap
from typing import Any, NamedTuple, TypeAlias

from optrace.model.record import Tensor


class Link(NamedTuple):
    """Ties a tensor to an earlier or lower one."""

    tensor: int
    to: int
    distance: int | None  # in bytes; None if both are one object


Aliasing: TypeAlias = tuple[Link, ...]

_FEW = 8


class Extents:
    """What is known of a call's tensors before their addresses are. The first `inputs` are its inputs."""

    def __init__(self, tensors: Sequence[Tensor], addresses: Sequence[int], inputs: int) -> None:
        self.tensors = tensors
        self._inputs = inputs
        self._extents = [tensor.extent for tensor in tensors]
        is_few = len(tensors) <= _FEW and all(addresses)
        self._pairs = [*starmap(self._pair, combinations(range(len(tensors)), 2))] if is_few else None

    def aliasing(self, live: Sequence[Any], addresses: Sequence[int]) -> Aliasing:
        """Mostly a glance at each pair shows that all lie apart, or that just one object occurs twice."""
        if self._pairs is None:
            return self._links(live, addresses)
        links: Aliasing = ()
        for i, j, low, high, as_one in self._pairs:
            if low < (distance := addresses[j] - addresses[i]) < high:
                if links or distance or not as_one or live[i] is not live[j]:
                    return self._links(live, addresses)
                links = as_one
        return links

    def _pair(self, i: int, j: int) -> tuple[int, int, int, int, Aliasing]:
        """The distances between which two tensors touch, and their link if they can be one object."""
        (low, high), (other_low, other_high) = self._extents[i], self._extents[j]
        as_one = (Link(j, i, None),) if self.tensors[i] is self.tensors[j] else ()
        return i, j, min(low - other_high, -1), max(high - other_low, 1), as_one

    def _links(self, live: Sequence[Any], addresses: Sequence[int]) -> Aliasing:
        links, firsts, spans = [], dict[int, int](), []
        for i, (tensor, address, (low, high)) in enumerate(zip(self.tensors, addresses, self._extents, strict=True)):
            first = firsts.setdefault(id(live[i]), i)
            if first != i and addresses[first] == address and self.tensors[first] == tensor:
                links.append(Link(i, first, None))
            elif address and low < high:
                spans.append((tensor.device, address + low, address + high, i))
        for group in _overlapping(spans):
            leader = min(group, key=lambda i: (i >= self._inputs, addresses[i], i))
            links += [Link(i, leader, addresses[i] - addresses[leader]) for i in group if i != leader]
        return tuple(sorted(links))


def _overlapping(spans: list[tuple[str, int, int, int]]) -> list[list[int]]:
    groups: list[list[int]] = []
    place, reach, first, group = "", 0, 0, list[int]()
    for device, start, end, index in sorted(spans):
        if start >= reach or device != place:
            place, reach, first, group = device, end, index, []
            continue
        if not group:
            groups.append(group := [first])
        group.append(index)
        reach = max(reach, end)
    return groups
