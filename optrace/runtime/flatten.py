"""Scanning a call's arguments, which collects the tensors in them and makes a cache key for each argument.

A cache key is a hashable form of an argument, with everything but the values of its tensors. So one look-up recognises
a repeated call. No `__repr__`, `__eq__` or `__hash__` that the user wrote is ever called.

A key has one of three forms:
- `None`, an integer or a string is its own key.
- A tensor's key is a tuple with the tensor's class first, and then its dtype, shape and so on. It comes from the
  adapter, which is optrace's plugin for the tensor's framework.
- Any other key is a tuple that starts with a tag, such as `("bool", True)` or `("list", (1, 2))`. The tag "unknown" is
  for a value that cannot be recorded.
"""

import dataclasses
import enum
import inspect
import numbers
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, TypeAlias

from optrace.model.nodes import MAX_DEPTH
from optrace.runtime import adapters
from optrace.runtime.names import qualified_name
from optrace.runtime.objects.plain import SizeCheck, attributes_of, is_plain_class
from optrace.runtime.stack import call_user_function
from optrace.runtime.types import ClassHandlers, add_to_type_cache, registered_types, type_cache

CacheKey: TypeAlias = Any
KeyMaker: TypeAlias = Callable[["ArgumentScanner", Any], CacheKey]

MAX_CONTAINERS = 1_000_000  # the most that are scanned in one call's arguments and result
PARTIAL_TYPE = "functools.partial"  # A `partial` is recorded like an instance of a registered type of this name.
_MAX_NESTING = MAX_DEPTH - 2  # stays below the depth at which reading a case file fails

_OWN_KEY_TYPES = frozenset((type(None), int, str))
_DATA_TYPES = (numbers.Number, str, bytes)


@dataclasses.dataclass
class ReadyMadeKey:
    """A stand-in for an argument that must not be scanned. The scan returns `key` for it."""

    key: CacheKey


@dataclasses.dataclass
class MethodInstance:
    """A wrapper for a method's `self`. The scan records it by its attributes, even if its key would be "unknown"."""

    instance: Any


class ArgumentScanner:
    """One pass over nested arguments, which makes their keys and collects the tensors in them.

    `tensors` lists each occurrence of a tensor in order, and `addresses` has the address of each. If
    `omits_numbers_and_strings` is set, a number or a string is recorded only by its type. That is for a result whose
    values must not be kept.
    """

    __slots__ = ("_container_count", "_enclosing_ids", "addresses", "omits_numbers_and_strings", "tensors")

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.addresses: list[int] = []
        self.omits_numbers_and_strings = False
        self._enclosing_ids: tuple[int, ...] = ()  # of the containers that the scan is inside
        self._container_count = 0

    def scan(self, values: Iterable[Any]) -> tuple[CacheKey, ...]:
        """Return the key of each value. This runs for each recorded call, so the common cases call no helper."""
        keys = []
        for value in values:
            cls = type(value)
            try:
                handlers = type_cache[cls]  # remembers how keys are made for this class
            except KeyError:
                handlers = add_to_type_cache(cls)
            key_and_address_of = handlers.key_and_address_of  # it is set only for a class of tensors
            if key_and_address_of is not None:
                tensor_key, address = key_and_address_of(value)
                self.tensors.append(value)
                self.addresses.append(address)
                keys.append(tensor_key)
            elif self.omits_numbers_and_strings and issubclass(cls, _DATA_TYPES):
                keys.append(("omitted", cls.__name__))
            elif cls in _OWN_KEY_TYPES:
                keys.append(value)
            else:
                make_key = handlers.make_key
                if make_key is None:
                    make_key = handlers.make_key = _choose_key_maker(cls, handlers)
                keys.append(make_key(self, value))
        return tuple(keys)

    def container_key(self, container: Any, items: Iterable[Any], *prefix: Hashable) -> CacheKey:
        """Return the key of a container: the tag and any names in `prefix`, and then a tuple of its items' keys."""
        enclosing_ids = self._enclosing_ids
        self._container_count += 1
        if id(container) in enclosing_ids:
            return ("unknown", f"{qualified_name(type(container))} that contains itself")
        if len(enclosing_ids) >= _MAX_NESTING or self._container_count > MAX_CONTAINERS:
            return ("unknown", f"{qualified_name(type(container))} past the limits on nesting and size")
        self._enclosing_ids = (*enclosing_ids, id(container))
        item_keys = self.scan(items)
        self._enclosing_ids = enclosing_ids
        return (*prefix, item_keys)


def _choose_key_maker(cls: type, handlers: ClassHandlers) -> KeyMaker:
    """Return the function that makes keys for instances of a class.

    For a tensor class, also set `handlers.key_and_address_of` to the adapter's function that returns a tensor's key and
    address.
    """
    # The adapter of a kernel language may register the class as it loads, as Triton's adapter does for its dtypes.
    adapters.load_kernel_language_of(cls)
    if cls in registered_types:  # `optrace.register_type` has given it a function that turns it into simpler values.
        registered_type = registered_types[cls]
        return lambda scanner, value: scanner.container_key(
            value, [call_user_function(registered_type.flatten, value)], "type", registered_type.name
        )
    if cls in _KEY_MAKERS:
        return _KEY_MAKERS[cls]
    if adapter := adapters.adapter_of(cls):
        handlers.key_and_address_of = adapter.locate
        return lambda scanner, value: scanner.scan([value])[0]  # `scan` now treats it as a tensor
    for framework in adapters.imported_frameworks():
        # An adapter may know how to pack the framework's other values, such as dtypes, into plain data.
        plain_values = adapters.adapter_with_plain_values(framework)
        pack = plain_values.packer(cls) if plain_values else None
        if pack:
            return partial(_framework_value_key, framework, pack)
    # The instances of a plain class can be rebuilt from their attributes alone.
    if is_plain_class(cls) and not dataclasses.is_dataclass(cls):
        return partial(_plain_object_key, SizeCheck())
    return _generic_key


def _plain_object_key(size_check: SizeCheck, scanner: ArgumentScanner, value: Any) -> CacheKey:
    """Return the key of an object that can be rebuilt from its attributes. It is "unknown" if the object is huge."""
    key = _generic_key(scanner, value)  # The object may be recorded by its name, as Triton's functions are.
    return _attributes_key(scanner, value) if key[0] == "unknown" and size_check.is_small(value) else key


def _partial_key(scanner: ArgumentScanner, value: partial[Any]) -> CacheKey:
    return scanner.container_key(value, [[value.func, value.args, value.keywords]], "type", PARTIAL_TYPE)


def _framework_value_key(
    framework: str, pack: Callable[[Any], tuple[str, Any] | None], scanner: ArgumentScanner, value: Any
) -> CacheKey:
    """Return the key of a framework's value that is not a tensor, such as a dtype."""
    packed = pack(value)
    if packed is None:
        return _generic_key(scanner, value)
    kind, tree = packed
    return scanner.container_key(value, (tree,), "type", f"{framework}.{kind}")


def _generic_key(scanner: ArgumentScanner, value: Any) -> CacheKey:
    """Return the key of an enum member, a class, a function, a named tuple or a dataclass. All else is unknown."""
    cls = type(value)
    if issubclass(cls, enum.Enum):
        member = value.value if issubclass(cls, enum.Flag) else value.name  # a combination of flags has no name
        return ("enum", qualified_name(cls), member)
    if (
        issubclass(cls, type)
        or inspect.isfunction(value)
        or inspect.isbuiltin(value)
        or adapters.is_harmless_framework_value(value)  # a framework's callable that a case may refer to by name
    ):
        return ("name", qualified_name(value))
    if issubclass(cls, tuple):
        # A named tuple that is written in C has only `__match_args__`.
        field_names = getattr(cls, "_fields", None) or getattr(cls, "__match_args__", None)
        if field_names:
            return scanner.container_key(value, value, "namedtuple", qualified_name(cls), tuple(field_names))
    if dataclasses.is_dataclass(cls):
        return _attributes_key(scanner, value)
    return ("unknown", qualified_name(cls))


def _attributes_key(scanner: ArgumentScanner, value: Any) -> CacheKey:
    """Return the key of an object, made from the name of its class and from its attributes."""
    attributes = attributes_of(value)
    return scanner.container_key(value, attributes.values(), "object", qualified_name(type(value)), tuple(attributes))


def _self_key(scanner: ArgumentScanner, argument: MethodInstance) -> CacheKey:
    """Return the usual key of a method's instance, or a key of its attributes if its class is unknown."""
    (key,) = scanner.scan([argument.instance])
    is_unknown = key == ("unknown", qualified_name(type(argument.instance)))
    return _attributes_key(scanner, argument.instance) if is_unknown else key


def _sequence_key(tag: str, scanner: ArgumentScanner, value: Any) -> CacheKey:
    # Most lists and tuples are shapes or axes. Their items are their own keys, so they need no scan.
    if not scanner.omits_numbers_and_strings and _OWN_KEY_TYPES.issuperset(map(type, value)):
        return (tag, tuple(value))
    return scanner.container_key(value, value, tag)


def _mapping_key(tag: str, scanner: ArgumentScanner, value: dict[Any, Any]) -> CacheKey:
    names_scanner = ArgumentScanner()
    name_keys = names_scanner.scan(value)
    if names_scanner.tensors:
        return ("unknown", "dict with tensors for keys")
    return scanner.container_key(value, value.values(), tag, name_keys)


def _set_key(scanner: ArgumentScanner, value: Any) -> CacheKey:
    # Sets iterate in another order in each process, and a case's name must not change with that.
    items = sorted(value, key=lambda item: str(ArgumentScanner().scan([item])))
    return scanner.container_key(value, items, type(value).__name__)


_KEY_MAKERS: dict[type, KeyMaker] = {
    bool: lambda _, value: ("bool", value),
    float: lambda _, value: ("float", value.hex()),
    complex: lambda _, value: ("complex", value.real.hex(), value.imag.hex()),
    bytes: lambda _, value: ("bytes", value.hex()),
    type(...): lambda _, value: ("ellipsis", None),
    list: partial(_sequence_key, "list"),
    tuple: partial(_sequence_key, "tuple"),
    slice: lambda scanner, value: scanner.container_key(value, (value.start, value.stop, value.step), "slice"),
    range: lambda scanner, value: scanner.container_key(value, (value.start, value.stop, value.step), "range"),
    set: _set_key,
    frozenset: _set_key,
    dict: partial(_mapping_key, "dict"),
    OrderedDict: partial(_mapping_key, "ordered_dict"),
    partial: _partial_key,
    ReadyMadeKey: lambda _, value: value.key,
    MethodInstance: _self_key,
}


def is_tensor_key(key: CacheKey) -> bool:
    """Return whether a key is that of a tensor."""
    return type(key) is tuple and isinstance(key[0], type)
