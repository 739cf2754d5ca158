"""The value fields: numbers for some dtypes, and raw bits for others."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from optrace.formats.prototxt import syntax
from optrace.formats.prototxt.syntax import Message, Run
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import Unsupported, UsageError
from optrace.store.numbers import PARTS

_BITS_IN = {"float16": "value_i", "float32": "value_i", "float64": "value_l"}  # other floats: value_ui
_NUMBERS_IN = {"int64": "value_l", "uint64": "value_ul"} | dict.fromkeys(("uint8", "uint16", "uint32"), "value_ui")
_LINES = 1 << 16
_octal = re.compile(rb"[ +-]0\d").search


def scalar_type(dtype: str) -> str:
    """The type of one listed value. Complex numbers and int31 take two each."""
    return "int16" if dtype == "int31" else PARTS.get(dtype, dtype)


def read_values(tensor: Message, field: str, dtype: str) -> Array:
    """A flat array of the dtype's `scalar_type`."""
    scalar = DTYPES[scalar_type(dtype)]
    holders = ("value_f", _BITS_IN.get(scalar.name, "value_ui")) if scalar.inexact else ()
    if field != "value_h" and (field not in holders if scalar.inexact else field == "value_f"):
        wanted = " or ".join(holders) or _NUMBERS_IN.get(dtype, "value_i")
        raise tensor.error(f"{field} cannot hold {dtype}; use {wanted}", field)
    with np.errstate(all="ignore"):
        if field == "value_f":
            return np.concatenate([_floats(run) for run in tensor.runs(field)]).astype(numpy_dtype(scalar.name))
        bits = np.concatenate([_bits(run, field, scalar.size) for run in tensor.runs(field)])
    return bits != 0 if dtype == "bool" else bits.view(numpy_dtype(scalar.name))


def _floats(run: Run) -> Array:
    with suppress(ValueError):
        return np.array(list(map(float, run.words())), np.float32)
    return np.array(list(run.values("value_f", syntax.real)), np.float32)


def _bits(run: Run, field: str, size: int) -> Array:
    """Signed and unsigned spellings of the same bits are both in use."""
    low, high = -(1 << 8 * size - 1), 1 << 8 * size
    numbers = _quickly(run.words(), field)
    if not numbers or min(numbers) < low or max(numbers) >= high:
        convert = _hex if field == "value_h" else syntax.integer
        numbers = list(run.values(field, partial(_within, convert, low, high)))
    return np.array([number % high for number in numbers], f"u{size}")


def _quickly(words: list[bytes], field: str) -> list[int]:
    """Nothing, unless every word is spelt in the usual way."""
    with suppress(ValueError):
        if field == "value_h":
            return [int(word.strip(b'"\r\n '), 16) for word in words]
        if not _octal(b" " + b" ".join(words)):
            return list(map(int, words))
    return []


def _hex(word: str) -> int:
    try:
        return int(syntax.string(word) if word[0] in "\"'" else word, 16)
    except ValueError:
        raise UsageError(f"{word.strip()} is not hexadecimal") from None


def _within(convert: Callable[[str], int], low: int, high: int, word: str) -> int:
    if not low <= (number := convert(word)) < high:
        raise UsageError(f"{word.strip()} does not fit in {high.bit_length() - 1} bits")
    return number


def join_int31(highs: Array, lows: Array) -> Array:
    return np.asarray((highs.astype(np.int32) << 15) + lows)


def split_int31(values: Array) -> tuple[Array, Array]:
    """The highs and the lows. Two signed halves reach a little past 31 bits."""
    highs = np.clip(values >> 15, -(2**15), 2**15 - 1).astype(np.int16)
    lows = (values - (highs.astype(np.int32) << 15)).astype(np.int16)
    if not np.array_equal(join_int31(highs, lows), values):
        raise Unsupported("an int31 tensor holds values past 31 bits")
    return highs, lows


def write_values(flat: Array, dtype: str, readable: bool) -> Iterator[str]:
    """Lines, many at a time. Floats are `readable` numbers only if that loses no bit."""
    scalar = DTYPES[scalar_type(dtype)]
    flat = np.concatenate(split_int31(flat)) if dtype == "int31" else flat.view(numpy_dtype(scalar.name))
    bits = flat.view(f"u{scalar.size}")
    if not scalar.inexact:
        line, numbers = f"{_NUMBERS_IN.get(dtype, 'value_i')}: {{:d}}", flat
    elif scalar.name not in _BITS_IN:
        line, numbers = "value_ui: {:d}", bits
    elif readable and _survives_as_text(flat):
        line, numbers = "value_f: {}", flat.astype(np.float32)
    else:
        line, numbers = 'value_h: "{:x}"', bits
    for start in range(0, numbers.size, _LINES):
        some = numbers[start : start + _LINES]
        yield "\n".join(map(line.format, (some.astype(str) if some.dtype.kind == "f" else some).tolist()))


def _survives_as_text(flat: Array) -> bool:
    with np.errstate(all="ignore"):
        back = flat.astype(np.float32).astype(str).astype(np.float64).astype(np.float32).astype(flat.dtype)
    return back.tobytes() == flat.tobytes()
