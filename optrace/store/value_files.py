"""Finding and reading a value file: a file beside a test case that has the raw bytes of one of the case's tensors.

A case often comes from a stranger, so it must not be able to read the user's other files. A value file must therefore
lie in the case's folder or below it. It may be a symbolic link that leads outside, since Bazel and model caches make
such links. But the case must then state the hash of the content, which proves that its author knew that content.

In this module, `name` is a value file's path relative to the case's folder, and `xxh3` is the XXH3 hash of its bytes.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from optrace.model.elements import Array
from optrace.model.errors import CaseError, UsageError
from optrace.store.case_file import LFS_POINTER_CAUSE, LFS_POINTER_START
from optrace.store.files import digest

_DECOMPRESSED_PIECE_BYTES = 1 << 20
_NAME_WITH_HASH = re.compile(r"data/(?P<hash>[0-9a-f]{32})\.bin(\.zst)?")  # as optrace names the files that it writes


def value_file_path(case: os.PathLike[str], name: str) -> str:
    """Return the real path of a value file. `case` is the path of the case's own file, here and below.

    Raises `CaseError` unless it is a regular file in the case's folder or below it.
    """
    folder = os.path.realpath(os.path.dirname(case))
    path = None if "\0" in name else os.path.realpath(os.path.join(folder, name))
    if path is None or not path.startswith(folder + os.sep):
        raise CaseError(f"{case}: the value file {name!r} is outside the case's folder")
    if not os.path.isfile(path):
        raise CaseError(f"{case}: the value file {name} is missing")
    return path


def read_value_file(case: Path, name: str, xxh3: str | None, size: int) -> Array:
    """Return the bytes of a value file. There must be `size` of them, with the hash `xxh3` if that is given."""
    try:
        path = value_file_path(case, name)
    except CaseError:
        linked_path = _path_through_link(case, name)
        if linked_path is None:
            raise
        return _read_linked_file(case, name, linked_path, xxh3 or _hash_in_name(name), size)
    try:
        return _read_checked(path, name, xxh3, size)
    except UsageError as error:
        cause = f"is {LFS_POINTER_CAUSE}" if _is_lfs_pointer(path) else error
        raise CaseError(f"{case}: the value file {name} {cause}") from error


def value_file_status(case: Path, name: str, xxh3: str | None, size: int) -> os.stat_result:
    """Return `os.stat` of a value file. A file behind a link is first checked as `read_value_file` checks it."""
    linked_path = _path_through_link(case, name)
    if linked_path is None:
        return os.stat(value_file_path(case, name))
    read_value_file(case, name, xxh3, size)
    return os.stat(linked_path)


def _path_through_link(case: Path, name: str) -> Path | None:
    """Return the path of a value file if a link leads to it, or else None.

    The link may be the value file itself, or a folder above it. The case's file may also be a link, and the value file
    may then lie beside the link's target.
    """
    relative_path = Path(name)
    if "\0" in name or relative_path.is_absolute() or ".." in relative_path.parts:
        return None
    file_and_folders = [relative_path, *relative_path.parents[:-1]]
    if any(os.path.islink(case.parent / part) for part in file_and_folders):
        return case.parent / name
    if case.is_symlink() and not os.path.exists(case.parent / name):
        return case.resolve().parent / name
    return None


def _read_linked_file(case: Path, name: str, path: Path, xxh3: str | None, size: int) -> Array:
    """Return the bytes behind a link. Every failure gives the same message, which tells nothing about the target."""
    if xxh3 is None:
        raise CaseError(
            f"{case}: the value file {name} is a link that leads nowhere or outside the case's folder, "
            "and the case has no hash to check it by; put the file itself there"
        )
    with suppress(UsageError, OSError):
        if os.path.isfile(path):
            return _read_checked(str(path), name, xxh3, size)
    raise CaseError(f"{case}: the value file {name} is behind a link, and is missing or does not match its hash")


def _hash_in_name(name: str) -> str | None:
    """Return the hash in a value file's name, if it has one. Some formats of cases have no other place for a hash."""
    match = _NAME_WITH_HASH.fullmatch(name)
    return match["hash"] if match else None


def _read_checked(path: str, name: str, xxh3: str | None, size: int) -> Array:
    """Return a file's bytes, after checking their size and hash.

    Raises `UsageError` with the end of a sentence, such as "has 8 bytes, not 16". The caller adds the file's name.
    """
    if name.endswith(".zst"):
        data = _decompress(path, size)
    else:
        file_size = os.path.getsize(path)
        if file_size != size:
            raise UsageError(f"has {file_size} bytes, not {size}")
        data = np.fromfile(path, np.uint8)
        if xxh3 is None and _is_lfs_pointer(path):  # A Git LFS pointer may happen to have the size of the tensor.
            raise UsageError(f"is {LFS_POINTER_CAUSE}")
    if xxh3 is not None and digest(data) != xxh3:
        raise UsageError("was altered: it does not match its hash")
    return data


def _is_lfs_pointer(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(LFS_POINTER_START)) == LFS_POINTER_START


def _decompress(path: str, size: int) -> Array:
    """Return the content of a Zstandard file, which must be `size` bytes.

    Reading stops soon after `size` bytes, so that a bad file cannot fill the memory.
    """
    import zstandard

    data = bytearray()
    try:
        with open(path, "rb") as file, zstandard.ZstdDecompressor().stream_reader(file) as stream:
            while len(data) <= size:
                piece = stream.read(_DECOMPRESSED_PIECE_BYTES)
                if not piece:
                    break
                data += piece
    except zstandard.ZstdError as error:
        raise UsageError(f"cannot be unpacked: {error}") from error
    if len(data) != size:
        raise UsageError(f"unpacks to {'more' if len(data) > size else 'fewer'} than {size} bytes")
    return np.frombuffer(data, np.uint8)
