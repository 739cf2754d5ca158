"""What optrace knows about each class: how to record its instances, and which adapter handles them.

An adapter is optrace's plugin for one framework. To record an argument, optrace first makes its *key*: a hashable form
of the argument, with everything but its tensors' values.

This module loads while capture is off, so it imports only the standard library.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from optrace.model.protocols import Adapter, DescriptionKey

T = TypeVar("T")

_MAX_CACHED_TYPES = 4096  # a program may make new classes without end


class RegisteredType(NamedTuple):
    """A user's pair of functions, which turn an instance into values that optrace can record, and back."""

    name: str
    flatten: Callable[[Any], Any]
    unflatten: Callable[[Any], Any]


class ClassHandlers:
    """The code that handles the instances of one class. A field is None until it is needed, or if it does not apply."""

    __slots__ = ("adapter", "key_and_address_of", "make_key")

    def __init__(self) -> None:
        # The adapter that recognises instances as tensors.
        self.adapter: Adapter | None = None
        # That adapter's function that returns a tensor's key and its address. It stays None if the
        # class has a `RegisteredType`, because instances are then not recorded as tensors.
        self.key_and_address_of: Callable[[Any], tuple[DescriptionKey, int]] | None = None
        # The function that returns an instance's key. It takes an `ArgumentScanner`, which is going through a call's
        # arguments, and the instance.
        self.make_key: Callable[[Any, Any], Any] | None = None


registered_types: dict[type, RegisteredType] = {}

# Other modules read this directly, but only this module adds and removes entries. It is looked up for every argument of
# every call, so it is a plain dict, which CPython indexes more quickly than a subclass such as `BoundedCache`.
type_cache: dict[type, ClassHandlers] = {}


def add_to_type_cache(cls: type) -> ClassHandlers:
    """Add a blank entry for the class, and return the entry. A full cache is emptied first."""
    if len(type_cache) >= _MAX_CACHED_TYPES:
        type_cache.clear()
    handlers = type_cache[cls] = ClassHandlers()
    return handlers


def register_type(
    cls: type[T], flatten: Callable[[T], Any], unflatten: Callable[[Any], T], name: str | None = None
) -> None:
    """Teach optrace to record instances of `cls`.

    `flatten` turns an instance into anything that optrace records, tensors included, and `unflatten` turns that back. A
    case refers to the class by `name`, which defaults to the class's own. So the module on which the case is replayed
    must register the class too.
    """
    registered_types[cls] = RegisteredType(name or cls.__qualname__, flatten, unflatten)
    type_cache.pop(cls, None)
