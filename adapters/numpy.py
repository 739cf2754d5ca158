"""The functions by which optrace describes, reads and rebuilds NumPy's arrays, dtypes and scalars.

The protocols `Adapter` and `PlainValues` in `optrace.model.protocols` fix their names. A `Tensor` is optrace's
description of an array, and an `Array` is the NumPy array itself. `DTYPES` has the dtypes that optrace knows, by name.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from optrace import Unsupported
from optrace.adapter_api import DTYPES, Trait, dtype_named, numpy_dtype, view_elements
from optrace.model.protocols import Array, DescriptionKey, Tensor

from .numpy_allocator import allocating_from as allocating_from  # optrace looks for it in this module.

ALIGNMENT = 16  # malloc aligns to this many bytes, so only an address modulo this is the same in every run

# An array's data pointer follows its object header. Reading it there is ten times quicker than `.ctypes.data`.
_pointer_at = ctypes.c_size_t.from_address
_DATA_POINTER_OFFSET = object.__basicsize__


def recognises(cls: type) -> bool:
    """Return whether instances of this class are NumPy's arrays."""
    return issubclass(cls, np.ndarray)


def locate(array: Array) -> tuple[DescriptionKey, int]:
    """Return a hashable summary of all that `describe` reports, and the address of the first element."""
    address = _pointer_at(id(array) + _DATA_POINTER_OFFSET).value
    return (type(array), array.dtype, array.shape, array.strides, array.flags.writeable, address % ALIGNMENT), address


def describe(array: Array) -> Tensor:
    """Return the array's description, without reading its values."""
    if reason := _why_unsupported(array):
        dtype = array.dtype.name if array.dtype.name in DTYPES else "uint8"
        return Tensor(dtype, array.shape, framework="numpy", unsupported=reason)
    # Strides count elements if they can. Those of a field in an unaligned structured array can only count bytes.
    counts_bytes = any(stride % array.itemsize for stride in array.strides)
    stride_unit = 1 if counts_bytes else array.itemsize
    _, address = locate(array)
    return Tensor(
        dtype=array.dtype.name,
        shape=array.shape,
        strides=tuple(stride // stride_unit for stride in array.strides),
        offset=address % ALIGNMENT,
        stride_unit=stride_unit if counts_bytes else None,
        framework="numpy",
        traits=_traits_of(array),
    )


def _why_unsupported(array: Array) -> str | None:
    """Return what kind of array this is, if it is a kind that cannot be rebuilt."""
    if type(array) not in (np.ndarray, np.memmap):
        return f"a {type(array).__name__}"
    if array.dtype.name not in DTYPES:
        return f"an array of dtype {array.dtype}"
    return None


def _traits_of(array: Array) -> tuple[Trait, ...]:
    """Return the names of the array's flags that are set, among the flags that a rebuilt array gets too."""
    flags: dict[Trait, bool] = {"big_endian": array.dtype.byteorder == ">", "readonly": not array.flags.writeable}
    return tuple(trait for trait, is_set in flags.items() if is_set)


def read(array: Array) -> Array:
    """Return the array's elements, without a copy."""
    return np.asarray(array)


def upload(memory: Array, device: str, shared: bool) -> Array:
    """Return an array of these bytes on the device. That is `memory` itself, because NumPy has only the host.

    `shared` would ask for the result to use this very memory, which it always does here.
    """
    return memory


def overwrite(storage: Array, memory: Array, views: list[Array]) -> None:
    """Copy these bytes into `storage`, which `upload` returned. The `views` of it need no update."""
    storage[...] = memory


def view(storage: Array, description: Tensor, start: int) -> Array:
    """Return a view of `storage` that fits the description, and whose first element is at byte `start`."""
    array = view_elements(storage, description, start)  # It has the described dtype, shape and strides.
    if "readonly" in description.traits:
        array.flags.writeable = False
    return array


def new_view(array: Array) -> Array:
    """Return another array object that views the same elements."""
    return array.view()


def copy_of(array: Array) -> Array:
    """Return a copy of the array, with its axes in the same order in memory."""
    return array.copy("K")


def sync(array: Array) -> None:
    """Wait until the array has been computed. There is nothing to do, because NumPy queues no work."""


def packer(cls: type) -> Callable[[Any], tuple[str, Any] | None] | None:
    """Return the function that turns an instance into a kind's name and plain data, or None for other classes.

    This is how values that are not arrays get recorded. The kinds are `"dtype"`, `"scalar"` and `"class"`.
    """
    if issubclass(cls, np.dtype):
        return _pack_dtype
    if issubclass(cls, np.generic):
        return _pack_scalar
    if cls is type:
        return _pack_scalar_class
    return None


def _pack_dtype(dtype: np.dtype[Any]) -> tuple[str, Any] | None:
    return ("dtype", dtype.name) if dtype.name in DTYPES and dtype.isnative else None


def _pack_scalar(scalar: np.generic) -> tuple[str, Any] | None:
    return ("scalar", [scalar.dtype.name, scalar.item()]) if scalar.dtype.name in DTYPES else None


def _pack_scalar_class(cls: type) -> tuple[str, Any] | None:
    """Pack a class such as `np.float32`. Return None for any other class."""
    return ("class", cls.__name__) if issubclass(cls, np.generic) and cls.__name__ in DTYPES else None


def unpack(kind: str, tree: Any) -> Any:
    """Rebuild a value from what `packer`'s function returned: the name of its kind, and its plain data in `tree`.

    A call that was recorded in another framework may have a value of the kind "device". That becomes `"cpu"`.
    """
    match kind:
        case "device":
            return "cpu"
        case "dtype":
            return _parse_dtype(tree)
        case "class":
            return _parse_dtype(tree).type
        case "scalar":
            dtype_name, value = tree
            return _parse_dtype(dtype_name).type(value)
    raise Unsupported(f"NumPy has no {kind}")


def _parse_dtype(spelling: str) -> np.dtype[Any]:
    return numpy_dtype(dtype_named(spelling).name)


def vouches_for(value: Any) -> bool:
    """Return whether the value is harmless, so that a recorded call may name it. Only ufuncs such as `np.add` are."""
    return isinstance(value, np.ufunc)
