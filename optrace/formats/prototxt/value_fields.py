"""Reading and writing the fields that list a tensor's values in a prototxt (a test case in protobuf's text format).

`value_f` has floats as decimal numbers, and `value_h` has the bits of any dtype in hex. `value_i`, `value_l`,
`value_ui` and `value_ul` have integers, or the bits of floats.

A *scalar* is one listed value. A complex element is two scalars. So is an element of int31, a dtype of Cambricon's
chips that is stored as a high and a low int16.

A *literal* is the text of one value, and a *span* is a part of the file with consecutive literals of one field.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from optrace.formats.prototxt.literals import QUOTES, parse_float, parse_integer, parse_string
from optrace.formats.prototxt.syntax import LiteralSpan, TextBlock
from optrace.model.dtypes import DTYPES, DType, numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import Unsupported, UsageError
from optrace.store.numbers import COMPLEX_PART_DTYPES

# The integer field that holds the bits of each of these float dtypes. Other floats, such as bfloat16, use `value_ui`.
_STANDARD_FLOAT_BITS_FIELDS = {"float16": "value_i", "float32": "value_i", "float64": "value_l"}
# The field for each integer dtype. Those that are not listed use `value_i`.
_INTEGER_FIELDS = {
    "int64": "value_l",
    "uint8": "value_ui",
    "uint16": "value_ui",
    "uint32": "value_ui",
    "uint64": "value_ul",
}
_INT31_LOW_BITS = 15
_LINES_PER_CHUNK = 1 << 16
_OCTAL_START = re.compile(rb"[ +-]0\d")


def scalar_type(dtype: str) -> str:
    """Return the dtype of the scalars of a tensor that has this dtype. For complex64, that is float32."""
    return "int16" if dtype == "int31" else COMPLEX_PART_DTYPES.get(dtype, dtype)


def read_scalars(tensor_block: TextBlock, field: str, dtype: str) -> Array:
    """Return the values in `field` as a flat array of the dtype's `scalar_type`.

    `tensor_block` is the parsed `input { ... }` or `output { ... }`.
    """
    scalar = DTYPES[scalar_type(dtype)]
    _check_field_suits_dtype(tensor_block, field, dtype, scalar)
    spans = tensor_block.spans(field)
    with np.errstate(all="ignore"):
        if field == "value_f":
            return np.concatenate([_read_floats(span) for span in spans]).astype(numpy_dtype(scalar.name))
        bits = np.concatenate([_read_bits(span, field, scalar.size) for span in spans])
    return bits != 0 if dtype == "bool" else bits.view(numpy_dtype(scalar.name))


def _check_field_suits_dtype(tensor_block: TextBlock, field: str, dtype: str, scalar: DType) -> None:
    if scalar.is_float_or_complex:
        bits_field = _STANDARD_FLOAT_BITS_FIELDS.get(scalar.name, "value_ui")
        if field not in ("value_h", "value_f", bits_field):
            raise tensor_block.error(f"{field} cannot hold {dtype}; use value_f or {bits_field}", field)
    elif field == "value_f":
        raise tensor_block.error(f"{field} cannot hold {dtype}; use {_integer_field(dtype)}", field)


def _integer_field(dtype: str) -> str:
    return _INTEGER_FIELDS.get(dtype, "value_i")


def _read_floats(span: LiteralSpan) -> Array:
    try:
        numbers = list(map(float, span.literals()))
    except ValueError:
        # protobuf's parser is much slower. It also knows spellings such as `1.0f`, and its errors name their line.
        numbers = list(span.values("value_f", parse_float))
    return np.array(numbers, np.float32)


def _read_bits(span: LiteralSpan, field: str, byte_count: int) -> Array:
    """Return the values as unsigned integers of this size. A file may write the same bits as a negative number."""
    bit_count = 8 * byte_count
    modulus = 2**bit_count
    allowed = range(-modulus // 2, modulus)
    numbers = _parse_integers_quickly(span.literals(), field)
    if not numbers or min(numbers) not in allowed or max(numbers) not in allowed:
        # These parsers are much slower. But they know every way to write a number, and their errors name their line.
        parse = _parse_hex if field == "value_h" else parse_integer
        numbers = list(span.values(field, partial(_parse_in_range, parse, allowed, bit_count)))
    return np.array([number % modulus for number in numbers], f"u{byte_count}")


def _parse_integers_quickly(literals: list[bytes], field: str) -> list[int] | None:
    """Parse the literals with Python's `int`. Return None if `int` would refuse or misread any of them."""
    try:
        if field == "value_h":
            return [int(literal.strip(b'"\r\n '), 16) for literal in literals]
        if _OCTAL_START.search(b" " + b" ".join(literals)):
            return None
        return list(map(int, literals))
    except ValueError:
        return None


def _parse_hex(literal: str) -> int:
    try:
        digits = parse_string(literal) if literal[0] in QUOTES else literal
        return int(digits, 16)
    except ValueError:
        raise UsageError(f"{literal.strip()} is not hexadecimal") from None


def _parse_in_range(parse: Callable[[str], int], allowed: range, bit_count: int, literal: str) -> int:
    number = parse(literal)
    if number not in allowed:
        raise UsageError(f"{literal.strip()} does not fit in {bit_count} bits")
    return number


def join_int31(highs: Array, lows: Array) -> Array:
    """Return, as int32, the int31 values that have these int16 halves."""
    return np.asarray((highs.astype(np.int32) << _INT31_LOW_BITS) + lows)


def split_int31(values: Array) -> tuple[Array, Array]:
    """Return the high and the low int16 halves of int31 values. Raises `Unsupported` if a value does not fit."""
    highs = np.clip(values >> _INT31_LOW_BITS, -(2**15), 2**15 - 1).astype(np.int16)
    lows = (values - (highs.astype(np.int32) << _INT31_LOW_BITS)).astype(np.int16)
    if not np.array_equal(join_int31(highs, lows), values):
        raise Unsupported("an int31 tensor holds values past 31 bits")
    return highs, lows


def value_lines(elements: Array, dtype: str, prefer_decimals: bool) -> Iterator[str]:
    """Yield the text that lists the elements of a flat array. Each string that is yielded has many lines.

    With `prefer_decimals`, floats are written as decimal numbers, but only if that loses no bit.
    """
    if dtype == "int31":
        scalars = np.concatenate(split_int31(elements))
    else:
        scalars = elements.view(numpy_dtype(scalar_type(dtype)))
    template, numbers = _line_template_and_numbers(scalars, dtype, prefer_decimals)
    for start in range(0, numbers.size, _LINES_PER_CHUNK):
        chunk = numbers[start : start + _LINES_PER_CHUNK]
        if chunk.dtype.kind == "f":
            # NumPy writes only the digits that a float32 needs. Python would write those of a float64.
            chunk = chunk.astype(str)
        yield "\n".join(map(template.format, chunk.tolist()))


def _line_template_and_numbers(scalars: Array, dtype: str, prefer_decimals: bool) -> tuple[str, Array]:
    """Return the `str.format` template of one line, and the numbers to put into it."""
    scalar = DTYPES[scalar_type(dtype)]
    if not scalar.is_float_or_complex:
        return _integer_field(dtype) + ": {:d}", scalars
    bits = scalars.view(f"u{scalar.size}")
    if scalar.name not in _STANDARD_FLOAT_BITS_FIELDS:
        return "value_ui: {:d}", bits
    if prefer_decimals and _is_exact_as_decimals(scalars):
        return "value_f: {}", scalars.astype(np.float32)
    return 'value_h: "{:x}"', bits


def _is_exact_as_decimals(scalars: Array) -> bool:
    """Return whether writing these floats to `value_f` and reading them back would keep every bit."""
    with np.errstate(all="ignore"):
        decimals = scalars.astype(np.float32).astype(str)
        read_back = decimals.astype(np.float64).astype(np.float32).astype(scalars.dtype)
    return read_back.tobytes() == scalars.tobytes()
