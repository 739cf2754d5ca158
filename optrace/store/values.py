"""Encoding and decoding a tensor's values.

There are three encodings. Readable numbers and hex are written inline, in the case's own file. A value file holds the
raw bytes, lies in the `data` folder beside the case, and is named after its hash. A `Tensor` is a tensor's description
in a case.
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

SMALL_BYTES = 2048  # In hex, this many fill one disk block, which is the least that a value file would take.
LARGEST_INLINE_BYTES = 16 << 20  # Larger tensors always get a value file, or the case would be too large to read.


def encode(
    array: Array, tensor: Tensor, encoding: Encoding, files: ValueFiles, order: ElementOrder | None = None
) -> StoredValues:
    """Return the `values` field for a tensor. If the values go to a value file, add its content to `files`.

    `order` is the order of the elements in hex or in a file. By default it is the one that suits the tensor's strides.
    """
    tensor = tensor.cut_to_touched_rows  # If only some of its rows are kept, then `array` has just those.
    if encoding == "numbers" and tensor.nbytes <= LARGEST_INLINE_BYTES:
        return StoredValues(numbers=to_numbers(array, tensor))
    order = order or most_compact_order(tensor)
    return encode_bytes(pack_elements(array, tensor, order).data, encoding, files, order)


def encode_bytes(
    data: memoryview, encoding: Encoding, files: ValueFiles, order: ElementOrder = "memory"
) -> StoredValues:
    """Return the `values` field for bytes that are already in `order`: as hex, or as a file added to `files`."""
    inline_limit = SMALL_BYTES if encoding == "auto" else LARGEST_INLINE_BYTES
    if encoding != "file" and len(data) <= inline_limit:
        return StoredValues(hex=data.hex(), order=order)
    xxh3 = digest(data)
    name = name_value_file(xxh3)
    files[name] = data
    return StoredValues(file=name, xxh3=xxh3, order=order)


def name_value_file(xxh3: str) -> str:
    return f"data/{xxh3}.bin"


def decode(tensor: Tensor, name: str, case: Path) -> Array:
    """Return the stored values of a tensor of the case at `case`. Raises `CaseError` if a size or a hash is wrong."""
    stored = tensor.stored_values
    size = _stored_bytes(tensor, stored)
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
    """Return `os.stat` of a tensor's value file, or None if it needs none. Raises `CaseError` if that is missing."""
    stored = tensor.stored_values
    if stored.file is None:
        return None
    return value_file_status(case, stored.file, stored.xxh3, _stored_bytes(tensor, stored))


def _stored_bytes(tensor: Tensor, stored: StoredValues) -> int:
    return count_stored_elements(tensor, stored.order) * tensor.itemsize
