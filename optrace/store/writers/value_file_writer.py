"""Writing the value files of recorded cases.

A value file has the raw bytes of one tensor. It is named after its hash, and is written once for a folder. Its size is
charged to an account, which refuses a write that would pass the limit on disk space.
"""

import os
from contextlib import suppress

import xxhash

from optrace.runtime.bounded_cache import BoundedCache
from optrace.store import files
from optrace.store.budget import DiskAccount, WritePriority, file_cost, whole_blocks
from optrace.store.values import ValueFiles, name_value_file

_PIECE_BYTES = 512 << 10  # A piece stays in the processor's cache while it is copied, hashed and written.

# The files that are known to match their hash: each one's name, inode, size and time of change.
_intact_files: BoundedCache[tuple[str, int, int, int], None] = BoundedCache(32768)


class ValueFileWriter:
    """Writes the value files of one `gen_case` folder. An op's folder links to the files that another op has."""

    def __init__(self, account: DiskAccount) -> None:
        self._account = account
        self._last_paths: BoundedCache[str, str] = BoundedCache(8192)  # where each file was last seen, by its name

    def forget_paths(self) -> None:
        self._last_paths.clear()

    def store(self, op_folder: str, contents: ValueFiles, text_bytes: int) -> dict[str, str] | None:
        """Write the files that are missing or damaged, if the limit has room for them and for `text_bytes` more.

        `contents` has each file's bytes by its name. Returns None, and writes nothing, if there is no room. Another
        thread may have changed a tensor since its file was named, so the result maps each such name to the true hash.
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
        """Try to make `path` a hard link. Some file systems have none, and ext4 allows only 65,000 to a file."""
        directory, name = os.path.split(path)
        if not self._account.spend(file_cost(name, 0), WritePriority.VALUES):
            return False
        try:
            self._account.make_directory(directory)
            with suppress(FileNotFoundError):
                os.unlink(path)  # a damaged file
            os.link(existing, path)
        except OSError:
            return False
        return True

    def _write(self, op_folder: str, data: memoryview) -> str:
        """Write a file under the name that its content gives it, and return its hash."""
        self._account.make_directory(f"{op_folder}/data")
        temporary = f"{op_folder}/data/.{files.unique_name()}.tmp"
        xxh3 = _write_and_hash(temporary, data)
        name = name_value_file(xxh3)
        path = f"{op_folder}/{name}"
        if os.access(path, os.F_OK) and _is_intact(path, name, len(data)):
            os.unlink(temporary)
            self._account.release(whole_blocks(len(data)))
        else:
            _intact_files.put(_identify(name, os.stat(temporary)), None)
            files.rename_or_delete(temporary, path)
        self._last_paths.put(name, path)
        return xxh3


def _write_and_hash(path: str, data: memoryview) -> str:
    """Write a new file, and return the hash of what it holds. Each piece is copied first, so that it cannot change."""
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


def _identify(name: str, status: os.stat_result) -> tuple[str, int, int, int]:
    return name, status.st_ino, status.st_size, status.st_mtime_ns


def _is_intact(path: str, name: str, size: int) -> bool:
    """Return whether a value file exists and matches its name. It is read only if it is new or has changed."""
    try:
        status = os.stat(path)
        identity = _identify(name, status)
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
