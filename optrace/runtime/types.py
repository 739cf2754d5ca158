"""Classes that users teach optrace, and which other classes and functions a case may refer to by name."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from optrace.runtime.bounded_cache import BoundedCache

T = TypeVar("T")


class Codec(NamedTuple):
    name: str
    flatten: Callable[[Any], Any]
    unflatten: Callable[[Any], Any]


codecs: dict[type, Codec] = {}
walkers: BoundedCache[type, Any] = BoundedCache(
    4096
)  # a cache of `optrace.runtime.flatten`, which a registration outdates


def register_type(
    cls: type[T], flatten: Callable[[T], Any], unflatten: Callable[[Any], T], name: str | None = None
) -> None:
    """Teach optrace to record instances of `cls`.

    `flatten` turns one into anything that optrace records, tensors included, and `unflatten` turns that back.
    Cases know the class by `name`, so the replaying module registers it too.
    """
    codecs[cls] = Codec(name or cls.__qualname__, flatten, unflatten)
    walkers.clear()
