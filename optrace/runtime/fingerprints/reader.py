"""Computing the fingerprint of a program's tensor, or of a NumPy array, by the quickest method that fits it.

A fingerprint is a few statistics of the values: their extremes, mean and norm, a hash, and some weighted sums that are
called projections. There are two methods, which give the same result. A *shortcut* handles most tensors on the CPU (the
host). The *general method* reads the values piece by piece, and handles all other tensors, also on devices.

A *live* tensor is the framework's own object, a `Tensor` is its description, and an `Array` is a NumPy array. An
adapter is optrace's plugin for one framework.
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

_ZERO_PROJECTIONS = pack_projections([0.0] * PROJECTION_COUNT, is_float32=True)
_EMPTY_FINGERPRINT = ValueFingerprint(0.0, 0.0, 0.0, 0.0, format_hash(0), _ZERO_PROJECTIONS)
# A shortcut needs a contiguous array. Any other array is copied for it, but only if it has at most this many values.
_MOST_COPIED_VALUES = 1 << 20


def fingerprint_array(array: Array, dtype: DType) -> ValueFingerprint:
    """Return the fingerprint of an array on the host, whose values have this dtype."""
    if not array.size:
        return _EMPTY_FINGERPRINT
    if dtype.kind == "complex":
        array = _as_real_pairs(array.astype(np.complex128 if dtype.name == "complex128" else np.complex64, copy=False))
    # As int64, the largest uint64 values would be negative. So only the hash uses int64, and the rest uses float64.
    if dtype.name == "uint64":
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
        array = array.reshape(-1)  # A flat array can be cut into pieces of the best size, which need no padding.
    with np.errstate(all="ignore"):  # The program may have made NumPy's warnings into errors.
        return take_fingerprint(PieceReader(HOST_MATH, array, _working_dtype(dtype)))


def _shortcut_for(count: int, dtype: DType) -> FingerprintShortcut | None:
    if _working_dtype(dtype) == "float64":
        return None
    return shortcut_for(count, has_integers=not dtype.is_float_or_complex)


def _as_real_pairs(array: Array) -> Array:
    return array[..., np.newaxis].view(array.real.dtype)


def _working_dtype(dtype: DType) -> str:
    """Return the dtype to which values are converted before they are summed.

    Narrow dtypes are widened, so equal values get the same hash in bfloat16 as in float32, for example.
    """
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
        # The adapter again, if its `borrow` can give a view of a tensor's bytes. That is quicker than making an array.
        self._raw_bytes_adapter = adapters.adapter_with_raw_bytes(tensor.framework)
        self._shortcut = _shortcut_for(tensor.count, self._dtype)
        # This returns a tensor's fingerprint, or raises `Unsupported` if the tensor cannot be read.
        self.read: Callable[[Any], ValueFingerprint] = self._choose_method()

    def _choose_method(self) -> Callable[[Any], ValueFingerprint]:
        tensor = self._tensor
        if tensor.unsupported:  # This says what kind of tensor it is, if optrace cannot handle that kind.
            return self._raise_unsupported
        if not tensor.count:
            return lambda _: _EMPTY_FINGERPRINT
        if tensor.rows is not None:  # The user has named the few rows to read, with `Arg(rows=...)`.
            return self._read_on_host
        # `sharding` is set if the tensor is spread over several devices.
        is_on_host = tensor.device.partition(":")[0] == "cpu" and tensor.sharding is None
        if not is_on_host and hasattr(self._adapter, "computing_on"):
            return self._read_on_device
        # These traits say that the bytes in memory must be negated, conjugated or swapped to give the values.
        is_plain_memory = tensor.is_contiguous and {"neg", "conj", "big_endian"}.isdisjoint(tensor.traits)
        needs_no_conversion = self._dtype.kind != "complex" and self._dtype.name != "uint64"
        if is_on_host and is_plain_memory and needs_no_conversion and self._raw_bytes_adapter and self._shortcut:
            self._numpy_dtype = numpy_dtype(tensor.dtype)
            return self._read_raw_bytes
        return self._read_on_host

    def _raise_unsupported(self, live_tensor: Any) -> ValueFingerprint:
        raise Unsupported(f"it is {self._tensor.unsupported}")

    def _read_raw_bytes(self, live_tensor: Any) -> ValueFingerprint:
        """Return the fingerprint of a contiguous tensor on the host, from a view of its bytes."""
        assert self._raw_bytes_adapter is not None and self._shortcut is not None
        memory = self._raw_bytes_adapter.borrow(live_tensor, self._size)
        if memory is None:
            return self._read_on_host(live_tensor)
        values = np.frombuffer(memory, self._numpy_dtype)
        return self._shortcut.take(values) or _take_by_general_method(values, self._dtype)

    def _read_on_host(self, live_tensor: Any) -> ValueFingerprint:
        elements = read_elements(live_tensor, self._tensor)
        return fingerprint_array(apply_conj_and_neg_flags(elements, self._tensor), self._dtype)

    def _read_on_device(self, live_tensor: Any) -> ValueFingerprint:
        # The context gives the device's array operations, and the tensor in a form that they accept.
        computing = cast("DeviceReducing", self._adapter).computing_on(live_tensor)
        with computing as (arrays, values), np.errstate(all="ignore"):
            reader = PieceReader(arrays, values, _working_dtype(self._dtype))
            return take_fingerprint(reader)
