"""A cache of limited size, for code that runs on every recorded call."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """A dict that is emptied when it is full. It does not track which keys are used, so reading it is quick.

    The usual way to use it is `cache.get(key) or cache.put(key, compute())`.
    """

    __slots__ = ("_capacity",)

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def put(self, key: K, value: V) -> V:
        """Store the value, and return it."""
        if len(self) >= self._capacity:
            self.clear()
        self[key] = value
        return value
