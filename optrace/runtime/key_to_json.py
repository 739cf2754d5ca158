"""Turning the cache key of an argument into the JSON that a case file has for that argument.

A cache key is a hashable form of the argument, with everything but the values of its tensors. `None`, an integer and a
string are their own keys. A tensor's key is a tuple that starts with its class. Any other key is a tuple that starts
with a tag, such as `("bool", True)` or `("list", (1, 2))`. A *node* is one value in the resulting JSON.
"""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

from optrace.model.nodes import DICT_TAGS, SEQUENCE_TAGS, path_suffix_for_key
from optrace.model.record import JsonNode
from optrace.runtime.flatten import CacheKey

NameTensor: TypeAlias = Callable[[str], object]  # takes a tensor's path among the arguments, and returns its name


def to_node(key: CacheKey, path: str = "", name_tensor: NameTensor = str) -> JsonNode:
    """Return a key as JSON.

    `path` is the argument's name. `name_tensor` is called for each tensor, in order, with a path such as `x[0].weight`.
    It returns the name by which the JSON refers to that tensor.
    """
    if type(key) is not tuple:
        return _simple_value_node(key)
    match key:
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


def _container_node(key: CacheKey, path: str, name_tensor: NameTensor) -> JsonNode:
    """Return the node of a container. A key that is only a tag and a value becomes `{tag: value}`."""
    match key:
        # This is a value of a registered type or of a framework's type, which was turned into simpler values.
        case ("type", kind, (content_key,)):
            return {"type": kind, "value": to_node(content_key, path, name_tensor)}
        case ("object" | "namedtuple" as tag, class_name, names, item_keys):
            fields = zip(names, item_keys, strict=True)
            nodes = {name: to_node(item, f"{path}.{name}", name_tensor) for name, item in fields}
            return {tag: class_name, "fields": nodes}
        case (tag, item_keys) if tag == "list" or tag in SEQUENCE_TAGS:
            items = [to_node(item, f"{path}[{index}]", name_tensor) for index, item in enumerate(item_keys)]
            return items if tag == "list" else {tag: items}
        case (tag, name_keys, item_keys) if tag in DICT_TAGS:
            return {tag: _mapping_content(name_keys, item_keys, path, name_tensor)}
    tag, value = key
    return {tag: value}


def _mapping_content(
    name_keys: Iterable[CacheKey], item_keys: Iterable[CacheKey], path: str, name_tensor: NameTensor
) -> JsonNode:
    """Return a mapping as a JSON object if all its keys are strings, and else as a list of pairs."""
    pairs = []
    for name_key, item_key in zip(name_keys, item_keys, strict=True):
        name = to_node(name_key)
        pairs.append([name, to_node(item_key, path + path_suffix_for_key(name), name_tensor)])
    return dict(pairs) if all(isinstance(name, str) for name, _ in pairs) else pairs


def _simple_value_node(value: int | str | None) -> JsonNode:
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
