"""Converting an op's params (its arguments that are not tensors) between prototxt fields and nodes.

A prototxt is a file in protobuf's text format. A field has either *literals*, which are single values such as `3`, or
*blocks*, which are more fields in braces. A *node* is a value in the JSON form in which optrace stores arguments. If
JSON lacks the value's type, the node has a *tag* that names the type, as "tuple" does in `{"tuple": [1]}`.

optrace has no schema for params, so the way in which a value is written decides its type. A block is read as a dict,
and an empty block is read as None.
"""

import math
import re
from contextlib import suppress

from optrace.formats.prototxt.literals import QUOTES, parse_float, parse_integer, parse_string, quote
from optrace.formats.prototxt.syntax import LiteralSpan, TextBlock, block_lines
from optrace.model.errors import Unsupported
from optrace.model.nodes import DICT_TAGS, format_node, mapping_items, tag_of
from optrace.model.record import JsonNode

_BOOLEANS = {"true": True, "True": True, "t": True, "false": False, "False": False, "f": False}


def read_field(block: TextBlock, name: str) -> JsonNode:
    """Return the value of a field. It is a list if the field is repeated or is written in brackets."""
    # A `LiteralSpan` is a part of the file's text that has one or more literals.
    if all(isinstance(entry, LiteralSpan) for entry in block.fields[name]):
        items = block.values(name, _parse_literal)
    else:
        items = [{"dict": read_fields(child)} if child.fields else None for child in block.children(name)]
    is_single = len(items) == 1 and name not in block.bracketed
    return items[0] if is_single else items


def read_fields(block: TextBlock) -> dict[str, JsonNode]:
    return {name: read_field(block, name) for name in block.fields}


def _parse_literal(literal: str) -> JsonNode:
    """Parse a string, an integer, a float or a boolean. Any other name is an enum's member, and stays a string."""
    if literal[0] in QUOTES:
        return parse_string(literal)
    with suppress(ValueError):
        return parse_integer(literal)
    try:
        number = parse_float(literal)
    except ValueError:
        if literal.isidentifier():
            return _BOOLEANS.get(literal, literal)
        raise
    return number if math.isfinite(number) else {"float": str(number)}


def is_field_name(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isidentifier()


def field_lines(name: str, node: JsonNode) -> list[str]:
    """Return the lines of a field with this value. Raises `Unsupported` for a name or value that no field can have."""
    if not is_field_name(name):
        raise Unsupported(f"{name!r} cannot name a field")
    if node is None:
        return block_lines(name, [])
    tag = tag_of(node)
    # The tags are "dict" and "ordered_dict". An empty dict is refused below, since it would be read back as None.
    if tag in DICT_TAGS and node[tag]:
        body = [line for key, item in mapping_items(node[tag]) for line in field_lines(key, item)]
        return block_lines(name, body)
    if (items := repeated_items(node)) is not None:
        return _list_lines(name, items)
    return [f"{name}: {format_literal(node)}"]


def repeated_items(node: JsonNode) -> list[JsonNode] | None:
    """Return the items of a list or a tuple, which are written as a repeated field. None for any other value."""
    if tag_of(node) == "tuple":
        return list(node["tuple"])
    return node if isinstance(node, list) else None


def _list_lines(name: str, items: list[JsonNode]) -> list[str]:
    """Return the lines of a field that has a list. With fewer than two items, only brackets show that it is a list."""
    if not items:
        return [f"{name}: []"]
    if len(items) == 1:
        return [f"{name}: [{format_literal(items[0])}]"]
    if all(item is None or tag_of(item) in DICT_TAGS for item in items):
        return [line for item in items for line in field_lines(name, item)]
    return [f"{name}: {format_literal(item)}" for item in items]


def format_literal(node: JsonNode) -> str:
    """Return the text of a single value. Raises `Unsupported` if no literal can stand for it."""
    match node:
        case bool():
            return str(node).lower()
        case int() | float():
            return repr(node)
        case str():
            return node if _is_enum_member(node) else quote(node)
        case {"float": "nan" | "inf" | "-inf" as literal}:
            return str(literal)
        case {"type": "numpy.scalar", "value": [_dtype, value]}:
            return format_literal(value)
    raise Unsupported(f"a field cannot hold {format_node(node)[:80]}")


def _is_enum_member(text: str) -> bool:
    """Return whether a string can be written without quotes, like a member of an enum.

    It must be in capitals, and must be read back as the same string. `NAN`, for example, would be read as a float.
    """
    return re.fullmatch("[A-Z][A-Z0-9_]*", text) is not None and _parse_literal(text) == text
