"""A record as text, and back. The text has a line for each field and for each tensor."""

import re
from bisect import bisect_left
from codecs import BOM_UTF8, BOM_UTF16
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from optrace.model.criteria import parse_criteria
from optrace.model.errors import CaseError, UsageError, did_you_mean
from optrace.model.nodes import MAX_DEPTH, find_tagged
from optrace.model.record import FORMAT, Outcome, Record, Tensor, Values
from optrace.store.files import digest, safe_name

MAX_FILE_BYTES = 2 << 30
MAX_ELEMENTS = 2**40
MAX_SPAN_BYTES = 2**42

OUTCOME = b',\n "outcome": '
UNFINISHED = b'{"unfinished":true}\n}\n'
IN_FLIGHT = ".unfinished.json"

encode_json = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record).decode
_HEAD_FIELDS = Record.__struct_fields__[:-2]
_SOURCE = b'\n "source": '
_MAX_SEARCHED_BYTES = 4 << 20  # a longer file was not written by hand
_BLANK = Record(0, "")


def render_head(record: Record) -> bytes:
    """The text up to the outcome, which is known before the call runs."""
    fields = (name for name in _HEAD_FIELDS if getattr(record, name) != getattr(_BLANK, name))
    lines = (b'"%b": %b' % (name.encode(), encode_json(getattr(record, name))) for name in fields)
    return b'{\n %b,\n "tensors": %b%b' % (b",\n ".join(lines), _table(record.tensors), OUTCOME)


def render_tail(outcome: Outcome | None) -> bytes:
    if outcome is None:
        return b"null\n}\n"
    parts = [encode_json(replace(outcome, tensors={}, changed={}))[1:-1]]
    tables = ((b"tensors", outcome.tensors), (b"changed", outcome.changed))
    parts += [b'"%b": %b' % (name, _table(tensors)) for name, tensors in tables if tensors]
    return b"{%b}\n}\n" % b", ".join(filter(None, parts))


def _table(tensors: dict[str, Tensor]) -> bytes:
    return b"{%b\n }" % b",".join(b"\n  %b: %b" % (encode_json(name), encode_json(t)) for name, t in tensors.items())


def head_digest(head: bytes) -> str:
    """Equal for equal calls, whichever function made them."""
    start = head.find(_SOURCE)
    return digest(head if start < 0 else head[:start] + head[head.index(b"\n", start + 1) :])


class CaseTemplate:
    """Rendered text with a gap for each tensor's values, so that a repeated signature is rendered once."""

    _GAP: Any = msgspec.Raw(b"\0")  # never occurs in JSON

    def __init__(self, text: bytes) -> None:
        self.name = head_digest(text)
        self._format = text.replace(b"%", b"%%").replace(b"\0", b"%b")

    @classmethod
    def slots(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: replace(tensor, values=cls._GAP) for name, tensor in tensors.items()}

    def fill(self, values: Iterable[Values]) -> bytes:
        return self._format % tuple(map(encode_json, values))


def case_id(op: str, inputs: str, tail: bytes) -> str:
    return f"{safe_name(op)}_{digest(inputs.encode() + tail)[:16]}"


def read_text(path: Path) -> bytes:
    """A file that holds cases, as UTF-8."""
    try:
        with open(path, "rb", buffering=0) as file:
            if file.seek(0, 2) > MAX_FILE_BYTES:
                raise CaseError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
            file.seek(0)
            text = file.readall()
    except OSError as error:
        raise CaseError(f"{path}: {error.strerror}") from error
    if text.startswith((BOM_UTF16, BOM_UTF16[::-1])):
        raise CaseError(f"{path}: saved as UTF-16; save it as UTF-8")
    return text.removeprefix(BOM_UTF8)


def parse_record(text: bytes, path: Path) -> Record | None:
    """The record, checked. None for a file that a dying process had only begun, before its call ran."""
    try:
        record = _decode(text)
        _check(record)
    except (msgspec.MsgspecError, UsageError, RecursionError, UnicodeError) as error:
        if path.name.endswith(IN_FLIGHT):
            head, found, tail = text.partition(OUTCOME)
            if found and tail != UNFINISHED:
                return parse_record(head + OUTCOME + UNFINISHED, path)
            if not found and _is_malformed(error):
                return None
        raise CaseError(explain_json_error(error, text, path, _position(error, text))) from error
    return record


def _is_malformed(error: Exception) -> bool:
    return isinstance(error, msgspec.DecodeError) and not isinstance(error, msgspec.ValidationError)


def _position(error: Exception, text: bytes) -> int | None:
    """Where well-formed JSON goes wrong. msgspec does not say, but it stops there, so a bisection finds out."""
    if _is_malformed(error) or len(text) > _MAX_SEARCHED_BYTES:
        return None

    def fails_alike(length: int) -> bool:
        try:
            _decode(memoryview(text)[:length])
        except (msgspec.MsgspecError, RecursionError, UnicodeError) as other:
            return str(other) == str(error)
        return False

    stop = bisect_left(range(len(text)), True, key=fails_alike)
    # An object is checked only when it is whole, so prefer the place of a word that the message quotes.
    word = re.search(r"'([^']+)'", str(error))
    if word and (quoted := text.rfind(b'"%b"' % word[1].encode(errors="replace"), 0, stop)) >= 0:
        return quoted
    return stop - 1 if stop < len(text.rstrip()) else None


def _check(record: Record) -> None:
    if record.format != FORMAT:
        raise UsageError(f"unknown format version {record.format}")
    if not record.op:
        raise UsageError("the op has no name")
    for name, tensor in record.all_tensors:
        check_tensor(name, tensor)
    outcome = record.outcome or Outcome()
    arguments = [*record.args, *record.kwargs.values(), *record.params.values()]
    _check_names([*find_tagged(arguments, "tensor"), *outcome.changed], record.tensors)
    _check_names(find_tagged([outcome.result, *outcome.stored.values()], "tensor"), record.tensors | outcome.tensors)
    if twice := record.tensors.keys() & outcome.tensors.keys():
        raise UsageError(f"{min(twice)!r} names both an input and an output")


def check_tensor(name: str, tensor: Tensor) -> None:
    """Refuse sizes that no machine has, before anything is allocated for them."""
    low, high = tensor.extent
    if max(tensor.count, *tensor.shape, 0) > MAX_ELEMENTS:
        raise UsageError(f"{name!r} has the shape {list(tensor.shape)}, past the limit of 2^40 elements")
    if high - low + abs(tensor.offset) > MAX_SPAN_BYTES:
        raise UsageError(f"the strides and offset of {name!r} span more than the limit of 4 TiB")
    if tensor.criteria and parse_criteria(tensor.criteria) != tensor.criteria:
        raise UsageError(f"write the criteria of {name!r} as {parse_criteria(tensor.criteria)}")


def _check_names(names: list[str], tensors: dict[str, Tensor]) -> None:
    for name in names:
        if name not in tensors:
            raise UsageError(f"there is no tensor called {name!r}{did_you_mean(name, tensors)}")


def line_of(text: bytes, position: int) -> int:
    return text.count(b"\n", 0, position) + 1


def explain_json_error(error: Exception, text: bytes, path: Path, at: int | None = None) -> str:
    """A message for JSON that could not be read, with its line where that is known."""
    if isinstance(error, RecursionError):
        return f"{path}: nests deeper than the limit of {MAX_DEPTH}"
    if position := re.search(r" \(byte (\d+)\)", str(error)):
        return f"{path}:{line_of(text, int(position[1]))}: {str(error).replace(position[0], '')}"
    if _is_malformed(error):
        return f"{path}: the file is {'truncated' if text.strip() else 'empty'}"
    # A newer format may fail in any way, and its version is then the real cause.
    version = re.search(rb'"format"\s*:\s*(\d{1,9})', text)
    if version and int(version[1]) > FORMAT:
        return f"{path}: format version {int(version[1])} is newer than this optrace's ({FORMAT}); upgrade optrace"
    return f"{path}: {error}" if at is None else f"{path}:{line_of(text, at)}: {error}"
