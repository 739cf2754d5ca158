"""From live arguments to a key, their tensors and a JSON tree.

A key is a hashable picture of everything but the tensors' values, so that a repeated call is recognised by
one look-up. `None`, integers and strings stand for themselves, a tensor is its adapter's fingerprint, and all
else is a tuple that starts with a tag. No `repr`, `==` or `hash` of the user's is ever called.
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

from optrace.model.nodes import MAPPINGS, MAX_DEPTH, SEQUENCES
from optrace.model.record import Node
from optrace.runtime import adapters
from optrace.runtime.names import qualified_name
from optrace.runtime.types import codecs, walkers

Key: TypeAlias = Any
MAX_CONTAINERS = 1_000_000

_AS_IS = frozenset((type(None), int, str))
_VALUES = (numbers.Number, str, bytes)

_locators: dict[type, Callable[[Any], tuple[Hashable, int]]] = {}


@dataclasses.dataclass
class Verbatim:
    """An argument that the recorder has replaced with a key of its own choice."""

    key: Key


@dataclasses.dataclass
class SelfArgument:
    """The first argument of a method, which is recorded by its attributes whatever its class."""

    instance: Any


class ArgumentWalk:
    """One pass over argument trees, which collects their tensors and addresses."""

    __slots__ = ("_containers", "_path", "addresses", "conceals", "tensors")

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.addresses: list[int] = []
        self._path: tuple[int, ...] = ()
        self._containers = 0
        self.conceals = False  # for a result whose values are not kept: a returned number is a value too

    def keys(self, values: Iterable[Any]) -> tuple[Key, ...]:
        keys = []
        for value in values:
            if locate := _locators.get(cls := type(value)):
                fingerprint, address = locate(value)
                self.tensors.append(value)
                self.addresses.append(address)
                keys.append(fingerprint)
            elif self.conceals and issubclass(cls, _VALUES):
                keys.append(("omitted", cls.__name__))
            elif cls in _AS_IS:
                keys.append(value)
            else:
                keys.append((walkers.get(cls) or walkers.put(cls, _walker_for(cls)))(self, value))
        return tuple(keys)

    def inside(self, container: Any, items: Iterable[Any], *head: Hashable) -> Key:
        """The key of a container: `head`, then the keys of its items."""
        outer = self._path
        self._containers += 1
        if id(container) in outer:
            return ("unknown", f"{qualified_name(type(container))} that contains itself")
        if len(outer) >= MAX_DEPTH - 2 or self._containers > MAX_CONTAINERS:
            return ("unknown", f"{qualified_name(type(container))} past the limits on nesting and size")
        self._path = (*outer, id(container))
        keys = self.keys(items)
        self._path = outer
        return (*head, keys)


def _walker_for(cls: type) -> Callable[[ArgumentWalk, Any], Key]:
    if cls in codecs:
        name, flatten, _ = codecs[cls]
        return lambda walk, value: walk.inside(value, [flatten(value)], "type", name)
    if cls in _BUILTIN:
        return _BUILTIN[cls]
    if adapter := adapters.adapter_of(cls):
        _locators[cls] = adapter.locate
        return lambda walk, value: walk.keys([value])[0]
    for framework in adapters.imported_frameworks():
        plain = adapters.plain_values(framework)
        if plain and (pack := plain.packer(cls)):
            return partial(_packed, framework, pack)
    return _by_shape


def _packed(framework: str, pack: Callable[[Any], tuple[str, Any] | None], walk: ArgumentWalk, value: Any) -> Key:
    packed = pack(value)
    if packed is None:
        return _by_shape(walk, value)
    return walk.inside(value, packed[1:], "type", f"{framework}.{packed[0]}")


def _by_shape(walk: ArgumentWalk, value: Any) -> Key:
    cls = type(value)
    if issubclass(cls, enum.Enum):
        return ("enum", qualified_name(cls), value.value if issubclass(cls, enum.Flag) else value.name)
    if issubclass(cls, type) or inspect.isfunction(value) or inspect.isbuiltin(value) or adapters.is_vouched_for(value):
        return ("name", qualified_name(value))
    if issubclass(cls, tuple) and (names := getattr(cls, "_fields", None) or getattr(cls, "__match_args__", None)):
        return walk.inside(value, value, "namedtuple", qualified_name(cls), tuple(names))
    return _by_attributes(walk, value) if dataclasses.is_dataclass(cls) else ("unknown", qualified_name(cls))


def _by_attributes(walk: ArgumentWalk, value: Any) -> Key:
    state = object.__getstate__(value)  # the instance's dict, or that and its slots
    parts = state if isinstance(state, tuple) else (state,)
    fields = {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}
    return walk.inside(value, fields.values(), "object", qualified_name(type(value)), tuple(fields))


def _self(walk: ArgumentWalk, wrapped: SelfArgument) -> Key:
    (key,) = walk.keys([wrapped.instance])
    is_unknown = key == ("unknown", qualified_name(type(wrapped.instance)))
    return _by_attributes(walk, wrapped.instance) if is_unknown else key


def _sequence(tag: str, walk: ArgumentWalk, value: Any) -> Key:
    """Most are shapes and axes, which need no walk."""
    is_plain = not walk.conceals and _AS_IS.issuperset(map(type, value))
    return (tag, tuple(value)) if is_plain else walk.inside(value, value, tag)


def _mapping(tag: str, walk: ArgumentWalk, value: dict[Any, Any]) -> Key:
    names = ArgumentWalk()
    keys = names.keys(value)
    return ("unknown", "dict with tensors for keys") if names.tensors else walk.inside(value, value.values(), tag, keys)


def _set(walk: ArgumentWalk, value: Any) -> Key:
    # Sets iterate in another order in each process, and a case's name must not change with that.
    return walk.inside(value, sorted(value, key=lambda item: str(ArgumentWalk().keys([item]))), type(value).__name__)


_BUILTIN: dict[type, Callable[[ArgumentWalk, Any], Key]] = {
    bool: lambda _, value: ("bool", value),
    float: lambda _, value: ("float", value.hex()),
    complex: lambda _, value: ("complex", value.real.hex(), value.imag.hex()),
    bytes: lambda _, value: ("bytes", value.hex()),
    type(...): lambda _, value: ("ellipsis", None),
    list: partial(_sequence, "list"),
    tuple: partial(_sequence, "tuple"),
    slice: lambda walk, value: walk.inside(value, (value.start, value.stop, value.step), "slice"),
    range: lambda walk, value: walk.inside(value, (value.start, value.stop, value.step), "range"),
    set: _set,
    frozenset: _set,
    dict: partial(_mapping, "dict"),
    OrderedDict: partial(_mapping, "ordered_dict"),
    Verbatim: lambda _, value: value.key,
    SelfArgument: _self,
}


def to_node(key: Key, path: str = "", name_tensor: Callable[[str], object] = str) -> Node:
    """The key as JSON. `name_tensor` is given the path of each tensor in turn, and returns its name."""

    def each(steps: Iterable[str], keys: Iterable[Key]) -> list[Node]:
        return [to_node(item, path + step, name_tensor) for step, item in zip(steps, keys, strict=True)]

    match key:
        case int() if not -(2**63) <= key < 2**64:
            return {"int": hex(key)}
        case str() if not _is_unicode(key):
            return {"text": key.encode(errors="surrogatepass").hex()}
        case None | int() | str():
            return key
        case (type(), *_):
            return {"tensor": name_tensor(path)}
        case ("bool", value):
            return value
        case ("float", text):
            return float.fromhex(text) if math.isfinite(float.fromhex(text)) else {"float": text}
        case ("complex", *parts):
            return {"complex": [to_node(("float", part)) for part in parts]}
        case ("enum", cls, member):
            return {"enum": cls, "member": member}
        case ("type", kind, keys):
            return {"type": kind, "value": each([""], keys)[0]}
        case ("object" | "namedtuple" as tag, cls, names, keys):
            return {tag: cls, "fields": dict(zip(names, each((f".{n}" for n in names), keys), strict=True))}
        case (tag, keys) if tag == "list" or tag in SEQUENCES:
            items = each((f"[{i}]" for i in range(len(keys))), keys)
            return items if tag == "list" else {tag: items}
        case (tag, names, keys) if tag in MAPPINGS:
            names = [to_node(name) for name in names]
            items = each((f".{name}" if isinstance(name, str) else f"[{name}]" for name in names), keys)
            pairs = [[name, item] for name, item in zip(names, items, strict=True)]
            return {tag: dict(pairs) if all(isinstance(name, str) for name in names) else pairs}
    return {key[0]: key[1]}


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)
