"""Shortcuts: quick ways to compute the fingerprint of a vector on the CPU.

A fingerprint is a few statistics of a tensor's values: their extremes, mean and norm, a hash, and some weighted sums
that are called projections. The *general method*, in another module, can compute it for any tensor. But most results of
a model that generates text are short, and each call of NumPy then costs more than its work. So a shortcut is prepared
for one length of vector, and makes as few calls as it can. It gives the same result as the general method.

A shortcut returns None for *unusual* values, which need the general method: NaN, +Inf, huge or tiny values, and the
very negative values that fill an attention mask. A *block* is `BLOCK_SIZE` values, the most that are summed at once.
"""

import math
import struct
from contextvars import Context, copy_context
from functools import lru_cache
from typing import Protocol

import numpy as np

from optrace.model.elements import Array
from optrace.model.fingerprints import PROJECTION_COUNT, ValueFingerprint, pack_projections
from optrace.runtime.fingerprints.unusual import are_usual_extremes, format_hash
from optrace.runtime.fingerprints.vector_sums import BLOCK_SIZE, hash_of_places, summer_for, weights_of_first_rows

_LARGEST_EXACT_INTEGER = 2**24  # in float32
_FLOAT32 = np.dtype(np.float32)
_pack_float32 = struct.Struct("<f").pack
_BITS_OF_MINUS_INF = int.from_bytes(_pack_float32(-math.inf), "little", signed=True)


def _copy_context_without_warnings() -> Context:
    with np.errstate(all="ignore"):
        return copy_context()


# The program may have made NumPy's warnings into errors. Running in a copy of this context is quicker than `errstate`.
# NumPy 1 does not read the context, but it has no warnings for the functions that the shortcuts call.
_WITHOUT_WARNINGS = Context().run(_copy_context_without_warnings)


class FingerprintShortcut(Protocol):
    """Computes the fingerprints of vectors of one length. Their values are integers, or floats of up to 32 bits."""

    def take(self, values: Array) -> ValueFingerprint | None:
        """Return the fingerprint of a contiguous vector, or None if its values need the general method."""


@lru_cache(1024)
def shortcut_for(count: int, has_integers: bool) -> FingerprintShortcut | None:
    """Return the shortcut for vectors of this length, if there is one. Booleans count as integers."""
    if count == 1:
        return _SingleValueShortcut(has_integers)
    if count <= BLOCK_SIZE:
        return _ShortVectorShortcut(count, has_integers)
    return None if has_integers else _LongVectorShortcut()


class _SingleValueShortcut:
    """The shortcut for one value, such as a loss or a flag. Python computes its fingerprint more quickly than NumPy."""

    def __init__(self, has_integers: bool) -> None:
        projection_weights, hash_weights = weights_of_first_rows()
        self._has_integers = has_integers
        self._projection_weights: list[float] = projection_weights[0, :PROJECTION_COUNT].tolist()
        self._hash_weight = int(hash_weights[0])

    def take(self, values: Array) -> ValueFingerprint | None:
        value = float(values.item())
        if not are_usual_extremes(value, value):
            return None
        hashed = int(value) if self._has_integers else int.from_bytes(_pack_float32(value), "little", signed=True)
        projections = pack_projections([value * weight for weight in self._projection_weights], is_float32=True)
        return ValueFingerprint(value, value, value, abs(value), format_hash(hashed * self._hash_weight), projections)


class _ShortVectorShortcut:
    """The shortcut for vectors that fit in one block."""

    def __init__(self, count: int, has_integers: bool) -> None:
        self._count = count
        self._has_integers = has_integers
        self._sum = summer_for(count).sum  # returns the projections, the plain sum and the hash

    def take(self, values: Array) -> ValueFingerprint | None:
        return _WITHOUT_WARNINGS.copy().run(self._take, values)

    def _take(self, values: Array) -> ValueFingerprint | None:
        floats = values if values.dtype is _FLOAT32 else values.astype(_FLOAT32)
        low = floats.item(floats.argmin())  # `argmin` is several times quicker to call than `min`.
        high = floats.item(floats.argmax())
        if not are_usual_extremes(low, high):
            return self._take_with_minus_inf(floats, high) if low == -math.inf else None
        if self._has_integers and max(high, -low) >= _LARGEST_EXACT_INTEGER:
            return None
        projections, total, total_hash = self._sum(floats, self._has_integers)
        norm = math.sqrt(floats.dot(floats))
        return ValueFingerprint(low, high, total / self._count, norm, format_hash(total_hash), projections)

    def _take_with_minus_inf(self, floats: Array, high: float) -> ValueFingerprint | None:
        """Return the fingerprint of a vector that has -Inf, as an attention mask or filtered logits do.

        Return None if its other values are unusual. All statistics but the hash leave the -Inf values out.
        """
        (places,) = (floats == -math.inf).nonzero()
        finite = floats.copy()
        finite[places] = high  # so that they cannot be the minimum
        low = finite.item(finite.argmin())
        if not are_usual_extremes(low, high):
            return None
        finite[places] = 0  # so that they add nothing to the sums
        projections, total, finite_hash = self._sum(finite, False)  # False: the values are not integers
        places_hash = hash_of_places(places)
        return ValueFingerprint(
            min=low,
            max=high,
            mean=total / (self._count - places.size),
            norm=math.sqrt(finite.dot(finite)),
            hash=format_hash(finite_hash + _BITS_OF_MINUS_INF * places_hash),  # The hash is a weighted sum of bits.
            projections=projections,
            minus_inf=places.size,
            gaps_hash=format_hash(places_hash),  # says where the values are that were left out
        )


class _LongVectorShortcut:
    """The shortcut for long vectors of floats. It finishes each block while that block is in the CPU's cache."""

    def take(self, values: Array) -> ValueFingerprint | None:
        return _WITHOUT_WARNINGS.copy().run(self._take, values)

    def _take(self, values: Array) -> ValueFingerprint | None:
        low, high = math.inf, -math.inf
        total = squares = 0.0
        total_hash = 0
        projections_of_blocks = bytearray()
        for block_number, start in enumerate(range(0, values.size, BLOCK_SIZE)):
            floats = values[start : start + BLOCK_SIZE].astype(_FLOAT32, copy=False)
            squares += float(floats.dot(floats))
            if not math.isfinite(squares):
                return None
            low = min(low, floats.item(floats.argmin()))
            high = max(high, floats.item(floats.argmax()))
            block_projections, block_total, block_hash = summer_for(floats.size, block_number).sum(floats, False)
            projections_of_blocks += block_projections
            total += block_total
            total_hash += block_hash
        if not are_usual_extremes(low, high):
            return None
        table = np.frombuffer(projections_of_blocks, _FLOAT32).reshape(-1, PROJECTION_COUNT)
        projections = pack_projections(table.sum(0, np.float64).tolist(), is_float32=True)
        mean = total / values.size
        return ValueFingerprint(low, high, mean, math.sqrt(squares), format_hash(total_hash), projections)
