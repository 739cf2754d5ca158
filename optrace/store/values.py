"""The three encodings of values: readable numbers, hex, and binary files."""

import os
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from optrace.model.elements import Array, best_order, pack, stored_count, unpack
from optrace.model.errors import CaseError, UsageError
from optrace.model.record import Order, Tensor, Values
from optrace.store.files import digest, value_file_path
from optrace.store.numbers import from_numbers, to_numbers

Encoding: TypeAlias = Literal["auto", "numbers", "hex", "file"]
ValueFiles: TypeAlias = dict[str, memoryview]  # value files that are yet to be written, by their names in the case

SMALL_BYTES = 2048  # its hex fills one disk block, the least that a file of its own would take
LARGEST_INLINE_BYTES = 16 << 20  # beyond it, text would make the case too large to read


def encode(array: Array, tensor: Tensor, encoding: Encoding, files: ValueFiles, order: Order | None = None) -> Values:
    """The values for a case. If they go to a file, its content is added to `files`."""
    if encoding == "numbers" and tensor.nbytes <= LARGEST_INLINE_BYTES:
        return Values(numbers=to_numbers(array, tensor))
    order = order or best_order(tensor)
    return encode_bytes(pack(array, tensor, order).data, encoding, files, order)


def encode_bytes(data: memoryview, encoding: Encoding, files: ValueFiles, order: Order = "memory") -> Values:
    if encoding != "file" and len(data) <= (SMALL_BYTES if encoding == "auto" else LARGEST_INLINE_BYTES):
        return Values(hex=data.hex(), order=order)
    content = digest(data)
    files[f"data/{content}.bin"] = data
    return Values(file=f"data/{content}.bin", xxh3=content, order=order)


def decode(tensor: Tensor, name: str, case: Path) -> Array:
    """The kept values of one of the case's tensors, checked against their size and hash."""
    stored = tensor.encoded
    size = stored_count(tensor, stored.order) * tensor.itemsize
    try:
        if stored.file is not None:
            return unpack(_read(stored.file, stored.xxh3, size, case), tensor, stored.order)
        if stored.hex is None:
            return from_numbers(stored.numbers, tensor)
        data = bytes.fromhex(stored.hex)
        if len(data) != size:
            raise UsageError(f"{tensor} needs {size} bytes, not {len(data)}")
        return unpack(data, tensor, stored.order)
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise CaseError(f"{case}: the values of {name}: {error}") from error


def _read(name: str, xxh3: str | None, size: int, case: Path) -> Array:
    path = value_file_path(case, name)
    if name.endswith(".zst"):
        data = _decompress(path, size)
    elif (found := os.path.getsize(path)) == size:
        data = np.fromfile(path, np.uint8)
    else:
        raise CaseError(f"{case}: the value file {name} has {found} bytes, not {size}")
    if xxh3 is not None and digest(data) != xxh3:
        raise CaseError(f"{case}: the value file {name} was altered: it does not match its hash")
    return data


def _decompress(path: str, size: int) -> Array:
    """Stops just past `size`, whatever the file would unpack to."""
    import zstandard

    name, data = os.path.basename(path), bytearray()
    try:
        with open(path, "rb") as file, zstandard.ZstdDecompressor().stream_reader(file) as stream:
            while len(data) <= size and (piece := stream.read(1 << 20)):
                data += piece
    except zstandard.ZstdError as error:
        raise UsageError(f"{name}: {error}") from error
    if len(data) != size:
        raise UsageError(f"{name} unpacks to {'more' if len(data) > size else 'fewer'} than {size} bytes")
    return np.frombuffer(data, np.uint8)
