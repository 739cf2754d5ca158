"""Parsing and writing the literals of protobuf's text format: single values such as `3`, `-1.5f`, `true` or `"x"`.

Each parser raises `ValueError` for a literal of another kind. `UsageError` is a subclass of `ValueError`.
"""

import re

from google.protobuf import text_encoding, text_format

from optrace.model.errors import UsageError

# One string in double or single quotes, on one line, with backslash escapes. `*+` is `*` without backtracking.
QUOTED_PATTERN = r""""[^"\\\n]*+(?:\\.[^"\\\n]*+)*"|'[^'\\\n]*+(?:\\.[^'\\\n]*+)*'"""
QUOTES = "\"'"


def parse_string(literal: str) -> str:
    """Return the text of a quoted literal. Several quoted parts in a row are one string."""
    if literal[0] not in QUOTES:
        raise UsageError(f"write {literal} in quotes")
    parts = re.findall(QUOTED_PATTERN, literal)
    return b"".join(text_encoding.CUnescape(part[1:-1]) for part in parts).decode()


def parse_integer(literal: str) -> int:
    return int(text_format.ParseInteger(literal, is_signed=literal.startswith("-"), is_long=True))


def parse_float(literal: str) -> float:
    return float(text_format.ParseFloat(literal))


def parse_boolean(literal: str) -> bool:
    return bool(text_format.ParseBool(literal.lower()))


def quote(text: str) -> str:
    """Return the literal for a string, in ASCII."""
    return f'"{text_encoding.CEscape(text.encode(), as_utf8=False)}"'
