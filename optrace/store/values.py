"""Encoding and decoding a tensor's values.

There are three encodings. Readable numbers and hex are written inline, in the case's own file. A value file holds the
raw bytes, lies in the `data` folder beside the case, and is named after its hash.
"""

import os
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from optrace.model.elements import Array, best_order, pack, stored_count, unpack
from optrace.model.errors import CaseError, UsageError
from optrace.model.record import Order, Tensor, Values
from optrace.store.files import digest
from optrace.store.numbers import from_numbers, to_numbers
from optrace.store.value_files import value_file_path

Encoding: TypeAlias = Literal["auto", "numbers", "hex", "file"]  # "auto" is hex if the tensor is small, or else a file
ValueFiles: TypeAlias = dict[str, memoryview]  # value files that are yet to be written, by their names in the case

SMALL_BYTES = 2048  # In hex, this many fill one disk block, which is the least that a value file would take.
LARGEST_INLINE_BYTES = 16 << 20  # Larger tensors always get a value file, or the case would be too large to read.

_DECOMPRESSED_PIECE_BYTES = 1 << 20


def encode(array: Array, tensor: Tensor, encoding: Encoding, files: ValueFiles, order: Order | None = None) -> Values:
    """Return the `values` field for a tensor. If the values go to a value file, add its content to `files`.

    `order` is the order of the elements in hex or in a file. By default it is the one that suits the tensor's strides.
    """
    if encoding == "numbers" and tensor.nbytes <= LARGEST_INLINE_BYTES:
        return Values(numbers=to_numbers(array, tensor))
    order = order or best_order(tensor)
    return encode_bytes(pack(array, tensor, order).data, encoding, files, order)


def encode_bytes(data: memoryview, encoding: Encoding, files: ValueFiles, order: Order = "memory") -> Values:
    """Return the `values` field for bytes that are already in `order`: as hex, or as a file added to `files`."""
    inline_limit = SMALL_BYTES if encoding == "auto" else LARGEST_INLINE_BYTES
    if encoding != "file" and len(data) <= inline_limit:
        return Values(hex=data.hex(), order=order)
    xxh3 = digest(data)
    name = f"data/{xxh3}.bin"
    files[name] = data
    return Values(file=name, xxh3=xxh3, order=order)


def decode(tensor: Tensor, name: str, case: Path) -> Array:
    """Return the stored values of a tensor of the case at `case`. Raises `CaseError` if a size or a hash is wrong."""
    stored = tensor.encoded
    size = stored_count(tensor, stored.order) * tensor.itemsize
    try:
        if stored.file is not None:
            return unpack(_read_value_file(stored.file, stored.xxh3, size, case), tensor, stored.order)
        if stored.hex is None:
            return from_numbers(stored.numbers, tensor)
        data = bytes.fromhex(stored.hex)
        if len(data) != size:
            raise UsageError(f"{tensor} needs {size} bytes, not {len(data)}")
        return unpack(data, tensor, stored.order)
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise CaseError(f"{case}: the values of {name}: {error}") from error


def _read_value_file(name: str, xxh3: str | None, size: int, case: Path) -> Array:
    """Return the bytes of a value file. There must be `size` of them, with the hash `xxh3` if that is given."""
    path = value_file_path(case, name)
    if name.endswith(".zst"):
        data = _decompress(path, size)
    else:
        file_size = os.path.getsize(path)
        if file_size != size:
            raise CaseError(f"{case}: the value file {name} has {file_size} bytes, not {size}")
        data = np.fromfile(path, np.uint8)
    if xxh3 is not None and digest(data) != xxh3:
        raise CaseError(f"{case}: the value file {name} was altered: it does not match its hash")
    return data


def _decompress(path: str, size: int) -> Array:
    """Return the `size` bytes of a Zstandard file. Reading stops soon after that, so a bad file cannot fill memory."""
    import zstandard

    name = os.path.basename(path)
    data = bytearray()
    try:
        with open(path, "rb") as file, zstandard.ZstdDecompressor().stream_reader(file) as stream:
            while len(data) <= size:
                piece = stream.read(_DECOMPRESSED_PIECE_BYTES)
                if not piece:
                    break
                data += piece
    except zstandard.ZstdError as error:
        raise UsageError(f"{name}: {error}") from error
    if len(data) != size:
        raise UsageError(f"{name} unpacks to {'more' if len(data) > size else 'fewer'} than {size} bytes")
    return np.frombuffer(data, np.uint8)
