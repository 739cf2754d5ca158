"""Writing the fields of a prototxt so that the official parser accepts the file.

A *prototxt* is a test case of Cambricon's mlu-ops library, and the *official parser* is that library's parser. It
rejects a whole file if one field is not in its schema, has a value of the wrong type, or is required and missing. So a
field or a block that it would reject is written as a *private comment*. The official parser skips such a line, and
optrace reads it like an ordinary line. `official_fields.toml` lists what the schema has.

A *block* is a name and its fields in braces. A *node* is a value in the JSON form in which a case stores arguments.
The imported functions `field_lines` and `block_lines` write any field or block, without looking at the schema.
"""

from collections.abc import Callable
from importlib.resources import files

import msgspec

from optrace.formats.prototxt.literals import parse_boolean, parse_float, parse_integer, quote
from optrace.formats.prototxt.params import field_lines, format_literal, repeated_items
from optrace.formats.prototxt.syntax import PRIVATE_COMMENT, block_lines
from optrace.model.errors import Unsupported
from optrace.model.nodes import tag_of
from optrace.model.record import JsonNode

TOP_LEVEL = "top_level"  # stands for the file itself where the name of a block is expected

_INTEGER_RANGES = {"int32": range(-(2**31), 2**31), "int64": range(-(2**63), 2**63)}
_PARSERS: dict[str, Callable[[str], object]] = {"float": parse_float, "bool": parse_boolean}


class _OfficialBlock(msgspec.Struct):
    """The fields that the schema has for one kind of block."""

    types: dict[str, list[str]] = {}  # the names of the fields of each type
    required: list[str] = []
    repeated: list[str] = []

    def type_of(self, field: str) -> str | None:
        return next((type_name for type_name, fields in self.types.items() if field in fields), None)


class _OfficialSchema(msgspec.Struct):
    """The content of `official_fields.toml`."""

    enums: dict[str, list[str]]  # the names of each enum's members
    enum_numbers: dict[str, list[int]]  # the numbers of the members, for each enum that does not count 0, 1, 2, ...
    blocks: dict[str, _OfficialBlock]


_SCHEMA = msgspec.toml.decode(files(__package__).joinpath("official_fields.toml").read_bytes(), type=_OfficialSchema)


class OfficialWriter:
    """Writes blocks and fields. `add_note` is called with a message for the user whenever one becomes a comment."""

    def __init__(self, add_note: Callable[[str], None]) -> None:
        self._add_note = add_note

    def accepted_block_lines(self, name: str, fields: dict[str, JsonNode]) -> list[str]:
        """Return the lines of a block at the top level of the file, in a form that the official parser accepts."""
        block = _SCHEMA.blocks.get(name)
        if block is None:
            reason = f"mlu-ops' schema has no {name}"
        elif missing := [field for field in block.required if not _is_accepted(block, field, fields.get(field))]:
            reason = f"mlu-ops' schema requires a valid {missing[0]} in {name}"
        else:
            return block_lines(name, self.accepted_field_lines(name, fields))
        body = [line for field, node in fields.items() for line in field_lines(field, node)]
        return self._as_private_comment(block_lines(name, body), reason)

    def accepted_field_lines(self, block_name: str, fields: dict[str, JsonNode]) -> list[str]:
        """Return the lines of these fields, in a form that the official parser accepts in the block `block_name`."""
        block = _SCHEMA.blocks[block_name]
        lines = []
        for name, node in fields.items():
            if block_name == TOP_LEVEL and name in _SCHEMA.blocks and _is_dict_of_fields(node):
                lines += self.accepted_block_lines(name, node["dict"])
            elif not _is_accepted(block, name, node):
                lines += self._as_private_comment(field_lines(name, node), f"mlu-ops' schema has no such {name}")
            elif block.type_of(name) == "string":
                # `field_lines` would write a string in capitals without quotes, like a member of an enum.
                lines.append(f"{name}: {quote(node)}")
            else:
                lines += field_lines(name, node)
        return lines

    def _as_private_comment(self, lines: list[str], reason: str) -> list[str]:
        self._add_note(f"{reason}, so it is written as a comment that only optrace reads")
        return [f"{PRIVATE_COMMENT} {line}" for text in lines for line in text.split("\n")]


def _is_dict_of_fields(node: JsonNode) -> bool:
    """Return whether the node is a dict with string keys, which is stored as `{"dict": {...}}`."""
    return tag_of(node) == "dict" and isinstance(node["dict"], dict)


def _is_accepted(block: _OfficialBlock, field: str, node: JsonNode) -> bool:
    """Return whether the official parser accepts this value for a field of the block."""
    type_name = block.type_of(field)
    if type_name is None:
        return False
    # A list or a tuple is written as a repeated field. For any other value, `items` is None.
    items = repeated_items(node)
    if items is None:
        return _has_type(node, type_name)
    return field in block.repeated and all(_has_type(item, type_name) for item in items)


def _has_type(node: JsonNode, type_name: str) -> bool:
    """Return whether a single value is written as a valid literal of one of the schema's types."""
    if type_name == "string":
        return isinstance(node, str)
    try:
        literal = format_literal(node)
        if type_name in _SCHEMA.enums:
            return _is_enum_member(literal, type_name)
        if type_name in _INTEGER_RANGES:
            return parse_integer(literal) in _INTEGER_RANGES[type_name]
        _PARSERS[type_name](literal)
    except (Unsupported, ValueError):
        return False
    # optrace's parsers accept some words, such as TRUE, that the official parser rejects.
    return not isinstance(node, str)


def _is_enum_member(literal: str, enum_name: str) -> bool:
    names = _SCHEMA.enums[enum_name]
    numbers = _SCHEMA.enum_numbers.get(enum_name, range(len(names)))
    return literal in names or literal in map(str, numbers)


def check_fits_int32(number: int, description: str) -> None:
    """Raise `Unsupported` if a number is too large for a field that the schema makes an int32."""
    if number not in _INTEGER_RANGES["int32"]:
        raise Unsupported(f"the format has 32 bits for {description}, and {number} needs more")
