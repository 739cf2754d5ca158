"""Turning a call's live arguments into keys, and keys into the JSON nodes of a case file.

A key is a hashable summary of an argument: it has everything but the values of tensors. So a repeated call is
recognised by one look-up of its keys. There are three forms of key:

- `None`, an integer or a string is its own key.
- A tensor's key is its fingerprint: a tuple from its adapter, with its class first and then its dtype, shape and so on.
- Any other key is a tuple that starts with a tag, such as `("bool", True)` or `("list", (1, 2))`.

A node is an argument as JSON. A walk is one pass over nested arguments, which makes their keys.

This module never calls a `__repr__`, `__eq__` or `__hash__` that the user wrote.

*Live* arguments are the program's own objects. A *plain* class is one whose instances are nothing more than their
attributes. `call_user_function` calls a function of the user's from inside optrace. A *harmless* value is a framework's
class or function that an adapter allows a case to name. `path_suffix_for_key` gives what a dict's key adds to a path.
"""

import dataclasses
import enum
import inspect
import math
import numbers
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, TypeAlias

from optrace.model.nodes import DICT_TAGS, MAX_DEPTH, SEQUENCE_TAGS, path_suffix_for_key
from optrace.model.record import JsonNode
from optrace.runtime import adapters
from optrace.runtime.names import qualified_name
from optrace.runtime.objects.plain import SizeCheck, attributes_of, is_plain_class
from optrace.runtime.stack import call_user_function
from optrace.runtime.types import TypeInfo, add_to_type_cache, registered_types, type_cache

CacheKey: TypeAlias = Any
KeyMaker: TypeAlias = Callable[["ArgumentScanner", Any], CacheKey]
TensorNamer: TypeAlias = Callable[[str], object]  # takes a tensor's path among the arguments, and returns its name

MAX_CONTAINERS = 1_000_000  # in one call's arguments and result
PARTIAL_TYPE = "functools.partial"  # A case has a `partial` as a type of this name.
_MAX_NESTING = MAX_DEPTH - 2  # stays below the depth at which reading a case file fails

_OWN_KEY_TYPES = frozenset((type(None), int, str))
_DATA_TYPES = (numbers.Number, str, bytes)


@dataclasses.dataclass
class ReadyMadeKey:
    """A stand-in for an argument, which makes the walk use this key in place of the argument's."""

    key: CacheKey


@dataclasses.dataclass
class MethodInstance:
    """The first argument of a method, which is recorded by its attributes even if its class is unknown."""

    instance: Any


class ArgumentScanner:
    """One pass over nested arguments, which makes their keys and collects the tensors in them.

    `tensors` lists each occurrence of a tensor in the order of the walk, and `addresses` has the address of each.
    Set `omits_numbers_and_strings` before walking a result whose values must not be kept, to leave out its numbers and
    strings.
    """

    __slots__ = ("_container_count", "_enclosing_ids", "addresses", "omits_numbers_and_strings", "tensors")

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.addresses: list[int] = []
        self.omits_numbers_and_strings = False
        self._enclosing_ids: tuple[int, ...] = ()  # of the containers that the walk is inside
        self._container_count = 0

    def scan(self, values: Iterable[Any]) -> tuple[CacheKey, ...]:
        """Return the key of each value. This is the hottest loop of capture, so the common cases call no helper."""
        keys = []
        for value in values:
            cls = type(value)
            try:
                info = type_cache[cls]  # remembers how keys are made for this class
            except KeyError:
                info = add_to_type_cache(cls)
            locate = info.locate  # it is set only for a class of tensors
            if locate is not None:
                fingerprint, address = locate(value)
                self.tensors.append(value)
                self.addresses.append(address)
                keys.append(fingerprint)
            elif self.omits_numbers_and_strings and issubclass(cls, _DATA_TYPES):
                keys.append(("omitted", cls.__name__))
            elif cls in _OWN_KEY_TYPES:
                keys.append(value)
            else:
                make_key = info.make_key
                if make_key is None:
                    make_key = info.make_key = _choose_key_maker(cls, info)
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


def _choose_key_maker(cls: type, info: TypeInfo) -> KeyMaker:
    """Return the function that makes keys for instances of a class.

    For a tensor class, also set `info.locate` to the adapter's function that gives a tensor's fingerprint and address.
    """
    adapters.load_kernel_language_of(cls)  # It may register the class, as Triton's adapter does for its dtypes.
    if cls in registered_types:  # The class was registered with its own function to flatten it.
        codec = registered_types[cls]
        return lambda scanner, value: scanner.container_key(
            value, [call_user_function(codec.flatten, value)], "type", codec.name
        )
    if cls in _KEY_MAKERS:
        return _KEY_MAKERS[cls]
    if adapter := adapters.adapter_of(cls):
        info.locate = adapter.locate
        return lambda scanner, value: scanner.scan([value])[0]  # `keys` now finds `info.locate`, and uses it
    for framework in adapters.imported_frameworks():
        # An adapter may know how to pack the framework's other values, such as dtypes, into plain data.
        plain_values = adapters.adapter_with_plain_values(framework)
        pack = plain_values.packer(cls) if plain_values else None
        if pack:
            return partial(_framework_value_key, framework, pack)
    if is_plain_class(cls) and not dataclasses.is_dataclass(cls):
        return partial(_plain_object_key, SizeCheck())
    return _generic_key


def _plain_object_key(size_check: SizeCheck, scanner: ArgumentScanner, value: Any) -> CacheKey:
    """Return the key of an object that is nothing more than its attributes, unless it holds too much to record."""
    key = _generic_key(scanner, value)  # It may be a function of a kernel language.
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
        or adapters.is_harmless_framework_value(value)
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
    # Most lists and tuples are shapes or axes. Their items are their own keys, so they need no walk.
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
    """Return whether a key is a tensor's fingerprint."""
    return type(key) is tuple and isinstance(key[0], type)


def to_node(key: CacheKey, path: str = "", name_tensor: TensorNamer = str) -> JsonNode:
    """Return a key as JSON.

    `path` is the argument's name. `name_tensor` is called for each tensor, in the order of the walk, with a path
    such as `x[0].weight`. It returns the name by which the node refers to that tensor.
    """
    match key:
        case None | int() | str():
            return _own_key_node(key)
        case (type(), *_):
            return {"tensor": name_tensor(path)}
        case ("bool", value):
            return value
        case ("float", text):
            return _float_node(text)
        case ("complex", real, imaginary):
            return {"complex": [_float_node(real), _float_node(imaginary)]}
        case ("enum", class_name, member):
            return {"enum": class_name, "member": member}
    return _container_node(key, path, name_tensor)


def _container_node(key: CacheKey, path: str, name_tensor: TensorNamer) -> JsonNode:
    """Return the node of a container. A key that is only a tag and a value becomes `{tag: value}`."""
    match key:
        case ("type", kind, (tree_key,)):
            return {"type": kind, "value": to_node(tree_key, path, name_tensor)}
        case ("object" | "namedtuple" as tag, class_name, names, item_keys):
            fields = zip(names, item_keys, strict=True)
            nodes = {name: to_node(item, f"{path}.{name}", name_tensor) for name, item in fields}
            return {tag: class_name, "fields": nodes}
        # `SEQUENCE_TAGS` has the tags of tuples, sets, slices and ranges, and `DICT_TAGS` has those of dicts.
        case (tag, item_keys) if tag == "list" or tag in SEQUENCE_TAGS:
            items = [to_node(item, f"{path}[{index}]", name_tensor) for index, item in enumerate(item_keys)]
            return items if tag == "list" else {tag: items}
        case (tag, name_keys, item_keys) if tag in DICT_TAGS:
            return {tag: _mapping_content(name_keys, item_keys, path, name_tensor)}
    tag, value = key
    return {tag: value}


def _mapping_content(
    name_keys: Iterable[CacheKey], item_keys: Iterable[CacheKey], path: str, name_tensor: TensorNamer
) -> JsonNode:
    """Return a mapping as a JSON object if all its keys are strings, and else as a list of pairs."""
    pairs = []
    for name_key, item_key in zip(name_keys, item_keys, strict=True):
        name = to_node(name_key)
        pairs.append([name, to_node(item_key, path + path_suffix_for_key(name), name_tensor)])
    return dict(pairs) if all(isinstance(name, str) for name, _ in pairs) else pairs


def _own_key_node(value: int | str | None) -> JsonNode:
    """Return the value itself, unless JSON cannot carry it: an integer past 64 bits, or text that is not UTF-8."""
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return {"int": hex(value)}
    if isinstance(value, str) and _has_surrogates(value):
        return {"text": value.encode(errors="surrogatepass").hex()}
    return value


def _float_node(hex_text: str) -> JsonNode:
    number = float.fromhex(hex_text)
    return number if math.isfinite(number) else {"float": hex_text}


def _has_surrogates(text: str) -> bool:
    return not text.isascii() and any("\ud800" <= char <= "\udfff" for char in text)
