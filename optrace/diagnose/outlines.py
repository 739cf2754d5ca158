"""Quick checks of a case, which is the JSON file of one recorded call. Most calls of a long run need no other check.

A case's *outline* has only the dtype, the shape and the stored values of each tensor. Decoding an outline is ten times
quicker than reading and validating the whole case. A check returns False whenever the outline leaves any doubt. The
caller must then read the whole case, which also reports any damage.
"""

import math
import os
import re

import msgspec
import numpy as np

_MOST_BYTES_READ = 1 << 16
_CHECKED_FLOAT_DTYPES = {name: np.dtype(name) for name in ("float32", "float64")}
_INTEGER_PREFIXES = ("int", "uint", "bool")
# A case with any of these words may lack some values, or its values may mean nothing.
_SIGNS_OF_MISSING_VALUES = re.compile(rb'"(?:omitted|un(?:known|supported|initialised|finished)|raised)"')
_NON_FINITE_NUMBER = b'"float"'  # A plain number is written as in `{"float": "nan"}` if it is not finite.


class _ValuesOutline(msgspec.Struct, gc=False):
    hex: str | None = None  # the values themselves, if they are few
    xxh3: str | None = None  # the hash of a file that has the values


class _TensorOutline(msgspec.Struct, gc=False):
    values: _ValuesOutline
    dtype: str = "float32"
    shape: tuple[int, ...] = ()


class _OutcomeOutline(msgspec.Struct, gc=False):
    tensors: dict[str, _TensorOutline] = {}  # the new tensors
    changed: dict[str, _TensorOutline] = {}  # the inputs that the call wrote


class _CaseOutline(msgspec.Struct, gc=False):
    outcome: _OutcomeOutline  # what the call produced
    tensors: dict[str, _TensorOutline] = {}  # the inputs


_decode_outline = msgspec.json.Decoder(_CaseOutline).decode


def are_equal_with_values(path_a: str | None, path_b: str | None) -> bool:
    """Return True if two cases are known to be equal, and to have the values of all their inputs and outputs."""
    # A case's name is a digest of its content, so most cases that differ need not be read.
    if path_a is None or path_b is None or path_a.rpartition("/")[2] != path_b.rpartition("/")[2]:
        return False
    text = _read_text(path_a)
    tensors = _read_outline(text)
    if not tensors or not all(tensor.values.hex or tensor.values.xxh3 for tensor in tensors):
        return False
    return text == _read_text(path_b)


def is_known_to_be_finite(path: str | None) -> bool:
    """Return True if a case is known to have the values of all its inputs and outputs, and no NaN or Inf among them."""
    text = b"" if path is None else _read_text(path)
    tensors = _read_outline(text)
    return bool(tensors) and _NON_FINITE_NUMBER not in text and all(map(_is_finite, tensors))


def _read_text(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe could otherwise block for ever.
    except OSError:
        return b""
    try:
        return os.read(descriptor, _MOST_BYTES_READ)  # A longer file is cut short here, and so cannot be decoded.
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def _read_outline(text: bytes) -> list[_TensorOutline]:
    """Return the outlines of a case's tensors. The list is empty if the case is damaged, or may lack some values."""
    if _SIGNS_OF_MISSING_VALUES.search(text):
        return []
    try:
        case = _decode_outline(text)
    except (msgspec.MsgspecError, RecursionError, UnicodeError):
        return []
    return [*case.tensors.values(), *case.outcome.tensors.values(), *case.outcome.changed.values()]


def _is_finite(tensor: _TensorOutline) -> bool:
    """Return True if a tensor is known to be finite. Only small ones, whose values are in the case itself, are read."""
    if tensor.dtype.startswith(_INTEGER_PREFIXES):
        return True
    dtype = _CHECKED_FLOAT_DTYPES.get(tensor.dtype)
    if dtype is None or tensor.values.hex is None:
        return False
    try:
        values = np.frombuffer(bytes.fromhex(tensor.values.hex), dtype)
    except ValueError:
        return False
    return values.size == math.prod(tensor.shape) and np.count_nonzero(np.isfinite(values)) == values.size
