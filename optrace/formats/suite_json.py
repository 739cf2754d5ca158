"""JSON whose objects know where they stand in their file, so that a complaint can name the line."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from optrace.model.errors import CaseError, UsageError, did_you_mean
from optrace.store.case_file import explain_json_error

_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?|[{}\n]')
_REQUIRED: Any = object()


class Document:
    """The standard library parses it, since the scripts that write suites leave bare `NaN` and `Infinity` in them."""

    def __init__(self, text: bytes, path: Path) -> None:
        self.path = path
        self._objects = 0
        try:
            self._text = text.decode()
            self.root = json.loads(self._text, object_pairs_hook=self._object)
        except json.JSONDecodeError as error:
            raise CaseError(f"{path}:{error.lineno}: this is not JSON: {error.msg} (column {error.colno})") from error
        except UnicodeDecodeError as error:
            line = text.count(b"\n", 0, error.start) + 1
            raise CaseError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from error
        except (ValueError, RecursionError) as error:
            raise CaseError(explain_json_error(error, text, path)) from error

    def _object(self, pairs: list[tuple[str, Any]]) -> "Object":
        made = Object(pairs)
        made.document, made.number = self, self._objects
        self._objects += 1
        if len(made) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise made.error(key, f"{key!r} is given twice")
        return made

    @cached_property
    def lines(self) -> list[dict[str | None, int]]:
        """For each object, in the order in which they end: the line of its brace (`None`) and of each key."""
        line, begun, ended = 1, list[dict[str | None, int]](), []
        for token in _TOKEN.finditer(self._text):
            if token[0] == "{":
                begun.append({None: line})
            elif token[0] == "}" and begun:
                ended.append(begun.pop())
            elif token[2] and begun:
                begun[-1][token[1][1:-1]] = line
            line += token[0].count("\n")
        return ended


class Object(dict[str, Any]):
    document: Document
    number: int

    def error(self, key: str | None, cause: object) -> CaseError:
        lines = self.document.lines[self.number]
        return CaseError(f"{self.document.path}:{lines.get(key, lines[None])}: {cause}")

    @contextmanager
    def blamed(self, key: str | None) -> Iterator[None]:
        try:
            yield
        except msgspec.ValidationError as error:
            raise self.error(key, f"{key}: {error}") from error
        except (UsageError, UnicodeError) as error:
            raise self.error(key, error) from error

    def field(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """The value as a `kind`. `""` and `null` mean that it is not given, and a number may be quoted."""
        if self.get(key) in ("", None):
            if default is _REQUIRED:
                raise self.error(key, f"{key!r} is missing{did_you_mean(key, self.keys() - {key})}")
            return default
        with self.blamed(key):
            return msgspec.convert(self[key], kind, strict=False)

    def object(self, key: str) -> "Object":
        """The object under this key, or an empty one."""
        if self.field(key, dict, None) is not None:
            found: Object = self[key]
            return found
        empty = Object()
        empty.document, empty.number = self.document, self.number
        return empty

    def objects(self, key: str, required: bool = True) -> list["Object"]:
        return self[key] if self.field(key, list[dict[str, Any]], _REQUIRED if required else None) else []
