"""A memory-mapped file. A write to it takes no system call, and still reaches the disk if the process crashes."""

import ctypes
import mmap
import os

from optrace.store.files import create_file

# The C library's `mmap` is used, because Python's keeps a file descriptor open. The program might close that descriptor
# and get its number for another file, which Python's `mmap` would later close.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = ctypes.c_void_p(-1).value


class MappedFile:
    """A new file of a fixed size. Writing to `memory` writes to the file."""

    def __init__(self, path: str, content: bytes) -> None:
        """Create the file with this content. Raises `OSError` if that fails."""
        self.path = path
        try:
            # All the content is written now. On a full disk, a later write to an unwritten page would cause SIGBUS.
            create_file(path, content)
        except FileNotFoundError:  # Another process has just removed the empty folder. This makes it again.
            create_file(path, content)
        with open(path, "r+b") as file:
            protection = mmap.PROT_READ | mmap.PROT_WRITE
            self._address = _libc.mmap(None, len(content), protection, mmap.MAP_SHARED, file.fileno(), 0)
        if self._address == _MAP_FAILED:
            os.unlink(path)
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
        self.memory = memoryview((ctypes.c_ubyte * len(content)).from_address(self._address)).cast("B")

    def unmap(self) -> None:
        """Unmap the file. No slice of `memory` may be used afterwards."""
        size = len(self.memory)
        self.memory.release()
        _libc.munmap(self._address, size)
