"""Plain fields as arguments, and back. With no schema for them, a value has the type that it is written in."""

import math
import re
from contextlib import suppress

from optrace.formats.prototxt import syntax
from optrace.formats.prototxt.syntax import Message, Run
from optrace.model.errors import Unsupported
from optrace.model.nodes import MAPPINGS, format_node, mapping_items, tag_of
from optrace.model.record import Node

_BOOLEANS = {"true": True, "True": True, "t": True, "false": False, "False": False, "f": False}


def read_field(message: Message, name: str) -> Node:
    """A list if the field repeats or is in brackets."""
    if all(isinstance(entry, Run) for entry in message.fields[name]):
        items = message.all(name, _plain)
    else:
        items = [{"dict": read_block(block)} if block.fields else None for block in message.blocks(name)]
    return items[0] if len(items) == 1 and name not in message.bracketed else items


def read_block(message: Message) -> dict[str, Node]:
    return {name: read_field(message, name) for name in message.fields}


def _plain(word: str) -> Node:
    if word[0] in "\"'":
        return syntax.string(word)
    with suppress(ValueError):
        return syntax.integer(word)
    try:
        number = syntax.real(word)
    except ValueError:
        if word.isidentifier():
            return _BOOLEANS.get(word, word)
        raise
    return number if math.isfinite(number) else {"float": str(number)}


def is_name(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isidentifier()


def write_field(name: str, node: Node) -> list[str]:
    """Raises `Unsupported` for what a field cannot hold."""
    if not is_name(name):
        raise Unsupported(f"{name!r} cannot name a field")
    tag = tag_of(node)
    if node is None or (tag in MAPPINGS and node[tag]):
        items = mapping_items(node[tag]) if tag else []
        return syntax.block(name, [line for key, item in items for line in write_field(key, item)])
    if not isinstance(node, list) and tag != "tuple":
        return [f"{name}: {_word(node)}"]
    items = node[tag] if tag else node
    if len(items) > 1 and all(item is None or tag_of(item) in MAPPINGS for item in items):
        return [line for item in items for line in write_field(name, item)]
    words = [_word(item) for item in items]
    return [f"{name}: {word}" for word in words] if len(words) > 1 else [f"{name}: [{''.join(words)}]"]


def _word(node: Node) -> str:
    match node:
        case bool():
            return str(node).lower()
        case int() | float():
            return repr(node)
        case str():
            is_enum = re.fullmatch("[A-Z][A-Z0-9_]*", node) and _plain(node) == node
            return node if is_enum else syntax.quoted(node)
        case {"float": "nan" | "inf" | "-inf" as word}:
            return str(word)
        case {"type": "numpy.scalar", "value": [_, value]}:
            return _word(value)
    raise Unsupported(f"a field cannot hold {format_node(node)[:80]}")
