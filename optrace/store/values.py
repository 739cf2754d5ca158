"""Encoding and decoding the values of a test case's tensors.

There are three encodings. "numbers" and "hex" are written inline, in the case's own file. "file" puts the raw bytes in
a *value file*, which lies in the `data` folder beside the case and is named after its XXH3 hash.

A `Tensor` is only the description of a tensor. Its `StoredValues` has the encoded values, or names their file. An
`ElementOrder` says how bytes list the elements: row-major ("rows"), by address ("memory"), or by address and with the
unused memory between them ("span").
"""

import os
from pathlib import Path
from typing import Literal, TypeAlias

from optrace.model.elements import Array, count_stored_elements, most_compact_order, pack_elements, unpack_elements
from optrace.model.errors import CaseError, UsageError
from optrace.model.record import ElementOrder, StoredValues, Tensor
from optrace.store.files import digest
from optrace.store.numbers import from_numbers, to_numbers
from optrace.store.value_files import read_value_file, value_file_status

Encoding: TypeAlias = Literal["auto", "numbers", "hex", "file"]  # "auto" is hex if the tensor is small, or else a file
ValueFiles: TypeAlias = dict[str, memoryview]  # value files that are yet to be written, by their names in the case

# "auto" writes tensors up to this size as hex. That text fills one disk block, which is the least that a file takes.
SMALL_BYTES = 2048
LARGEST_INLINE_BYTES = 16 << 20  # Larger tensors always get a value file, or the case would be too large to read.


def encode(
    array: Array, tensor: Tensor, encoding: Encoding, files: ValueFiles, order: ElementOrder | None = None
) -> StoredValues:
    """Return the encoded values of a tensor. If the values go to a value file, add that file's content to `files`.

    `order` applies to hex and to files. The default is the order that takes the fewest bytes.
    """
    # A case may keep only the rows of a tensor that its call touches. `array` then has just those rows.
    tensor = tensor.cut_to_touched_rows
    if encoding == "numbers" and tensor.nbytes <= LARGEST_INLINE_BYTES:
        return StoredValues(numbers=to_numbers(array, tensor))
    order = order or most_compact_order(tensor)
    return encode_bytes(pack_elements(array, tensor, order).data, encoding, files, order)


def encode_bytes(
    data: memoryview, encoding: Encoding, files: ValueFiles, order: ElementOrder = "memory"
) -> StoredValues:
    """Encode bytes that are already in `order`: as hex, or as a value file that is added to `files`."""
    inline_limit = SMALL_BYTES if encoding == "auto" else LARGEST_INLINE_BYTES
    if encoding != "file" and len(data) <= inline_limit:
        return StoredValues(hex=data.hex(), order=order)
    xxh3 = digest(data)
    name = name_value_file(xxh3)
    files[name] = data
    return StoredValues(file=name, xxh3=xxh3, order=order)


def name_value_file(xxh3: str) -> str:
    """Return the path, relative to the case's folder, of the value file that has this hash."""
    return f"data/{xxh3}.bin"


def decode(tensor: Tensor, name: str, case: Path) -> Array:
    """Return the stored values of the tensor called `name`. `case` is the path of the case's file.

    Raises `CaseError` if a size or a hash is wrong.
    """
    stored = tensor.stored_values
    size = _stored_byte_count(tensor, stored)
    try:
        if stored.file is not None:
            return unpack_elements(read_value_file(case, stored.file, stored.xxh3, size), tensor, stored.order)
        if stored.hex is None:
            return from_numbers(stored.numbers, tensor.cut_to_touched_rows)
        data = bytes.fromhex(stored.hex)
        if len(data) != size:
            raise UsageError(f"{tensor.cut_to_touched_rows} needs {size} bytes, not {len(data)}")
        return unpack_elements(data, tensor, stored.order)
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise CaseError(f"{case}: the values of {name}: {error}") from error


def stat_value_file(tensor: Tensor, case: Path) -> os.stat_result | None:
    """Return `os.stat` of a tensor's value file, or None if it has none. Raises `CaseError` for a missing file."""
    stored = tensor.stored_values
    if stored.file is None:
        return None
    return value_file_status(case, stored.file, stored.xxh3, _stored_byte_count(tensor, stored))


def _stored_byte_count(tensor: Tensor, stored: StoredValues) -> int:
    return count_stored_elements(tensor, stored.order) * tensor.itemsize
