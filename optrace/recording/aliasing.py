"""Which of a call's tensors share memory. Tensors whose extents overlap form a group."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from optrace.model.record import Tensor


class Link(NamedTuple):
    """Ties a tensor to an earlier or lower one."""

    tensor: int
    to: int
    distance: int | None  # in bytes; None if both are one object


Aliasing: TypeAlias = tuple[Link, ...]


class Extents:
    """What is known of a call's tensors before their addresses are. The first `inputs` are its inputs."""

    def __init__(self, tensors: Sequence[Tensor], addresses: Sequence[int], inputs: int) -> None:
        self.tensors = tensors
        self._inputs = inputs
        self._extents = [tensor.extent for tensor in tensors]
        self._sizes = [high for _, high in self._extents]
        self._are_plain = all(addresses) and all(low == 0 < high for low, high in self._extents)

    def aliasing(self, live: Sequence[Any], addresses: Sequence[int]) -> Aliasing:
        if self._are_plain:
            end = 0
            for start, size in sorted(zip(addresses, self._sizes)):  # noqa: B905 - `strict` is slow
                if start < end:
                    break
                end = start + size
            else:
                return ()
        return self._links(live, addresses)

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
    reach = ("", 0)
    for device, start, end, index in sorted(spans):
        if (device, start) >= reach:
            groups.append([])
        groups[-1].append(index)
        reach = max(reach, (device, end))
    return [group for group in groups if len(group) > 1]
