"""Writing the value files of recorded test cases.

A *value file* has the raw bytes of one tensor, and its name is `data/<XXH3 hash>.bin`. Each op has a folder with its
cases and their value files. The size of each file is charged to a `DiskAccount`, which refuses a write that would pass
the limit on disk space.
"""

import os
from contextlib import suppress

import xxhash

from optrace.runtime.bounded_cache import BoundedCache
from optrace.store import files
from optrace.store.budget import DiskAccount, WritePriority, file_cost, whole_blocks
from optrace.store.values import ValueFiles, name_value_file

_PIECE_BYTES = 512 << 10  # A piece stays in the processor's cache while it is copied, hashed and written.

# The files that are known to match their hash. Each key is a file's name, inode, size and time of change.
_intact_files: BoundedCache[tuple[str, int, int, int], None] = BoundedCache(32768)


class ValueFileWriter:
    """Writes the value files of all ops in one recording. A file that another op has already is hard-linked."""

    def __init__(self, account: DiskAccount) -> None:
        self._account = account
        self._last_paths: BoundedCache[str, str] = BoundedCache(8192)  # where each file was last seen, by its name

    def forget_paths(self) -> None:
        """Free the memory that says where each file was last seen."""
        self._last_paths.clear()

    def store(self, op_folder: str, contents: ValueFiles, text_bytes: int) -> dict[str, str] | None:
        """Write the files that are missing or damaged. `contents` has each file's bytes, by the file's name.

        Return None, and write nothing, if the disk limit has no room for the files and for `text_bytes`. That is the
        size of the case's own text, which the caller will write.

        Another thread may have changed a tensor since its file was named. Return the true hash of each file to which
        that happened, by the name that it has in `contents`.
        """
        missing = {name: data for name, data in contents.items() if not self._reuse(op_folder, name, len(data))}
        unwritten_bytes = text_bytes + sum(file_cost(name, len(data)) for name, data in missing.items())
        if unwritten_bytes and not self._account.spend(unwritten_bytes, WritePriority.VALUES):
            return None
        true_hashes = {}
        try:
            for name, data in missing.items():
                xxh3 = self._write(op_folder, data)
                unwritten_bytes -= file_cost(name, len(data))
                if name_value_file(xxh3) != name:
                    true_hashes[name] = xxh3
        finally:
            self._account.release(unwritten_bytes)
        return true_hashes

    def _reuse(self, op_folder: str, name: str, size: int) -> bool:
        """Return whether the op's folder has this file, after trying to link it from another op's folder."""
        path = f"{op_folder}/{name}"
        if not _is_intact(path, name, size):
            other_path = self._last_paths.get(name, path)
            if other_path == path or not _is_intact(other_path, name, size) or not self._link(other_path, path):
                return False
        self._last_paths.put(name, path)
        return True

    def _link(self, existing: str, path: str) -> bool:
        """Try to make `path` a hard link to `existing`, and return whether that worked.

        Some file systems have no hard links, and ext4 allows only 65,000 links to one file.
        """
        directory, name = os.path.split(path)
        if not self._account.spend(file_cost(name, 0), WritePriority.VALUES):
            return False
        try:
            self._account.make_directory(directory)
            with suppress(FileNotFoundError):
                os.unlink(path)  # A damaged file may be in the way.
            os.link(existing, path)
        except OSError:
            return False
        return True

    def _write(self, op_folder: str, data: memoryview) -> str:
        """Write a file that is named after the hash of its content, and return that hash."""
        self._account.make_directory(f"{op_folder}/data")
        temporary = f"{op_folder}/data/.{files.unique_name()}.tmp"
        xxh3 = _write_and_hash(temporary, data)
        name = name_value_file(xxh3)
        path = f"{op_folder}/{name}"
        if os.access(path, os.F_OK) and _is_intact(path, name, len(data)):
            os.unlink(temporary)
            self._account.release(whole_blocks(len(data)))
        else:
            _intact_files.put(_file_identity(name, os.stat(temporary)), None)
            files.rename_or_delete(temporary, path)
        self._last_paths.put(name, path)
        return xxh3


def _write_and_hash(path: str, data: memoryview) -> str:
    """Write a new file, and return the hash of its content.

    Each piece of `data` is copied first, so that another thread cannot change it between hashing and writing.
    """
    hasher = xxhash.xxh3_128()
    descriptor = files.create_empty_file(path, len(data))
    try:
        for position in range(0, len(data), _PIECE_BYTES):
            piece = data[position : position + _PIECE_BYTES].tobytes()
            hasher.update(piece)
            files.write_at(descriptor, piece, position)
    except BaseException:
        os.unlink(path)
        raise
    finally:
        os.close(descriptor)
    return hasher.hexdigest()


def _file_identity(name: str, status: os.stat_result) -> tuple[str, int, int, int]:
    return name, status.st_ino, status.st_size, status.st_mtime_ns


def _is_intact(path: str, name: str, size: int) -> bool:
    """Return whether a value file exists and has the hash in its name. Only a new or changed file is read."""
    try:
        status = os.stat(path)
        identity = _file_identity(name, status)
        if identity in _intact_files:
            return True
        if status.st_size != size or name_value_file(_hash_file(path)) != name:
            return False
    except OSError:
        return False
    _intact_files.put(identity, None)
    return True


def _hash_file(path: str) -> str:
    hasher = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(_PIECE_BYTES):
            hasher.update(piece)
    return hasher.hexdigest()
