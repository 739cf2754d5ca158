"""The structure of protobuf's text format, parsed and written without a schema.

A *block* is a name and its fields in braces, such as `shape { dims: 3 }`. The whole file is a block too. A *field* has
blocks or *literals* (single values, such as `3` or `"x"`), and may be repeated.

A file is nearly all literals. So consecutive literals of one field are matched in one step, and are kept as a *span* of
the text until their values are wanted. protobuf's own tokenizer would take ten times as long.
"""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeVar

from optrace.formats.prototxt.literals import QUOTED_PATTERN
from optrace.model.errors import did_you_mean

T = TypeVar("T")

# This prefix hides optrace's own fields from other parsers. They take a line that starts with it for a comment. This
# parser skips only the prefix, and reads the rest.
PRIVATE_COMMENT = "#optrace:"

_MAX_DEPTH = 32
_CLOSING_BRACKETS = {b"{": b"}", b"<": b">"}


def _compile(template: str) -> re.Pattern[bytes]:
    """Compile a pattern for bytes. Spaces in the template are ignored."""
    return re.compile(template.encode(), re.VERBOSE)


# `*+` and `++` are `*` and `+` without backtracking, which keeps the time for matching linear.
_BLANK = rf"\s*+ (?: (?> {re.escape(PRIVATE_COMMENT)} | \#[^\r\n]*+ ) \s*+ )*"  # white space and comments
_NAME = r"[A-Za-z_]\w*+"
_LITERAL = rf"(?: [\w.+-]++ | (?: (?:{QUOTED_PATTERN}) \s*+ )+ )"
_FIELD_END = rf"{_BLANK} (?: [,;] {_BLANK} )?"
# A word before a colon is the name of the next field, and not this field's literal.
_COLON_AND_LITERAL = rf"{_BLANK} : {_BLANK} {_LITERAL} (?! {_BLANK} : ) {_FIELD_END}"
# This quantifier limits the literals in a span, so that matching and converting it takes little memory.
_LIMITED_REPETITION = "{0,4095}"

_BLANK_PATTERN = _compile(_BLANK)
_FIELD_END_PATTERN = _compile(_FIELD_END)
_FIELD_START_PATTERN = _compile(rf"(?P<name>{_NAME}) {_BLANK} (?P<colon>:?) {_BLANK}")
# This matches a span such as `dims: 1 dims: 2`.
_REPEATED_FIELD_PATTERN = _compile(
    rf"(?P<name>{_NAME}) {_COLON_AND_LITERAL} (?: (?P=name) {_COLON_AND_LITERAL} ){_LIMITED_REPETITION}"
)
# This matches a span such as the `1, 2` of `dims: [1, 2]`.
_LIST_ITEMS_PATTERN = _compile(rf"{_LITERAL} {_BLANK} (?: , {_BLANK} {_LITERAL} {_BLANK} ){_LIMITED_REPETITION}")
# This matches one literal in a span of either kind.
_SPAN_ITEM_PATTERN = _compile(rf"(?: {_NAME} {_BLANK} : {_BLANK} )? ({_LITERAL}) {_FIELD_END}")


class PrototxtError(Exception):
    """A mistake in the text of a file. `position` is the byte at which it lies."""

    def __init__(self, position: int, cause: object) -> None:
        super().__init__(str(cause))
        self.position = position


class LiteralSpan(NamedTuple):
    """Consecutive literals of one field, as the range `start:end` of the file's text."""

    text: bytes
    start: int
    end: int

    def literals(self) -> list[bytes]:
        return _SPAN_ITEM_PATTERN.findall(self.text, self.start, self.end)

    def values(self, field_name: str, parse: Callable[[str], T]) -> Iterator[T]:
        """Yield `parse(literal)` for each literal. A `ValueError` becomes a `PrototxtError` at that literal."""
        for index, literal in enumerate(self.literals()):
            try:
                yield parse(literal.decode())
            except ValueError as error:
                raise PrototxtError(self._position_of(index), f"{field_name}: {str(error)[:300]}") from error

    def _position_of(self, index: int) -> int:
        matches = _SPAN_ITEM_PATTERN.finditer(self.text, self.start, self.end)
        return next(islice(matches, index, None)).start()


@dataclass
class TextBlock:
    """A parsed block. Its methods read a field by name, and raise `PrototxtError` if the field has the wrong form."""

    name: str
    start: int  # the position of the block in the file, in bytes
    fields: dict[str, list["TextBlock | LiteralSpan"]] = field(default_factory=dict)
    bracketed: set[str] = field(default_factory=set)  # the names of the fields that are written as `[1, 2]`

    def __contains__(self, name: str) -> bool:
        return bool(self.fields.get(name))

    def error(self, cause: object, name: str = "") -> PrototxtError:
        """Return an error at the field `name`, or at the start of the block if it has no such field."""
        position = self.fields[name][-1].start if name in self else self.start
        return PrototxtError(position, cause)

    def reject_unknown_fields(self, known: Collection[str]) -> None:
        for name in self.fields:
            if name not in known:
                raise self.error(f"{self.name} has no field {name}{did_you_mean(name.lower(), known)}", name)

    def require_fields(self, *names: str) -> None:
        for name in names:
            if name not in self:
                raise self.error(f"{self.name} has no {name}")

    def spans(self, name: str) -> list[LiteralSpan]:
        return self._entries(name, LiteralSpan, "a value, not a block")

    def values(self, name: str, parse: Callable[[str], T]) -> list[T]:
        """Return `parse(literal)` for each literal of a repeated field."""
        return [value for span in self.spans(name) for value in span.values(name, parse)]

    def value(self, name: str, parse: Callable[[str], T], default: T) -> T:
        """Return `parse(literal)` for the only literal of a field, or `default` if the field is absent."""
        return self._at_most_one(name, self.values(name, parse), default)

    def children(self, name: str) -> list["TextBlock"]:
        """Return all the blocks of a repeated field."""
        return self._entries(name, TextBlock, "a block in braces, not a value")

    def child(self, name: str) -> "TextBlock":
        """Return the only block of a field, or an empty block if there is none."""
        return self._at_most_one(name, self.children(name), TextBlock(name, self.start))

    def _at_most_one(self, name: str, items: list[T], default: T) -> T:
        if len(items) > 1:
            raise self.error(f"{self.name} has {name} more than once", name)
        return items[0] if items else default

    def _entries(self, name: str, entry_type: type[T], expected_form: str) -> list[T]:
        entries: list[T] = []
        for entry in self.fields.get(name, ()):
            if not isinstance(entry, entry_type):
                raise PrototxtError(entry.start, f"{name} takes {expected_form}")
            entries.append(entry)
        return entries


def parse_text(text: bytes) -> TextBlock:
    """Parse a whole file. Raises `PrototxtError` if it is not in the text format."""
    root = TextBlock("the case", 0)
    _TextParser(text).read_fields(root, closing_bracket=b"", depth=0)
    return root


class _TextParser:
    """Reads a text from start to end. After each step, its position is past any white space and comments."""

    def __init__(self, text: bytes) -> None:
        self._text = text
        self._position = 0
        self._consume(_BLANK_PATTERN)

    def read_fields(self, block: TextBlock, closing_bracket: bytes, depth: int) -> None:
        """Add fields to `block` up to `closing_bracket`, which is empty for the end of the file."""
        if depth > _MAX_DEPTH:
            raise block.error(f"blocks nest deeper than the limit of {_MAX_DEPTH}")
        while self._next_byte != closing_bracket:
            if not self._next_byte:
                raise block.error(f"the file ends before {block.name} is closed")
            if match := self._consume(_REPEATED_FIELD_PATTERN):
                span = LiteralSpan(self._text, *match.span())
                block.fields.setdefault(match["name"].decode(), []).append(span)
            else:
                self._read_block_or_list_field(block, depth)

    def _read_block_or_list_field(self, parent: TextBlock, depth: int) -> None:
        field_start = self._consume(_FIELD_START_PATTERN)
        if not field_start:
            raise self._error_expecting("a field's name")
        name = field_start["name"].decode()
        entries = parent.fields.setdefault(name, [])
        if self._next_byte in _CLOSING_BRACKETS:
            entries.append(self._read_block(name, field_start.start(), depth))
        elif self._consume_symbol(b"["):
            parent.bracketed.add(name)
            entries.extend(self._read_list(name, depth))
        else:
            missing = f"a value for {name}" if field_start["colon"] else f"':' after {name}"
            raise PrototxtError(field_start.start(), self._error_expecting(missing))
        self._consume(_FIELD_END_PATTERN)

    def _read_block(self, name: str, start: int, depth: int) -> TextBlock:
        block = TextBlock(name, start)
        opening_bracket = self._next_byte
        closing_bracket = _CLOSING_BRACKETS[opening_bracket]
        self._consume_symbol(opening_bracket)
        self.read_fields(block, closing_bracket, depth + 1)
        self._consume_symbol(closing_bracket)
        return block

    def _read_list(self, name: str, depth: int) -> Iterator[TextBlock | LiteralSpan]:
        """Yield the entries of a list whose `[` has been read."""
        while not self._consume_symbol(b"]"):
            if self._next_byte in _CLOSING_BRACKETS:
                yield self._read_block(name, self._position, depth)
            elif match := self._consume(_LIST_ITEMS_PATTERN):
                yield LiteralSpan(self._text, *match.span())
            else:
                raise self._error_expecting(f"a value for {name}")
            if not self._consume_symbol(b",") and self._next_byte != b"]":
                raise self._error_expecting("',' or ']'")

    @property
    def _next_byte(self) -> bytes:
        return self._text[self._position : self._position + 1]

    def _consume(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        """Move past `pattern` if it comes next, and return the match."""
        match = pattern.match(self._text, self._position)
        if match:
            self._position = match.end()
        return match

    def _consume_symbol(self, symbol: bytes) -> bool:
        """Move past `symbol` if it comes next, and return whether it did."""
        if self._next_byte != symbol:
            return False
        self._position += 1
        self._consume(_BLANK_PATTERN)
        return True

    def _error_expecting(self, expected: str) -> PrototxtError:
        next_lines = self._text[self._position : self._position + 30].decode(errors="replace").splitlines()
        next_text = repr(next_lines[0]) if next_lines else "the end of the file"
        return PrototxtError(self._position, f"expected {expected}, found {next_text}")


def block_lines(name: str, body: list[str]) -> list[str]:
    """Return the lines of a block with this body, indented. An item of `body` may be several lines."""
    indented = ["  " + item.replace("\n", "\n  ") for item in body]
    return [f"{name} {{", *indented, "}"]
