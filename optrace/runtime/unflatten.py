"""From a JSON tree back to live arguments. No constructor runs, and nothing is imported."""

import enum
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MemberDescriptorType, ModuleType
from typing import Any, NoReturn

from optrace.model.errors import Unsupported
from optrace.model.nodes import mapping_items, tag_of
from optrace.model.record import Node
from optrace.runtime import adapters
from optrace.runtime.names import find_by_name
from optrace.runtime.types import codecs


class Missing:
    """An attribute that could not be recorded. Many are never used, so only using one declines the case."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _decline(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(self._reason)

    __getattr__ = __call__ = __getitem__ = __iter__ = __len__ = __bool__ = __eq__ = __float__ = _decline
    __enter__ = __exit__ = __index__ = __contains__ = __array__ = __format__ = __str__ = _decline


@dataclass(frozen=True)
class ArgumentBuilder:
    tensors: Mapping[str, Any]
    modules: Sequence[ModuleType] = ()  # the user's, where classes are looked for
    framework: str | None = None  # whose dtypes and devices to make, if not the recorded one's
    device: str | None = None
    lenient: bool = False

    def __call__(self, node: Node) -> Any:
        if isinstance(node, list):
            return [self(item) for item in node]
        tag = tag_of(node)
        if tag is None:
            return node
        try:
            return self._tagged(tag, node[tag], node)
        except Unsupported as error:
            if self.lenient:
                return Missing(str(error))
            raise

    def _tagged(self, tag: str, value: Any, node: Node) -> Any:
        match tag:
            case "tensor":
                return self.tensors[value]
            case "dict" | "ordered_dict":
                items = ((self(key), self(item)) for key, item in mapping_items(value))
                return dict(items) if tag == "dict" else OrderedDict(items)
            case "name":
                return find_by_name(value, self.modules)
            case "enum":
                return _member(self._class(value, enum.Enum), node["member"])
            case "namedtuple":
                return _named_tuple(self._class(value, tuple), self(list(node["fields"].values())))
            case "object":
                return _instance(self._class(value, object), self._attributes(node["fields"]))
            case "type":
                return self._registered(value, node["value"])
            case "unknown":
                raise Unsupported(f"a {value} was not recorded; optrace.register_type can teach it")
            case "omitted":
                raise Unsupported(f"the value of a returned {value} was not kept")
        return _PLAIN[tag](self(value))

    def _class(self, name: str, base: type) -> Any:
        cls = find_by_name(name, self.modules)
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise Unsupported(f"{name} is not the kind of class that the case takes it for")
        return cls

    def _attributes(self, fields: Mapping[str, Node]) -> dict[str, Any]:
        lenient = replace(self, lenient=True)
        return {name: lenient(item) for name, item in fields.items()}

    def _registered(self, name: str, node: Node) -> Any:
        for codec in reversed(codecs.values()):
            if codec.name == name:
                return codec.unflatten(self(node))
        framework, _, kind = name.partition(".")
        if framework not in adapters.frameworks():
            raise Unsupported(f"the implementation's module does not call optrace.register_type for {name}")
        if kind in ("dtype", "device"):
            framework, node = self.framework or framework, (kind == "device" and self.device) or node
        unflatten = replace(self, lenient=True) if kind == "module" else self
        plain = adapters.plain_values(framework)
        if plain is None:
            raise Unsupported(f"the adapter for {framework} cannot make a {kind}")
        return plain.unpack(kind, unflatten(node))


_PLAIN: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "slice": lambda parts: slice(*parts),
    "range": lambda parts: range(*parts),
    "complex": lambda parts: complex(*parts),
    "float": float,
    "int": lambda text: int(text, 0),
    "bytes": bytes.fromhex,
    "text": lambda text: bytes.fromhex(text).decode(errors="surrogatepass"),
    "ellipsis": lambda _: ...,
    "context": lambda _: None,
}


def _member(cls: Any, member: str | int) -> Any:
    if isinstance(member, int) and issubclass(cls, enum.Flag):
        return cls(member)  # a look-up: flags combine, and only their number names them all
    if member not in cls.__members__:
        raise Unsupported(f"{cls.__name__} has no member {member}")
    return cls[member]


def _named_tuple(cls: Any, items: list[Any]) -> Any:
    is_struct_sequence = hasattr(cls, "n_sequence_fields")  # C's named tuples, such as PyTorch's results
    return cls(items) if is_struct_sequence else tuple.__new__(cls, items)


def _instance(cls: Any, fields: Mapping[str, Any]) -> Any:
    try:
        instance = object.__new__(cls)
    except TypeError as error:
        raise Unsupported(f"a {cls.__name__} is more than its attributes; use optrace.register_type") from error
    for name, value in fields.items():
        if isinstance(slot := getattr(cls, name, None), MemberDescriptorType):
            slot.__set__(instance, value)
        else:
            vars(instance)[name] = value
    return instance
