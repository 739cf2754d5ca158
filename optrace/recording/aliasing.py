"""Which of a call's tensors share memory. Tensors whose extents overlap form a group."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias

from optrace.model.record import Tensor


class Link(NamedTuple):
    """Ties a tensor to an earlier or lower one."""

    tensor: int
    to: int
    distance: int | None  # in bytes; None if both are one object


Aliasing: TypeAlias = tuple[Link, ...]

_FEW = 12


class Extents:
    """What is known of a call's tensors before their addresses are. The first `inputs` are its inputs."""

    def __init__(self, tensors: Sequence[Tensor], addresses: Sequence[int], inputs: int) -> None:
        self.tensors = tensors
        self._inputs = inputs
        self._extents = [tensor.extent for tensor in tensors]
        # For a few tensors, a glance at each pair shows that none is near another: the distances that would be.
        self._near = None
        if len(tensors) <= _FEW and all(addresses):
            pairs = combinations(enumerate(self._extents), 2)
            self._near = [(i, j, min(a[0] - b[1], -1), max(a[1] - b[0], 1)) for (i, a), (j, b) in pairs]

    def aliasing(self, live: Sequence[Any], addresses: Sequence[int]) -> Aliasing:
        if self._near is None:
            return self._links(live, addresses)
        for i, j, low, high in self._near:
            if low < addresses[j] - addresses[i] < high:
                return self._links(live, addresses)
        return ()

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
