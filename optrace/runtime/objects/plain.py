"""Which objects are recorded by their attributes.

An object is *plain*, and so is its class, if it can be rebuilt from its attributes alone. A KV cache or a model's
configuration is plain. A file, a lock or a logger is not, because it has state elsewhere.
"""

import sys
from itertools import islice
from types import SimpleNamespace
from typing import Any

# A plain class may have base classes from these modules of the standard library, but from none of its other modules.
_MODULES_OF_PLAIN_BASES = {"builtins", "abc", "typing", "collections", "collections.abc", "argparse"}
# An object that holds more values than this, such as a tokenizer or a trainer, is not part of a computation.
_MOST_VALUES = 20_000
_CHECK_INTERVAL = 256  # Objects may grow, so the size is checked again after this many uses of a class.


def is_plain_class(cls: type) -> bool:
    """Return whether an instance of the class can be made from its attributes alone."""
    if issubclass(cls, SimpleNamespace):
        return True
    is_made_in_python = cls is not object and cls.__new__ is object.__new__
    has_plain_bases = all(may_have_plain_classes(str(base.__module__)) for base in cls.__mro__)
    return is_made_in_python and has_plain_bases and not hasattr(cls, "__del__")


def may_have_plain_classes(module_name: str) -> bool:
    """Return whether a module's classes can be plain. optrace's cannot, nor can most of the standard library's."""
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
    """Return whether the object holds at most `_MOST_VALUES` values, at any depth. A shared value counts each time."""
    room = _MOST_VALUES
    pending: list[tuple[Any, tuple[int, ...]]] = [(instance, ())]  # each value, with its containers' ids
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
