"""Writing a test case (one call of an op) as the text of its file, and reading and checking that text.

The text is JSON, with a line for each field and for each tensor. It has two parts. The *head* is everything that is
known before the call runs, and ends with the key `"outcome": `. The *tail* is the outcome, which says how the call
ended, and the closing brace. While a recorded call runs, its file is *unfinished*: the tail is `UNFINISHED_TAIL`, and
the file's name ends in `.unfinished.json`.

A `Record` is the content of a case, and a `Tensor` is the description of one of its tensors. A *node* is an argument or
a result as JSON. The file declares the version of its format, from `OLDEST_FORMAT_VERSION` to `NEWEST_FORMAT`.
"""

import os
import re
import stat
from bisect import bisect_left
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from itertools import compress, pairwise
from operator import attrgetter, ne
from pathlib import Path

import msgspec
from msgspec.structs import replace

from optrace.model.criteria import parse_criteria
from optrace.model.errors import CaseError, UsageError, did_you_mean
from optrace.model.nodes import find_tagged, tag_of
from optrace.model.record import OLDEST_FORMAT_VERSION, CallOutcome, JsonNode, Record, StoredValues, Tensor
from optrace.store.files import digest, safe_name
from optrace.store.text_errors import explain_json_error, is_syntax_error
from optrace.store.versions import NEWEST_FORMAT, declare_version, version_needed_by

MAX_FILE_BYTES = 2 << 30
MAX_ELEMENTS = 2**40  # in one tensor
MAX_SPAN_BYTES = 2**42  # from a tensor's lowest address to its highest, with its offset

UNFINISHED_TAIL = b'{"unfinished":true}\n}\n'  # the tail of a case whose call has not ended
UNFINISHED_SUFFIX = ".unfinished.json"  # how the name of such a case's file ends

LFS_POINTER_START = b"version https://git-lfs."
LFS_POINTER_CAUSE = "a Git LFS pointer, and not the file itself; run `git lfs pull`"

encode_json = msgspec.json.Encoder().encode
_decode_record = msgspec.json.Decoder(Record).decode

_START_OF_HEAD = b'{\n "format": '
_FIRST_LINE = b"%b%d" % (_START_OF_HEAD, OLDEST_FORMAT_VERSION)
_END_OF_HEAD = b',\n "outcome": '
_START_OF_SOURCE_LINE = b'\n "source": '
_ONE_LINE_FIELDS = tuple(name for name in Record.__struct_fields__ if name not in ("format", "tensors", "outcome"))
_get_one_line_fields = attrgetter(*_ONE_LINE_FIELDS)
_LINE_STARTS = [b',\n "%b": ' % name.encode() for name in _ONE_LINE_FIELDS]
_DEFAULTS = _get_one_line_fields(Record(format=0, op=""))  # A field is written only if it differs from its default.
# The line of an error is looked for only in files up to this size. A longer file was not written by hand.
_MAX_SEARCHED_BYTES = 4 << 20


def render_case(record: Record) -> bytes:
    """Return the whole text of a case's file."""
    text = render_head(record) + render_tail(record.outcome)
    return declare_version(text, version_needed_by(text))


def render_head(record: Record, encode_tensor: Callable[[Tensor], bytes] = encode_json) -> bytes:
    """Return the head of a case's text. It always declares version 1, which `declare_version` can change later."""
    values = _get_one_line_fields(record)
    text = _FIRST_LINE
    # `compress` skips each field whose value equals its default. That is quicker than a test inside the loop.
    for line_start, value in compress(zip(_LINE_STARTS, values, strict=True), map(ne, values, _DEFAULTS)):
        text += line_start + encode_json(value)
    return b'%b,\n "tensors": %b%b' % (text, _render_tensors(record.tensors, encode_tensor), _END_OF_HEAD)


def render_tail(outcome: CallOutcome | None, encode_tensor: Callable[[Tensor], bytes] = encode_json) -> bytes:
    """Return the text of a case's file from its outcome to the end."""
    if outcome is None:
        return b"null\n}\n"
    other_fields = encode_json(replace(outcome, tensors={}, changed={}))[1:-1]  # without the braces
    parts = [other_fields] if other_fields else []
    if outcome.tensors:
        parts.append(b'"tensors": %b' % _render_tensors(outcome.tensors, encode_tensor))
    if outcome.changed:
        parts.append(b'"changed": %b' % _render_tensors(outcome.changed, encode_tensor))
    return b"{%b}\n}\n" % b", ".join(parts)


def _render_tensors(tensors: dict[str, Tensor], encode_tensor: Callable[[Tensor], bytes]) -> bytes:
    lines = [_start_of_tensor_line(name) + encode_tensor(tensor) for name, tensor in tensors.items()]
    return b"{%b\n }" % b",".join(lines)


@lru_cache(4096)
def _start_of_tensor_line(name: str) -> bytes:
    return b"\n  %b: " % encode_json(name)


def encode_with_placeholder(tensor: Tensor) -> bytes:
    """Return the JSON of a tensor that has no values, with a zero byte as the placeholder for the values.

    That byte never occurs in JSON.
    """
    other_fields = encode_json(tensor)[1:-1]  # without the braces
    return b'{%b,"values":\0}' % other_fields if other_fields else b'{"values":\0}'


def head_digest(head: bytes) -> str:
    """Return the hash of a head, without its `source` line.

    That line names the function that ran. Leaving it out gives equal calls the same hash, whichever function ran.
    """
    line_start = head.find(_START_OF_SOURCE_LINE)
    if line_start < 0:
        return digest(head)
    line_end = head.index(b"\n", line_start + 1)
    return digest(head[:line_start] + head[line_end:])


def case_id(op: str, digest_of_head: str, tail: bytes) -> str:
    """Return a case's id, which is the name of its file without the suffix: the op's name, and a hash of the text."""
    return f"{safe_name(op)}_{digest(digest_of_head.encode() + tail)[:16]}"


class CaseTemplate:
    """A head or a tail with a placeholder for each tensor's values.

    Calls that differ only in their values share a template, so the rest of their text is rendered once.
    """

    def __init__(self, text: bytes) -> None:
        """Make a template from text whose tensors were rendered by `encode_with_placeholder`."""
        self._text = text
        self._format = text.replace(b"%", b"%%").replace(b"\0", b"%b")
        self.version = version_needed_by(text)  # the oldest format version that can hold the text

    @cached_property
    def digest(self) -> str:
        """The hash of the template's text. It is the same for calls that differ only in their values."""
        return head_digest(self._text)

    def fill(self, values: Iterable[StoredValues]) -> bytes:
        """Return the text with these values in its placeholders, in order."""
        return self._format % tuple(map(_encode_values, values))

    def fill_with_omission(self, reason: str) -> bytes:
        """Return the text in which each tensor says that its values were left out, and gives this reason."""
        return self._text.replace(b"\0", _encode_omission(reason))


@lru_cache(64)
def _encode_omission(reason: str) -> bytes:
    return encode_json(StoredValues(omitted=reason))


def _encode_values(values: StoredValues) -> bytes:
    """Return values as JSON. Hex has nothing to escape, and copying it is much quicker than encoding it."""
    if values.hex is not None and values.order == "memory":  # "memory" is the default order, which is not written.
        return b'{"hex":"%b"}' % values.hex.encode()
    return encode_json(values)


def read_text(path: Path) -> bytes:
    """Return the UTF-8 bytes of a file of cases, without a byte order mark. Raises `CaseError` if it cannot."""
    try:
        text = _read_regular_file(os.fspath(path))
    except OSError as error:
        link_note = f"a link to {os.readlink(path)}: " if os.path.islink(path) else ""
        raise CaseError(f"{path}: {link_note}{error.strerror}") from error
    if text.startswith((BOM_UTF16_LE, BOM_UTF16_BE, b"{\0", b"\0{")):
        raise CaseError(f"{path}: saved as UTF-16; save it as UTF-8")
    if text.startswith(LFS_POINTER_START):
        raise CaseError(f"{path}: this is {LFS_POINTER_CAUSE}")
    return text.removeprefix(BOM_UTF8)


def _read_regular_file(path: str) -> bytes:
    """Return a file's bytes. Raises `CaseError` for any other kind of file, since a pipe could block for ever."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        # The search for cases passes on each folder that it cannot list. Listing it again raises the reason.
        os.listdir(path)
    if not stat.S_ISREG(status.st_mode):
        raise CaseError(f"{path}: not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise CaseError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
    descriptor = os.open(path, os.O_RDONLY)  # For a small file, the built-in `open` takes longer than the reading.
    try:
        text = b""
        while len(text) < status.st_size and (piece := os.read(descriptor, status.st_size - len(text))):
            text += piece
        return text
    finally:
        os.close(descriptor)


def parse_record(text: bytes, path: Path) -> Record | None:
    """Return the checked record of a case's file. Raises `CaseError` if the text is not a valid case.

    A process may die while it writes an unfinished case. If the head is whole, the case is read as unfinished.
    If not, the call never ran, and the result is None.
    """
    try:
        record = _decode_record(text)
        _check_record(record)
    except (msgspec.MsgspecError, UsageError, RecursionError, UnicodeError) as error:
        if path.name.endswith(UNFINISHED_SUFFIX):
            head, end_of_head, tail = text.partition(_END_OF_HEAD)
            if end_of_head and tail != UNFINISHED_TAIL:
                return parse_record(head + end_of_head + UNFINISHED_TAIL, path)
            if not end_of_head and is_syntax_error(error) and _is_start_of_head(text):
                return None
        raise CaseError(explain_json_error(error, text, path, _locate_error(error, text))) from error
    return record


def _is_start_of_head(text: bytes) -> bool:
    """Return whether the text could be the first bytes of a head that optrace wrote. An empty text could be."""
    return _START_OF_HEAD.startswith(text[: len(_START_OF_HEAD)])


def _check_record(record: Record) -> None:
    """Raise `UsageError` if the record has a mistake that msgspec's check of its types does not find."""
    if not OLDEST_FORMAT_VERSION <= record.format <= NEWEST_FORMAT:
        raise UsageError(f"unknown format version {record.format}")
    if not record.op:
        raise UsageError("the op has no name")
    for name, tensor in record.all_tensors:
        check_tensor(name, tensor)
    outcome = record.outcome or CallOutcome()
    arguments = [*record.args, *record.kwargs.values(), *record.params.values()]
    # `stored` has the tensors that the call put into its arguments, and `changed` has the inputs that it wrote to.
    results = [outcome.result, *outcome.stored.values()]
    _check_names_exist([*_tensor_names(arguments), *outcome.changed], record.tensors)
    _check_names_exist(_tensor_names(results), record.tensors | outcome.tensors)
    if shared_names := record.tensors.keys() & outcome.tensors.keys():
        raise UsageError(f"{min(shared_names)!r} names both an input and an output")


def _tensor_names(nodes: list[JsonNode]) -> list[str]:
    """Return the names of the tensors in these nodes. Only lists and dicts need the slow, recursive search."""
    names = []
    for node in nodes:
        # A tensor's node is `{"tensor": name}`. The tag of a node is its key, here "tensor".
        if tag_of(node) == "tensor":
            names.append(node["tensor"])
        elif isinstance(node, dict | list):
            names += find_tagged([node], "tensor")
    return names


def check_tensor(name: str, tensor: Tensor) -> None:
    """Raise `UsageError` if a tensor is too large for any machine, or if its rows or its criteria are not valid."""
    low, high = tensor.relative_byte_range  # the bytes that its elements lie in, counted from the first element
    if max(tensor.count, *tensor.shape, 0) > MAX_ELEMENTS:
        raise UsageError(f"{name!r} has the shape {list(tensor.shape)}, past the limit of 2^40 elements")
    if high - low + abs(tensor.offset) > MAX_SPAN_BYTES:
        raise UsageError(f"the strides and offset of {name!r} span more than the limit of 4 TiB")
    if tensor.rows is not None:  # The case keeps only the rows of this tensor that the call touches.
        _check_rows(name, tensor)
    # Criteria map error metrics to thresholds. They must be in the normal form that `parse_criteria` returns.
    if tensor.criteria and parse_criteria(tensor.criteria) != tensor.criteria:
        raise UsageError(f"write the criteria of {name!r} as {parse_criteria(tensor.criteria)}")


def _check_rows(name: str, tensor: Tensor) -> None:
    """Raise `UsageError` unless the indices of the tensor's touched rows ascend, and fit its first dimension."""
    if not tensor.shape:
        raise UsageError(f"{name!r} has no dimensions, so it has no rows")
    if tensor.touched_rows is None and tensor.has_values:
        raise UsageError(f"{name!r} has values, so its rows need indices")
    with_bounds = (-1, *(tensor.touched_rows or ()), tensor.shape[0])
    if any(earlier >= later for earlier, later in pairwise(with_bounds)):
        raise UsageError(f"the rows of {name!r} must ascend, and lie between 0 and {tensor.shape[0] - 1}")


def _check_names_exist(names: list[str], tensors: dict[str, Tensor]) -> None:
    for name in names:
        if name not in tensors:
            raise UsageError(f"there is no tensor called {name!r}{did_you_mean(name, tensors)}")


def _locate_error(error: Exception, text: bytes) -> int | None:
    """Return the byte at which well-formed JSON stops being a valid record, or None if that cannot be found.

    msgspec does not give that position, but it stops reading there. So the shortest prefix of the text that gives the
    same error ends at that byte, and a binary search finds that prefix.
    """
    if is_syntax_error(error) or len(text) > _MAX_SEARCHED_BYTES:
        return None

    def gives_same_error(length: int) -> bool:
        try:
            _decode_record(memoryview(text)[:length])
        except (msgspec.MsgspecError, RecursionError, UnicodeError) as other_error:
            return str(other_error) == str(error)
        return False

    bytes_read = bisect_left(range(len(text)), True, key=gives_same_error)
    # An object is checked only at its closing brace. If the error quotes a value, point at that value instead.
    if quoted := re.search(r"'([^']+)'", str(error)):
        position = text.rfind(b'"%b"' % quoted[1].encode(errors="replace"), 0, bytes_read)
        if position >= 0:
            return position
    return bytes_read - 1 if bytes_read < len(text.rstrip()) else None
