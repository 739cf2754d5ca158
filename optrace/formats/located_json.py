"""A JSON file, parsed so that an error can name the line of the object or key."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from optrace.model.errors import CaseError, UsageError, did_you_mean
from optrace.model.record import Record
from optrace.store.case_file import encode_json
from optrace.store.text_errors import explain_json_error

# The line of each key of one object. The key None stands for the object's opening brace.
_LineByKey: TypeAlias = dict[str | None, int]

# A string, which is a key if a colon follows it; or a brace; or the end of a line.
_TOKEN = re.compile(r'"(?P<string>(?:[^"\\]|\\.)*)"(?P<colon>\s*:)?|[{}\n]')
_REQUIRED: Any = object()  # as a `default`, it means that the field must be given


def reject_repeated_keys(text: bytes, record: Record, path: Path) -> None:
    """Raise `CaseError` if an object in the text of a case repeats a key.

    `record` is what msgspec has parsed from `text`. Of a repeated key, msgspec silently keeps only the last value.
    """
    # Each key has a colon. So no key was lost if the record, encoded again, has as many colons as the text. This quick
    # test saves most cases from the slow parser below.
    if _count_colons(encode_json(record)) != _count_colons(text):
        LocatedDocument(text, path)  # This raises if a key is repeated.


def _count_colons(text: bytes) -> int:
    # This is three times as fast as `text.count` if the text has long strings of hex digits, as cases do.
    return len(text) - len(text.replace(b":", b""))


class LocatedDocument:
    """A parsed JSON file. `root` is its value, with a `LocatedObject` for each object. A repeated key is an error.

    The parser is `json`, because scripts often write `NaN` and `Infinity` without quotes, which msgspec refuses.
    """

    def __init__(self, text: bytes, path: Path) -> None:
        self.path = path
        self._object_count = 0
        try:
            self._text = text.decode()
            self.root = json.loads(self._text, object_pairs_hook=self._make_object)
        except (ValueError, RecursionError) as error:
            raise CaseError(explain_json_error(error, text, path)) from error

    def _make_object(self, pairs: list[tuple[str, Any]]) -> "LocatedObject":
        """Make the object whose closing brace the parser has just read. Raises `CaseError` if a key repeats."""
        new_object = LocatedObject(pairs)
        new_object.document = self
        new_object.closing_order = self._object_count
        self._object_count += 1
        if len(new_object) < len(pairs):
            [(repeated_key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise new_object.error_at(repeated_key, f"{repeated_key!r} is given twice")
        return new_object

    @cached_property
    def lines_of_objects(self) -> list[_LineByKey]:
        """The lines of each object's keys, with the objects in the order in which they close."""
        line = 1
        open_objects: list[_LineByKey] = []
        closed_objects: list[_LineByKey] = []
        for token in _TOKEN.finditer(self._text):
            text = token.group()
            if text == "{":
                open_objects.append({None: line})
            elif text == "}" and open_objects:
                closed_objects.append(open_objects.pop())
            elif token["colon"] and open_objects:
                open_objects[-1][token["string"]] = line
            line += text.count("\n")
        return closed_objects


class LocatedObject(dict[str, Any]):
    """A JSON object that reads its fields with checks, and makes errors that name their file and line."""

    document: LocatedDocument
    closing_order: int  # how many objects of the document close before this one

    def error_at(self, key: str | None, cause: object) -> CaseError:
        """Return an error at the line of `key`, or at the start of this object if it has no such key."""
        line_by_key = self.document.lines_of_objects[self.closing_order]
        line = line_by_key.get(key, line_by_key[None])
        return CaseError(f"{self.document.path}:{line}: {cause}")

    @contextmanager
    def locate_errors(self, key: str | None) -> Iterator[None]:
        """Turn an error about a bad value, raised in the `with` block, into a `CaseError` at the line of `key`.

        If `key` is None, the error names the line at which this object starts.
        """
        try:
            yield
        except msgspec.ValidationError as error:
            raise self.error_at(key, f"{key}: {error}") from error
        except (UsageError, UnicodeError) as error:
            raise self.error_at(key, error) from error

    def field(self, key: str, value_type: Any, default: Any = _REQUIRED) -> Any:
        """Return the value of `key`, converted to `value_type`, or `default` if the value is not given.

        `""` and `null` count as not given. A number may be written in quotes.
        """
        if self.get(key) in ("", None):
            if default is _REQUIRED:
                raise self.error_at(key, f"{key!r} is missing{did_you_mean(key, self.keys() - {key})}")
            return default
        with self.locate_errors(key):
            return msgspec.convert(self[key], value_type, strict=False)

    def child(self, key: str) -> "LocatedObject":
        """Return the object under `key`. If none is given, return an empty one whose errors point at this object."""
        if self.field(key, dict, None) is not None:
            child: LocatedObject = self[key]
            return child
        empty = LocatedObject()
        empty.document = self.document
        empty.closing_order = self.closing_order
        return empty

    def children(self, key: str, required: bool = True) -> list["LocatedObject"]:
        """Return the list of objects under `key`."""
        # `field` is called only to check the type. It returns plain dicts, which know no line numbers.
        copies = self.field(key, list[dict[str, Any]], _REQUIRED if required else None)
        return self[key] if copies else []
