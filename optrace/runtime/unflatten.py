"""Rebuilding the Python values of a call's arguments from their JSON in a case file.

A *node* is one value in that JSON. Unless it is a plain value or a list, it has a tag that says what it is, as in
`{"tuple": [1, 2]}`. The file may come from a stranger, so no constructor runs and nothing is imported. If a value
cannot be rebuilt, `Unsupported` is raised, which makes replay skip the case.

The *implementation* is the user's code on which the case is replayed. A *layer* is a part of a model, such as an
`nn.Module`. An *adapter* is optrace's plugin for one framework.
"""

import enum
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from optrace.model.errors import Unsupported
from optrace.model.nodes import WITHHELD_CREDENTIAL, WITHHELD_TEXT, mapping_items, tag_of
from optrace.model.protocols import PlainValues
from optrace.model.record import JsonNode
from optrace.runtime import adapters, stack
from optrace.runtime.flatten import PARTIAL_TYPE
from optrace.runtime.names import find_by_name
from optrace.runtime.objects.classes import check_is_safe_to_call, find_class, find_class_in_same_file, make_instance
from optrace.runtime.objects.namespaces import make_namespace
from optrace.runtime.types import registered_types


class UnrecordedAttribute:
    """A placeholder for an attribute that could not be recorded or rebuilt.

    An implementation never uses most such attributes, so the case is skipped only if it uses the placeholder.
    """

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _skip_case(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(self._reason)

    __getattr__ = __call__ = __getitem__ = __iter__ = __len__ = __bool__ = __eq__ = __float__ = _skip_case
    __enter__ = __exit__ = __index__ = __contains__ = __array__ = __format__ = __str__ = _skip_case
    __add__ = __radd__ = __mod__ = __lt__ = __gt__ = __hash__ = __fspath__ = _skip_case

    @classmethod
    def __torch_function__(cls, _function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """Skip the case if a PyTorch function gets a placeholder. PyTorch would otherwise raise a `TypeError`."""
        values = [*args, *(kwargs or {}).values()]
        reasons = (value._reason for value in values if isinstance(value, UnrecordedAttribute))
        raise Unsupported(next(reasons, "an attribute was not recorded"))


@dataclass(slots=True)
class ArgumentBuilder:
    """A callable that takes a node, and returns the Python value that the node stands for."""

    tensors: Mapping[str, Any]  # the tensors, which are already built, by their names in the case
    modules: Sequence[ModuleType] = ()  # the user's modules, in which classes and functions are looked up
    framework: str | None = None  # if set, dtypes and devices are made for this framework, and not the recorded one
    device: str | None = None  # the device to use in place of any recorded one
    # Whether a value that cannot be rebuilt becomes an `UnrecordedAttribute`. If not, `Unsupported` is raised.
    allows_placeholders: bool = False
    # Whether the value lies among a layer's attributes. Stricter rules then apply, because a layer such as `Sequential`
    # calls whatever it holds.
    is_inside_layer: bool = False

    def __call__(self, node: JsonNode) -> Any:
        if isinstance(node, list):
            return [self(item) for item in node]
        tag = tag_of(node)
        if tag is None:
            return node
        try:
            return self._build_tagged(tag, node)
        except Unsupported as error:
            if self.allows_placeholders:
                return UnrecordedAttribute(str(error))
            raise

    def _build_tagged(self, tag: str, node: JsonNode) -> Any:
        value = node[tag]
        match tag:
            case "tensor":
                return self.tensors[value]
            case "dict" | "ordered_dict":
                # A key must not become a placeholder: a look-up would just fail to find it, and the case would go on.
                build_key = replace(self, allows_placeholders=False)
                items = ((build_key(key), self(item)) for key, item in mapping_items(value))
                return dict(items) if tag == "dict" else OrderedDict(items)
            case "name":
                return self._find_named_value(value)
            case "enum":
                return _enum_member(self._find_class(value, enum.Enum), node["member"])
            case "namedtuple":
                return _make_named_tuple(self._find_class(value, tuple), self(list(node["fields"].values())))
            case "object":
                return self._build_object(value, node["fields"])
            case "type":
                return self._build_custom_type(value, node["value"])
            case "unknown":
                raise Unsupported(f"a {value} was not recorded; optrace.register_type can teach it")
            # Recording left this text out because it may be private.
            case "omitted" if value in (WITHHELD_CREDENTIAL, WITHHELD_TEXT):
                raise Unsupported(f"the call needs a {value}; optrace.Arg(real=True) keeps it")
            case "omitted":  # This is a number or a string that a call returned, in a case without values.
                raise Unsupported(f"the value of a returned {value} was not kept")
        return _CONVERTERS[tag](self(value))

    def _find_class(self, name: str, base: type) -> Any:
        cls = find_by_name(name, self.modules)
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise Unsupported(f"{name} is not the kind of class that the case takes it for")
        return cls

    def _find_named_value(self, name: str) -> Any:
        """Return the class or function with the name `module:qualname`.

        It is found only if it belongs to the user's modules, or is known to be safe to use.
        """
        value = find_by_name(name, self.modules)
        if self.is_inside_layer and isinstance(value, type) and value.__module__ != "builtins":
            raise Unsupported(f"a layer has the class {name} as an attribute, and a case may not run a constructor")
        return value

    def _build_attributes(self, fields: Mapping[str, JsonNode]) -> dict[str, Any]:
        build_or_make_placeholder = replace(self, allows_placeholders=True)
        return {name: build_or_make_placeholder(item) for name, item in fields.items()}

    def _build_object(self, class_name: str, fields: Mapping[str, JsonNode]) -> Any:
        """Return an instance of the class with these attributes, or a namespace if the class cannot be found."""
        attributes = self._build_attributes(fields)
        try:
            cls = find_class(class_name, self.modules, fields)
            if self.is_inside_layer:
                check_is_safe_to_call(cls, self.modules)
        except Unsupported as error:
            return make_namespace(class_name, attributes, str(error), is_replayed_layer=False)
        if not self.is_inside_layer:
            # An attribute may be a class that the user's modules lack. Look for it in the file of the object's class.
            for name, item in fields.items():
                if isinstance(attributes[name], UnrecordedAttribute) and tag_of(item) == "name":
                    attributes[name] = find_class_in_same_file(item["name"], cls) or attributes[name]
        return make_instance(cls, attributes)

    def _build_layer(self, adapter: PlainValues, node: JsonNode) -> Any:
        """Return a layer of a model. Its node is a dict of its attributes, and of its class under the key "class"."""
        fields = dict(mapping_items(node["dict"]))
        class_name = fields.pop("class")["name"]
        attributes = replace(self, is_inside_layer=True)._build_attributes(fields)
        try:
            cls = find_class(class_name, self.modules, fields)
        except Unsupported as error:
            # Placeholders are allowed only among an object's attributes, so any other layer is the replayed one.
            return make_namespace(class_name, attributes, str(error), is_replayed_layer=not self.allows_placeholders)
        # An op is running only if the case is replayed inside the user's program, as `optrace watch` does.
        if stack.innermost_running_op() is not None:
            attributes |= _hooks_as_placeholders(attributes, cls)
        return adapter.unpack("module", {**attributes, "class": cls})

    def _build_custom_type(self, name: str, node: JsonNode) -> Any:
        """Return a value of a type that the user registered, or of a framework's type such as `torch.dtype`."""
        if name == PARTIAL_TYPE:
            function, args, keywords = replace(self, allows_placeholders=False)(node)
            return partial(function, *args, **keywords)
        # The adapter of a kernel language, such as Triton, registers types such as "triton.dtype" as it loads.
        adapters.load_kernel_language(name.partition(".")[0])
        # The latest registration of a name wins.
        for registered_type in reversed(registered_types.values()):
            if registered_type.name == name:
                return registered_type.unflatten(self(node))
        framework, _, kind = name.partition(".")
        if framework not in adapters.supported_frameworks():
            raise Unsupported(f"the implementation's module does not call optrace.register_type for {name}")
        return self._build_framework_value(framework, kind, node)

    def _build_framework_value(self, framework: str, kind: str, node: JsonNode) -> Any:
        """Return a framework's value other than a tensor, such as a dtype or a device. Its adapter rebuilds it."""
        if kind in ("dtype", "device") and self.framework:
            framework = self.framework
        if kind == "device" and self.device:
            node = self.device
        adapter = adapters.adapter_with_plain_values(framework)
        if adapter is None:
            raise Unsupported(f"the adapter for {framework} cannot make a {kind}")
        return self._build_layer(adapter, node) if kind == "module" else adapter.unpack(kind, self(node))


# For each of the simple tags, the function that turns the node's rebuilt content into the value.
_CONVERTERS: dict[str, Any] = {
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
    "context": lambda _: None,  # an argument such as a stream, which each implementation supplies itself
}


def _hooks_as_placeholders(attributes: Mapping[str, Any], cls: type) -> dict[str, Any]:
    """Return a layer's dicts of hooks, such as `_forward_hooks`, with a placeholder in place of each hook.

    The program has run each hook once for this call already, and would notice a second run.
    """
    placeholder = UnrecordedAttribute(f"a {cls.__name__} has a hook of the program's, which must not run twice")
    tables = {name: table for name, table in attributes.items() if name.endswith("_hooks") and isinstance(table, dict)}
    return {name: OrderedDict.fromkeys(table, placeholder) for name, table in tables.items()}


def _enum_member(cls: Any, member: str | int) -> Any:
    if isinstance(member, int) and issubclass(cls, enum.Flag):
        return cls(member)  # this only looks the flags up; a combination of flags has a number, but no name
    if member not in cls.__members__:
        raise Unsupported(f"{cls.__name__} has no member {member}")
    return cls[member]


def _make_named_tuple(cls: Any, items: list[Any]) -> Any:
    is_struct_sequence = hasattr(cls, "n_sequence_fields")  # C's named tuples, such as PyTorch's results
    return cls(items) if is_struct_sequence else tuple.__new__(cls, items)
