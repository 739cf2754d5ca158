"""Protobuf's text format, without a schema.

A file is nearly all values, so a run of one repeated field is matched in one step, and stays a span of the text
until its numbers are wanted. protobuf's tokenizer would take ten times as long; its literals are used here.
"""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeVar

from google.protobuf import text_encoding, text_format

from optrace.model.errors import UsageError, did_you_mean

T = TypeVar("T")

MAX_DEPTH = 32

_GAP = rb"\s*+(?:#[^\r\n]*+\s*+)*"
_NAME = rb"[A-Za-z_]\w*+"
_QUOTED = rb""""[^"\\\n]*+(?:\\.[^"\\\n]*+)*"|'[^'\\\n]*+(?:\\.[^'\\\n]*+)*'"""
_LITERAL = rb"(?:[\w.+-]++|(?:(?:%b)\s*+)+)" % _QUOTED
_END = rb"%b(?:[,;]%b)?" % (_GAP, _GAP)
_VALUE = rb"%b:%b%b(?!%b:)%b" % (_GAP, _GAP, _LITERAL, _GAP, _END)

_gap, _end = re.compile(_GAP).match, re.compile(_END).match
_field = re.compile(rb"(%b)%b(:?)%b" % (_NAME, _GAP, _GAP)).match
_repeats = re.compile(rb"(%b)%b(?:\1%b){0,4095}" % (_NAME, _VALUE, _VALUE)).match
_items = re.compile(rb"%b%b(?:,%b%b%b){0,4095}" % (_LITERAL, _GAP, _GAP, _LITERAL, _GAP)).match
_WORD = re.compile(rb"(?:%b%b:%b)?(%b)%b" % (_NAME, _GAP, _GAP, _LITERAL, _END))
_CLOSERS = {b"{": b"}", b"<": b">"}


class Misread(Exception):
    """What is wrong with the text, and at which byte."""

    def __init__(self, position: int, cause: object) -> None:
        super().__init__(str(cause))
        self.position = position


class Run(NamedTuple):
    """Consecutive values of one field."""

    text: bytes
    start: int
    end: int

    def words(self) -> list[bytes]:
        return _WORD.findall(*self)

    def values(self, name: str, convert: Callable[[str], T]) -> Iterator[T]:
        for number, word in enumerate(self.words()):
            try:
                yield convert(word.decode())
            except ValueError as error:
                position = next(islice(_WORD.finditer(*self), number, None)).start()
                raise Misread(position, f"{name}: {str(error)[:300]}") from error


@dataclass
class Message:
    name: str
    start: int
    fields: dict[str, list["Message | Run"]] = field(default_factory=dict)
    bracketed: set[str] = field(default_factory=set)  # the fields written as `[1, 2]`

    def __contains__(self, name: str) -> bool:
        return bool(self.fields.get(name))

    def error(self, cause: object, name: str = "") -> Misread:
        """An error at the field `name`, or else at the start of the block."""
        return Misread(self.fields[name][-1].start if name in self else self.start, cause)

    def allow(self, known: Collection[str]) -> None:
        for name in self.fields:
            if name not in known:
                raise self.error(f"{self.name} has no field {name}{did_you_mean(name.lower(), known)}", name)

    def require(self, *names: str) -> None:
        for name in names:
            if name not in self:
                raise self.error(f"{self.name} has no {name}")

    def runs(self, name: str) -> list[Run]:
        return self._entries(name, Run, "a value, not a block")

    def blocks(self, name: str) -> list["Message"]:
        return self._entries(name, Message, "a block in braces, not a value")

    def all(self, name: str, convert: Callable[[str], T]) -> list[T]:
        return [value for run in self.runs(name) for value in run.values(name, convert)]

    def one(self, name: str, convert: Callable[[str], T], default: T) -> T:
        return self._only(name, self.all(name, convert), default)

    def block(self, name: str) -> "Message":
        """An empty one, if there is none."""
        return self._only(name, self.blocks(name), Message(name, self.start))

    def _only(self, name: str, found: list[T], default: T) -> T:
        if len(found) > 1:
            raise self.error(f"{self.name} has {name} more than once", name)
        return found[0] if found else default

    def _entries(self, name: str, kind: type[T], wanted: str) -> list[T]:
        entries: list[T] = []
        for entry in self.fields.get(name, ()):
            if not isinstance(entry, kind):
                raise Misread(entry.start, f"{name} takes {wanted}")
            entries.append(entry)
        return entries


def parse(text: bytes) -> Message:
    root = Message("the case", 0)
    _Parser(text).fill(root, b"", 0)
    return root


class _Parser:
    def __init__(self, text: bytes) -> None:
        self._text = text
        self._at = 0
        self._skip(_gap)

    def fill(self, message: Message, closer: bytes, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise message.error(f"blocks nest deeper than the limit of {MAX_DEPTH}")
        while self._next != closer:
            if not self._next:
                raise message.error(f"the file ends before {message.name} is closed")
            if run := self._skip(_repeats):
                message.fields.setdefault(run[1].decode(), []).append(Run(self._text, *run.span()))
            else:
                self._compound(message, depth)

    def _compound(self, message: Message, depth: int) -> None:
        head = self._skip(_field)
        if not head:
            raise self._expected("a field's name")
        name = head[1].decode()
        entries = message.fields.setdefault(name, [])
        if self._next in _CLOSERS:
            entries.append(self._block(name, head.start(), depth))
        elif self._take(b"["):
            message.bracketed.add(name)
            entries += self._list(name, depth)
        else:
            raise Misread(head.start(), self._expected(f"a value for {name}" if head[2] else f"':' after {name}"))
        self._skip(_end)

    def _block(self, name: str, start: int, depth: int) -> Message:
        block, opener = Message(name, start), self._next
        self._take(opener)
        self.fill(block, _CLOSERS[opener], depth + 1)
        self._take(_CLOSERS[opener])
        return block

    def _list(self, name: str, depth: int) -> Iterator[Message | Run]:
        while not self._take(b"]"):
            if self._next in _CLOSERS:
                yield self._block(name, self._at, depth)
            elif run := self._skip(_items):
                yield Run(self._text, *run.span())
            else:
                raise self._expected(f"a value for {name}")
            if not self._take(b",") and self._next != b"]":
                raise self._expected("',' or ']'")

    @property
    def _next(self) -> bytes:
        return self._text[self._at : self._at + 1]

    def _skip(self, match: Callable[[bytes, int], re.Match[bytes] | None]) -> re.Match[bytes] | None:
        if found := match(self._text, self._at):
            self._at = found.end()
        return found

    def _take(self, mark: bytes) -> bool:
        if found := self._next == mark:
            self._at += 1
            self._skip(_gap)
        return found

    def _expected(self, what: str) -> Misread:
        found = self._text[self._at : self._at + 30].decode(errors="replace").splitlines()
        return Misread(self._at, f"expected {what}, found {repr(found[0]) if found else 'the end of the file'}")


def string(word: str) -> str:
    """Adjacent quoted parts are one string."""
    if word[0] not in "\"'":
        raise UsageError(f"write {word} in quotes")
    parts = re.findall(_QUOTED.decode(), word)
    return b"".join(text_encoding.CUnescape(part[1:-1]) for part in parts).decode()


def integer(word: str) -> int:
    return int(text_format.ParseInteger(word, is_signed=word.startswith("-"), is_long=True))


def real(word: str) -> float:
    return float(text_format.ParseFloat(word))


def boolean(word: str) -> bool:
    return bool(text_format.ParseBool(word.lower()))


def quoted(text: str) -> str:
    return f'"{text_encoding.CEscape(text.encode(), as_utf8=False)}"'


def block(name: str, lines: list[str]) -> list[str]:
    """The lines of a block. An item of `lines` may be several lines."""
    return [f"{name} {{", *("  " + line.replace("\n", "\n  ") for line in lines), "}"]
