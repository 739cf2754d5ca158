"""The format version that a case's file declares.

A file declares the oldest version that can hold it, so that older releases read as many cases as they can. Version 2
differs from version 1 in having more dtypes, and two more fields of a tensor: `sharding`, which says how it is spread
over devices, and `rows`, which says that only some of its rows are kept.
"""

import re

from optrace.model.record import OLDEST_FORMAT_VERSION  # It is 1.

NEWEST_FORMAT = 2

_DTYPES_OF_FORMAT_2 = (
    "int1", "int2", "uint1", "uint2", "float4_e2m1fn_x2", "float6_e2m3fn", "float6_e3m2fn", "float8_e3m4",
    "float8_e4m3", "float8_e4m3b11fnuz", "float8_e5m3fnu", "bcomplex32",
)  # fmt: skip
# The pattern starts with the "y" of "dtype". That letter is no hex digit, so the search is quick in long hex values.
_find_dtype_of_format_2 = re.compile(b'ype":"(?:%b)"' % "|".join(_DTYPES_OF_FORMAT_2).encode()).search
_START_OF_SHARDING_FIELD = b'"sharding":{"mesh":'
_find_rows_field = re.compile(rb',"rows":\{(?:\}|"indices":|"is_)').search


def version_needed_by(text: bytes) -> int:
    """Return the oldest format version that can hold this part of a case's text."""
    if _find_dtype_of_format_2(text) or _START_OF_SHARDING_FIELD in text or _find_rows_field(text):
        return 2
    return OLDEST_FORMAT_VERSION


def declare_version(start: bytes, version: int) -> bytes:
    """Return `start` with its version changed from 1 to `version`. The length of the text stays the same.

    `start` is a case's text, or the first part of it.
    """
    if version == OLDEST_FORMAT_VERSION:
        return start
    return start.replace(b'"format": %d' % OLDEST_FORMAT_VERSION, b'"format": %d' % version, 1)
