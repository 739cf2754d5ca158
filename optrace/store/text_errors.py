"""Making an error message, with the line and the cause, when the text of a file of test cases cannot be read."""

import re
from codecs import utf_8_decode
from json import JSONDecodeError
from pathlib import Path

import msgspec

from optrace.model.nodes import MAX_DEPTH
from optrace.store.versions import NEWEST_FORMAT

NOT_UTF8_CAUSE = "this is not UTF-8; save the file as UTF-8"

# Advice for common mistakes in JSON. Each key lists the texts with which the mistake can start.
_SYNTAX_MISTAKES = {
    ("//", "/*", "#"): "JSON has no comments",
    ("```",): "remove the Markdown code fence",
    ("NaN", "nan", "Inf", "inf"): 'write "nan", "inf" and "-inf" in quotes',
    ("True", "False", "None"): "write true, false and null",
    ("'", "\N{LEFT DOUBLE QUOTATION MARK}"): 'use plain double quotes (")',
    ("\N{NO-BREAK SPACE}",): "replace the no-break space by a plain one",
    ("<<<<<<<",): "resolve the merge conflict",
}


def explain_json_error(error: Exception, text: bytes, path: Path, position: int | None = None) -> str:
    """Return a message for JSON that could not be read. `position` is the byte at fault, if the caller knows it."""
    if isinstance(error, RecursionError):
        return f"{path}: nests deeper than the limit of {MAX_DEPTH}"
    if (bad_byte := first_byte_not_utf8(text)) is not None:
        return f"{path}:{line_of(text, bad_byte)}: {NOT_UTF8_CAUSE}"
    if (syntax_position := _position_of_syntax_error(error)) is not None:
        return f"{path}:{line_of(text, syntax_position)}: {_describe_syntax_error(error, text, syntax_position)}"
    if is_syntax_error(error):
        return f"{path}: the file is {'truncated' if text.strip() else 'empty'}"
    # A case states the version of its format. If that is too new, it is the real cause, whatever the error says.
    version = re.search(rb'"format"\s*:\s*(\d{1,9})', text)
    if version and int(version[1]) > NEWEST_FORMAT:
        return (
            f"{path}: format version {int(version[1])} is newer than this optrace's ({NEWEST_FORMAT}); upgrade optrace"
        )
    return f"{path}: {error}" if position is None else f"{path}:{line_of(text, position)}: {error}"


def first_byte_not_utf8(text: bytes) -> int | None:
    """Return the position of the first byte that is not UTF-8, if any. An incomplete last character does not count."""
    try:
        utf_8_decode(text, "strict", False)  # With False, the text may end in the middle of a character.
    except UnicodeDecodeError as error:
        return error.start
    return None


def _position_of_syntax_error(error: Exception) -> int | None:
    """Return the position in bytes of a syntax error from `json` or from msgspec. Return None if it has no position."""
    if isinstance(error, JSONDecodeError):
        return len(error.doc[: error.pos].encode())
    byte_note = re.search(r" \(byte (\d+)\)$", str(error))  # msgspec gives the position only in its message
    return int(byte_note[1]) if byte_note else None


def _describe_syntax_error(error: Exception, text: bytes, position: int) -> str:
    """Return the parser's message, and advice if the text at `position` is a common mistake."""
    if isinstance(error, JSONDecodeError):
        message = f"this is not JSON: {error.msg} (column {error.colno})"
    else:
        message = str(error).removesuffix(f" (byte {position})")
    for starts, advice in _SYNTAX_MISTAKES.items():
        if any(text.startswith(start.encode(), position) for start in starts):
            return f"{message}; {advice}"
    if text.startswith((b"}", b"]"), position) and text[:position].rstrip().endswith(b","):
        return f"{message}; remove the comma after the last item"
    return message


def line_of(text: bytes, position: int) -> int:
    """Return the number of the line that has the byte at `position`, counted from 1."""
    return text.count(b"\n", 0, position) + 1


def is_syntax_error(error: Exception) -> bool:
    """Return whether this is msgspec's error for invalid JSON, and not its error for JSON with the wrong fields."""
    return isinstance(error, msgspec.DecodeError) and not isinstance(error, msgspec.ValidationError)
