"""NumPy arrays, dtypes and scalars."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from optrace.model import elements
from optrace.model.dtypes import DTYPES, dtype_named, numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.protocols import Fingerprint
from optrace.model.record import Tensor, Trait

ALIGNMENT = 16  # malloc's: any higher bit of an address is chance

# An array's data pointer follows its object header. Reading it there is ten times quicker than `.ctypes.data`.
_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__


def recognises(cls: type) -> bool:
    return issubclass(cls, np.ndarray)


def locate(array: Array) -> tuple[Fingerprint, int]:
    address = _pointer_at(id(array) + _DATA_FIELD).value
    return (type(array), array.dtype, array.shape, array.strides, array.flags.writeable, address % ALIGNMENT), address


def describe(array: Array) -> Tensor:
    if reason := _unsupported(array):
        dtype = array.dtype.name if array.dtype.name in DTYPES else "uint8"
        return Tensor(dtype, array.shape, framework="numpy", unsupported=reason)
    unit = 1 if any(stride % array.itemsize for stride in array.strides) else None
    traits: dict[Trait, bool] = {"big_endian": array.dtype.byteorder == ">", "readonly": not array.flags.writeable}
    return Tensor(
        array.dtype.name,
        array.shape,
        tuple(stride // (unit or array.itemsize) for stride in array.strides),
        locate(array)[1] % ALIGNMENT,
        stride_unit=unit,
        framework="numpy",
        traits=tuple(trait for trait, has in traits.items() if has),
    )


def _unsupported(array: Array) -> str | None:
    if type(array) not in (np.ndarray, np.memmap):
        return f"a {type(array).__name__}"
    return None if array.dtype.name in DTYPES else f"an array of dtype {array.dtype}"


def read(array: Array) -> Array:
    return np.asarray(array)


def upload(memory: Array, device: str, shared: bool) -> Array:
    return memory


def view(storage: Array, tensor: Tensor, start: int) -> Array:
    array = elements.view_elements(storage, tensor, start)
    if "readonly" in tensor.traits:
        array.flags.writeable = False
    return array


def sync(array: Array) -> None:
    """NumPy queues nothing."""


def packer(cls: type) -> Callable[[Any], tuple[str, Any] | None] | None:
    if issubclass(cls, np.dtype):
        return lambda dtype: ("dtype", dtype.name) if dtype.name in DTYPES and dtype.isnative else None
    if issubclass(cls, np.generic):
        return lambda scalar: ("scalar", [scalar.dtype.name, scalar.item()]) if scalar.dtype.name in DTYPES else None
    return _pack_class if cls is type else None


def _pack_class(cls: type) -> tuple[str, Any] | None:
    return ("class", cls.__name__) if issubclass(cls, np.generic) and cls.__name__ in DTYPES else None


def unpack(kind: str, tree: Any) -> Any:
    if kind == "device":
        return "cpu"
    if kind not in ("dtype", "class", "scalar"):
        raise Unsupported(f"NumPy has no {kind}")
    dtype = numpy_dtype(dtype_named(tree[0] if kind == "scalar" else tree).name)
    return dtype if kind == "dtype" else dtype.type if kind == "class" else dtype.type(tree[1])


def vouches_for(value: Any) -> bool:
    return isinstance(value, np.ufunc)
