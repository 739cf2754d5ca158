"""Taking the fingerprint of a program's tensor, or of a NumPy array, in the quickest way that fits it.

A fingerprint is a few numbers that stand for the values, such as their norm and a hash. A `Tensor` is the description
of a framework's tensor, and an `Array` is a NumPy array.

A fingerprint's *projections* are sums of the values with fixed random weights, which are laid out as a *grid*. A
`PieceReader` takes those sums over one part of a tensor at a time. A *shortcut* does so more quickly for a short vector
of *usual* values: finite ones that are neither huge nor tiny. `HOST_MATH` has NumPy's operations for this, and
`computing_on` gives those of a device. A dtype is `inexact` if it is a float or a complex one. A *live* tensor is a
framework's own object.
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
from optrace.runtime.fingerprints.shortcuts import shortcut_for
from optrace.runtime.fingerprints.sums import PieceReader
from optrace.runtime.fingerprints.unusual import format_hash, take_fingerprint
from optrace.runtime.rows.live import read_elements

_OF_NO_VALUES = ValueFingerprint(0.0, 0.0, 0.0, 0.0, format_hash(0), pack_projections([0.0] * PROJECTION_COUNT, True))
_FLOAT32 = np.dtype(np.float32)


def fingerprint_array(array: Array, dtype: DType) -> ValueFingerprint:
    """Return the fingerprint of an array on the host, whose values have this dtype."""
    if not array.size:
        return _OF_NO_VALUES
    if dtype.kind == "complex":
        array = _as_real_pairs(array.astype(np.complex128 if dtype.name == "complex128" else np.complex64, copy=False))
    if dtype.name == "uint64":  # As int64, the largest values would be negative. That matters to all but the hash.
        bits_hash = fingerprint_array(array, DTYPES["int64"]).hash
        return replace(fingerprint_array(array, DTYPES["float64"]), hash=bits_hash)
    working_dtype = _working_dtype(dtype)
    fingerprint = _take_shortcut(array, working_dtype)
    if fingerprint is not None:
        return fingerprint
    if array.flags.c_contiguous:
        array = array.reshape(-1)  # Its pieces are then whole rows of the grid of weights, and need no padding.
    with np.errstate(all="ignore"):  # The program may have made NumPy's warnings into errors.
        return take_fingerprint(PieceReader(HOST_MATH, array, working_dtype))


def _take_shortcut(array: Array, working_dtype: str) -> ValueFingerprint | None:
    """Return the fingerprint of a small array of usual values, or else None."""
    shortcut = shortcut_for(array.size)
    if shortcut is None or working_dtype == "float64":
        return None
    values = array.astype(working_dtype, order="C", copy=False).reshape(-1)
    return shortcut.take(values) if working_dtype == "float32" else shortcut.take(values.astype(_FLOAT32), values)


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
        # A lender is an adapter that can give a view of a tensor's bytes, which is quicker than making an array.
        self._lender = adapters.adapter_with_raw_bytes(tensor.framework)
        self._shortcut = shortcut_for(tensor.count) if tensor.dtype == "float32" else None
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
        if is_on_host and is_plain_memory and self._lender is not None:
            return self._read_borrowed
        return self._read_on_host

    def _refuse(self, live_tensor: Any) -> ValueFingerprint:
        raise Unsupported(f"it is {self._tensor.unsupported}")

    def _read_borrowed(self, live_tensor: Any) -> ValueFingerprint:
        """Return the fingerprint of a contiguous tensor on the host, from a view of its bytes."""
        assert self._lender is not None
        memory = self._lender.borrow(live_tensor, self._size)
        if memory is None:
            return self._read_on_host(live_tensor)
        values = np.frombuffer(memory, _FLOAT32 if self._shortcut else numpy_dtype(self._dtype.name))
        fingerprint = None if self._shortcut is None else self._shortcut.take(values)
        return fingerprint or fingerprint_array(values, self._dtype)

    def _read_on_host(self, live_tensor: Any) -> ValueFingerprint:
        # A tensor may have a flag that says that its memory is to be negated or conjugated.
        return fingerprint_array(
            apply_conj_and_neg_flags(read_elements(live_tensor, self._tensor), self._tensor), self._dtype
        )

    def _read_on_device(self, live_tensor: Any) -> ValueFingerprint:
        computing = cast("DeviceReducing", self._adapter).computing_on(live_tensor)
        with computing as (arrays, values), np.errstate(all="ignore"):
            reader = PieceReader(arrays, values, _working_dtype(self._dtype))
            return take_fingerprint(reader)
