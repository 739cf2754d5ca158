"""The format version that a case's file declares.

A file declares the oldest version that can hold it, so that older releases read as many cases as they can.
Version 2 differs from version 1 only in having more dtypes.
"""

import re

from optrace.model.record import FORMAT

NEWEST_FORMAT = 2

_DTYPES_OF_FORMAT_2 = (
    "int1", "int2", "uint1", "uint2", "float4_e2m1fn_x2", "float6_e2m3fn", "float6_e3m2fn", "float8_e3m4",
    "float8_e4m3", "float8_e4m3b11fnuz", "float8_e5m3fnu", "bcomplex32",
)  # fmt: skip
_find_dtype_of_format_2 = re.compile(b'dtype":"(?:%b)"' % "|".join(_DTYPES_OF_FORMAT_2).encode()).search


def declare_version(head: bytes, tail: bytes) -> bytes:
    """Return `head` with the version that the whole text needs. Its length stays the same.

    `head` is the text of a case's file up to the call's outcome, and `tail` is the rest.
    """
    if _find_dtype_of_format_2(head) or _find_dtype_of_format_2(tail):
        return head.replace(b'"format": %d' % FORMAT, b'"format": 2', 1)
    return head
