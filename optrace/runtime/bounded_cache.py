"""A cache for the hot path."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """A dict that starts afresh when it is full, so that memory stays flat and a hit costs one look-up."""

    __slots__ = ("_capacity",)

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def put(self, key: K, value: V) -> V:
        if len(self) >= self._capacity:
            self.clear()
        self[key] = value
        return value
