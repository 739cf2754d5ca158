"""Making NumPy put new arrays into memory that optrace provides.

`optrace stress` uses this to catch a kernel that reads or writes beyond an array which it allocated itself.

It uses the memory handlers of NumPy's C interface (NEP 49), which has no Python counterpart. A *handler* is a struct of
four allocation functions, and is passed around in a Python capsule. Each array remembers the handler that made it, and
calls it later to resize or free itself.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_size_t, c_void_p, py_object
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from optrace.model.protocols import Array

_ALIGNMENT = 16  # what malloc promises
_SET_HANDLER_INDEX = 304  # the position of `PyDataMem_SetHandler` in NumPy's table of C functions
_CAPSULE_NAME = b"mem_handler"

_Malloc = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Calloc = CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_size_t)
_Realloc = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)

# Takes a size in bytes, a device and an alignment. Returns an array of that many bytes, or None to decline.
_Allocate: TypeAlias = Callable[[int, str, int], Array | None]


class _HandlerStruct(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", c_void_p),
        ("malloc", _Malloc),
        ("calloc", _Calloc),
        ("realloc", _Realloc),
        ("free", c_void_p),
    )


class _MemoryHandler:
    """A handler that takes its memory from `allocate`. Once that declines, NumPy's usual handler takes over.

    It never frees memory, because NumPy also frees arrays while an exception is being raised, and no Python function
    may be called then.
    """

    def __init__(self) -> None:
        self.allocate: _Allocate = lambda size, device, alignment: None
        self._blocks: dict[int, Array] = {}  # by address
        # `getpid` stands in for `free`: it is a C function that ignores its arguments and changes nothing.
        harmless_function = ctypes.cast(ctypes.CDLL(None).getpid, c_void_p)
        functions = _Malloc(self._malloc), _Calloc(self._calloc), _Realloc(self._realloc), harmless_function
        self._struct = _HandlerStruct(b"optrace", 1, None, *functions)
        new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
        self.capsule = new_capsule(ctypes.addressof(self._struct), _CAPSULE_NAME, None)
        self.usual_capsule: Any = None  # of the handler that was current before this one
        ctypes.pythonapi.Py_IncRef(py_object(self))  # The handler must never be freed: arrays use it until exit.

    def _malloc(self, context: int | None, size: int) -> int:
        previous = _set_handler(self.usual_capsule)  # `allocate` makes arrays too, which must not come back here.
        block = self.allocate(size, "cpu", _ALIGNMENT)
        if block is None:  # It has declined, so the usual handler stays current.
            block = np.empty(size, np.uint8)
        else:
            _set_handler(previous)
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def _calloc(self, context: int | None, count: int, item_size: int) -> int:
        address = self._malloc(context, count * item_size)
        ctypes.memset(address, 0, count * item_size)
        return address

    def _realloc(self, context: int | None, old_address: int, size: int) -> int:
        address = self._malloc(context, size)
        ctypes.memmove(address, old_address, min(size, self._blocks[old_address].size))
        return address


_the_handler = cache(_MemoryHandler)  # returns the only instance, which it makes on the first call


@contextmanager
def allocating_from(allocate: _Allocate) -> Iterator[None]:
    """Put new arrays into memory that `allocate` returns, until it declines or the `with` block ends."""
    handler = _the_handler()
    previous_allocate = handler.allocate
    handler.allocate = allocate
    handler.usual_capsule = _set_handler(handler.capsule)
    try:
        yield
    finally:
        _set_handler(handler.usual_capsule)
        handler.allocate = previous_allocate


def _set_handler(capsule: Any) -> Any:
    """Make the handler in this capsule the current one. Return the capsule of the previous one."""
    return _find_set_handler_function()(capsule)


@cache
def _find_set_handler_function() -> Callable[[Any], Any]:
    get_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    # NumPy 2 renamed the C module that has the table, so it is reached through one of its functions.
    table_capsule = np.empty.__self__._ARRAY_API  # type: ignore[attr-defined]
    table = ctypes.cast(get_pointer(table_capsule, None), ctypes.POINTER(c_void_p))
    return PYFUNCTYPE(py_object, py_object)(table[_SET_HANDLER_INDEX])
