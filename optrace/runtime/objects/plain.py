"""Which objects are recorded by their attributes.

A *plain* object is nothing more than its attributes, as a KV cache or a model's configuration is. A file, a lock or a
logger is more than that.
"""

import sys
from itertools import islice
from types import SimpleNamespace
from typing import Any

# The standard library's classes that keep a class plain come from these modules.
_MODULES_OF_PLAIN_BASES = {"builtins", "abc", "typing", "collections", "collections.abc", "argparse"}
# An object that holds more values than this, such as a tokenizer or a trainer, is not part of a computation.
_MOST_VALUES = 20_000
_CHECK_INTERVAL = 256  # An object may grow, so its class's size is checked again after this many instances.


def is_plain_class(cls: type) -> bool:
    """Return whether an instance of the class can be made from its attributes alone."""
    if issubclass(cls, SimpleNamespace):
        return True
    is_made_in_python = cls is not object and cls.__new__ is object.__new__
    has_plain_bases = all(may_have_plain_classes(str(base.__module__)) for base in cls.__mro__)
    return is_made_in_python and has_plain_bases and not hasattr(cls, "__del__")


def may_have_plain_classes(module_name: str) -> bool:
    """Return False for optrace's modules and most of the standard library's, whose objects are never recorded."""
    package = module_name.partition(".")[0]
    return module_name in _MODULES_OF_PLAIN_BASES or not (package == "optrace" or package in sys.stdlib_module_names)


def attributes_of(instance: Any) -> dict[str, Any]:
    """Return an object's attributes by name, those in slots too. No code of the object's class runs."""
    state = object.__getstate__(instance)  # the instance's dict, or a pair of that and a dict of its slots
    tables = state if isinstance(state, tuple) else (state,)
    attributes: dict[str, Any] = {}
    for table in tables:
        if isinstance(table, dict):
            attributes.update(table)
    return attributes


class SizeCheck:
    """Tells whether the instances of one plain class are small enough to record.

    Once an instance has been found too large, all later instances count as too large.
    """

    def __init__(self) -> None:
        self._instances_seen = 0
        self._is_small = True

    def is_small(self, instance: Any) -> bool:
        if self._is_small and self._instances_seen % _CHECK_INTERVAL == 0:
            self._is_small = _has_few_values(instance)
        self._instances_seen += 1
        return self._is_small


def _has_few_values(instance: Any) -> bool:
    """Return whether the object and all that it contains are within the limit. A shared value counts each time."""
    room = _MOST_VALUES
    pending: list[tuple[Any, tuple[int, ...]]] = [(instance, ())]  # each value, and the ids of those around it
    while pending and room >= 0:
        value, enclosing_ids = pending.pop()
        if id(value) not in enclosing_ids:
            items = list(islice(_contents_of(value), room + 1))
            room -= len(items)
            inner_ids = (*enclosing_ids, id(value))
            pending += [(item, inner_ids) for item in items]
    return room >= 0


def _contents_of(value: Any) -> Any:
    """Return the values that a container or a plain object holds. Any other value holds none."""
    cls = type(value)
    if issubclass(cls, dict):
        return dict.values(value)
    if cls in (list, tuple, set, frozenset):
        return value
    return attributes_of(value).values() if is_plain_class(cls) else ()
