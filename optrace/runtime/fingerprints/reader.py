"""Taking the fingerprint of a program's tensor, or of a NumPy array, in the quickest way that fits it.

A fingerprint is a few numbers that stand for the values, such as their norm and a hash. A shortcut computes it for most
tensors on the host, and a general method, which reads the values piece by piece, does so for the rest and on devices. A
`Tensor` is the description of a framework's own, *live*, tensor, and an `Array` is a NumPy array.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from msgspec.structs import replace

from optrace.model.dtypes import DTYPES, DType, numpy_dtype
from optrace.model.elements import Array, apply_conj_and_neg_flags
from optrace.model.errors import Unsupported
from optrace.model.fingerprints import PROJECTION_COUNT, ValueFingerprint, pack_projections
from optrace.model.protocols.reducing import DeviceReducing
from optrace.model.record import Tensor
from optrace.runtime import adapters
from optrace.runtime.fingerprints.host import HOST_MATH
from optrace.runtime.fingerprints.shortcuts import FingerprintShortcut, shortcut_for
from optrace.runtime.fingerprints.sums import PieceReader
from optrace.runtime.fingerprints.unusual import format_hash, take_fingerprint
from optrace.runtime.rows.live import read_elements

_OF_NO_VALUES = ValueFingerprint(0.0, 0.0, 0.0, 0.0, format_hash(0), pack_projections([0.0] * PROJECTION_COUNT, True))
_MOST_COPIED_VALUES = 1 << 20  # A larger array with gaps or in another order is read in pieces.


def fingerprint_array(array: Array, dtype: DType) -> ValueFingerprint:
    """Return the fingerprint of an array on the host, whose values have this dtype."""
    if not array.size:
        return _OF_NO_VALUES
    if dtype.kind == "complex":
        array = _as_real_pairs(array.astype(np.complex128 if dtype.name == "complex128" else np.complex64, copy=False))
    if dtype.name == "uint64":  # As int64, the largest values would be negative. That matters to all but the hash.
        bits_hash = fingerprint_array(array, DTYPES["int64"]).hash
        return replace(fingerprint_array(array, DTYPES["float64"]), hash=bits_hash)
    shortcut = _shortcut_for(array.size, dtype)
    if shortcut is not None and (array.flags.c_contiguous or array.size <= _MOST_COPIED_VALUES):
        fingerprint = shortcut.take(np.ascontiguousarray(array).reshape(-1))
        if fingerprint is not None:
            return fingerprint
    return _take_by_general_method(array, dtype)


def _take_by_general_method(array: Array, dtype: DType) -> ValueFingerprint:
    if array.flags.c_contiguous:
        array = array.reshape(-1)  # Its pieces are then whole rows of the grid of weights, and need no padding.
    with np.errstate(all="ignore"):  # The program may have made NumPy's warnings into errors.
        return take_fingerprint(PieceReader(HOST_MATH, array, _working_dtype(dtype)))


def _shortcut_for(count: int, dtype: DType) -> FingerprintShortcut | None:
    if _working_dtype(dtype) == "float64":
        return None
    return shortcut_for(count, has_integers=not dtype.is_float_or_complex)


def _as_real_pairs(array: Array) -> Array:
    return array[..., np.newaxis].view(array.real.dtype)


def _working_dtype(dtype: DType) -> str:
    """Return the dtype to which values are widened. Equal values then get one hash, as in bfloat16 and in float32."""
    if not dtype.is_float_or_complex:
        return "int64"
    return "float64" if dtype.name in ("float64", "complex128") else "float32"


class FingerprintReader:
    """Takes the fingerprint of any tensor that fits the description `tensor`. How to do so is chosen once."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._dtype = DTYPES[tensor.dtype]
        self._adapter = adapters.load(tensor.framework)
        self._size = tensor.nbytes
        # This adapter can give a view of a tensor's bytes, which is quicker than making an array.
        self._lender = adapters.adapter_with_raw_bytes(tensor.framework)
        self._shortcut = _shortcut_for(tensor.count, self._dtype)
        # This returns a tensor's fingerprint, or raises `Unsupported` if the tensor cannot be read.
        self.read: Callable[[Any], ValueFingerprint] = self._choose_method()

    def _choose_method(self) -> Callable[[Any], ValueFingerprint]:
        tensor = self._tensor
        if tensor.unsupported:  # This says what kind of tensor it is, if optrace cannot handle that kind.
            return self._refuse
        if not tensor.count:
            return lambda _: _OF_NO_VALUES
        if tensor.rows is not None:  # Only the rows that `Arg(rows=...)` names are read, and they are few.
            return self._read_on_host
        is_on_host = tensor.device.partition(":")[0] == "cpu" and tensor.sharding is None
        if not is_on_host and hasattr(self._adapter, "computing_on"):
            return self._read_on_device
        is_plain_memory = tensor.is_contiguous and {"neg", "conj", "big_endian"}.isdisjoint(tensor.traits)
        needs_no_conversion = self._dtype.kind != "complex" and self._dtype.name != "uint64"
        if is_on_host and is_plain_memory and needs_no_conversion and self._lender and self._shortcut:
            self._numpy_dtype = numpy_dtype(tensor.dtype)
            return self._read_borrowed
        return self._read_on_host

    def _refuse(self, live_tensor: Any) -> ValueFingerprint:
        raise Unsupported(f"it is {self._tensor.unsupported}")

    def _read_borrowed(self, live_tensor: Any) -> ValueFingerprint:
        """Return the fingerprint of a contiguous tensor on the host, from a view of its bytes."""
        assert self._lender is not None and self._shortcut is not None
        memory = self._lender.borrow(live_tensor, self._size)
        if memory is None:
            return self._read_on_host(live_tensor)
        values = np.frombuffer(memory, self._numpy_dtype)
        return self._shortcut.take(values) or _take_by_general_method(values, self._dtype)

    def _read_on_host(self, live_tensor: Any) -> ValueFingerprint:
        return fingerprint_array(
            apply_conj_and_neg_flags(read_elements(live_tensor, self._tensor), self._tensor), self._dtype
        )

    def _read_on_device(self, live_tensor: Any) -> ValueFingerprint:
        computing = cast("DeviceReducing", self._adapter).computing_on(live_tensor)
        with computing as (arrays, values), np.errstate(all="ignore"):
            reader = PieceReader(arrays, values, _working_dtype(self._dtype))
            return take_fingerprint(reader)
