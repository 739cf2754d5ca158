"""Making a tensor's fingerprint from its sums, with further passes over the values if they are unusual.

Values are *unusual* if one is not finite, if their squares would overflow or underflow, or if some are mask values. A
*mask value* is a hugely negative number that a program fills in, as for attention. It would hide all other values in a
sum, so the fingerprint's projections, which are weighted sums, leave it out. A *gap* is a place that they leave out: a
NaN, an Inf or a mask value. The *peak* is the largest absolute value.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from msgspec.structs import replace

from optrace.model.fingerprints import ValueFingerprint, pack_projections
from optrace.runtime.fingerprints.sums import PieceReader, WeightedSums

_Test: TypeAlias = Callable[[Any], Any]  # takes a piece of the values, and returns a flag for each

_SMALLEST_MASK_SIZE = 6e4  # just under the largest float16, whose negative is a common mask value
_SMALLEST_SAFE_PEAK = 1e-12  # The squares that matter to the norm do not underflow if some value is this large.
_LARGEST_SAFE_PEAK = 1e12  # A sum of such squares does not overflow.
_MASK_SPREAD = 0.02  # A mask value has scores added to it, so it may be this much smaller than the lowest value.
_MASK_DOMINANCE = 32  # A mask value is at least this many times larger than any other value.


def format_hash(total: int) -> str:
    return f"{total & 0xFFFF_FFFF_FFFF_FFFF:016x}"


def are_usual_extremes(lowest: float, highest: float) -> bool:
    """Return whether plain sums are enough for values with this minimum and maximum, which are NaN if any value is."""
    if lowest >= -_SMALLEST_MASK_SIZE and _SMALLEST_SAFE_PEAK < highest < _LARGEST_SAFE_PEAK:
        return True  # Nearly all tensors end here, which saves two calls for each.
    return _is_safe_peak(max(highest, -lowest)) and not _may_be_mask_value(lowest, highest)


def _is_safe_peak(peak: float) -> bool:
    return _SMALLEST_SAFE_PEAK < peak < _LARGEST_SAFE_PEAK or peak == 0


def take_fingerprint(reader: PieceReader) -> ValueFingerprint:
    """Return the fingerprint of a tensor that is not empty."""
    sums = reader.sum()
    bits_hash = format_hash(sums.hash)
    if reader.dtype == "int64" or are_usual_extremes(sums.min, sums.max):
        return _from_sums(sums, reader.count, bits_hash, scale=1.0, is_float32=reader.dtype == "float32")
    return _take_with_gaps(reader, sums, bits_hash)


def _from_sums(sums: WeightedSums, count: int, bits_hash: str, scale: float, is_float32: bool) -> ValueFingerprint:
    """Return the fingerprint of `count` values that were divided by `scale` before they were summed."""
    norm = min(math.sqrt(sums.squares) * scale, sys.float_info.max)
    projections = pack_projections([projection * scale for projection in sums.projections], is_float32)
    mean = sums.total / max(count, 1) * scale
    return ValueFingerprint(sums.min * scale, sums.max * scale, mean, norm, bits_hash, projections)


def _may_be_mask_value(lowest: float, highest: float) -> bool:
    return lowest < -_SMALLEST_MASK_SIZE and highest < -lowest / _MASK_DOMINANCE


def _take_with_gaps(reader: PieceReader, sums: WeightedSums, bits_hash: str) -> ValueFingerprint:
    """Return the fingerprint of any float values, however unusual. `sums` are those of all the values."""
    nan = reader.count_where(_is_nan) if math.isnan(sums.max) else 0
    plus_inf = 0 if sums.max < math.inf else reader.count_where(lambda piece: piece == math.inf)
    minus_inf = 0 if sums.min > -math.inf else reader.count_where(lambda piece: piece == -math.inf)
    finite = _take_where(reader, _is_finite, reader.count - nan - plus_inf - minus_inf)
    fingerprint = replace(finite, hash=bits_hash, nan=nan, plus_inf=plus_inf, minus_inf=minus_inf)
    highest_gap = -math.inf
    if _may_be_mask_value(finite.min, finite.max):
        highest_mask = finite.min * (1 - _MASK_SPREAD)
        very_low = reader.count_where(lambda piece: piece <= highest_mask)
        # If some values are neither very low nor small, then the values are merely spread widely.
        if very_low == reader.count_where(lambda piece: piece <= finite.min / _MASK_DOMINANCE):
            highest_gap = highest_mask
            fingerprint = _without_mask_values(reader, fingerprint, very_low - minus_inf, highest_mask)
    if fingerprint.nan or fingerprint.inf or fingerprint.masked:
        return replace(fingerprint, gaps_hash=_hash_gaps(reader, fingerprint, highest_gap))
    return fingerprint


def _without_mask_values(
    reader: PieceReader, fingerprint: ValueFingerprint, masked: int, highest_mask: float
) -> ValueFingerprint:
    """Return the fingerprint with projections that leave out its `masked` mask values."""
    count = reader.count - fingerprint.nan - fingerprint.inf - masked
    unmasked = _take_where(reader, lambda piece: (piece > highest_mask) & (piece < math.inf), count)
    return replace(fingerprint, projections=unmasked.projections, masked=masked, unmasked_norm=unmasked.norm)


def _take_where(reader: PieceReader, is_included: _Test, count: int) -> ValueFingerprint:
    """Return the fingerprint, without a hash, of the `count` finite values that `is_included` selects."""
    where = reader.arrays.where
    sums = reader.sum(lambda piece: where(is_included(piece), piece, 0.0), with_hash=False)
    low = sums.min
    high = sums.max
    # The other values have counted as zeros, which may have become an extreme.
    if count and low == 0:
        low = reader.sum(lambda piece: where(is_included(piece), piece, high), with_hash=False).min
    elif count and high == 0:
        high = reader.sum(lambda piece: where(is_included(piece), piece, low), with_hash=False).max
    peak = max(high, -low)
    # The values are divided twice by a power of two, since the square of that may be too large for their dtype.
    root_of_scale = 1.0
    if not _is_safe_peak(peak):
        _, exponent = math.frexp(peak)
        root_of_scale = 2.0 ** ((exponent - 1) // 2)
        sums = reader.sum(lambda piece: where(is_included(piece), piece, 0.0) / root_of_scale / root_of_scale, False)
    return replace(_from_sums(sums, count, "", root_of_scale * root_of_scale, is_float32=False), min=low, max=high)


def _hash_gaps(reader: PieceReader, fingerprint: ValueFingerprint, highest_gap: float) -> str:
    """Return a hash of the places of NaN, of +Inf, and of the values up to `highest_gap`. All dtypes give one hash."""
    total = 0
    if fingerprint.minus_inf or fingerprint.masked:
        total += reader.hash_where(lambda piece: piece <= highest_gap)
    if fingerprint.plus_inf:
        total += 2 * reader.hash_where(lambda piece: piece == math.inf)
    if fingerprint.nan:
        total += 3 * reader.hash_where(_is_nan)
    return format_hash(total)


def _is_nan(piece: Any) -> Any:
    return piece != piece  # Every framework spells this test alike.


def _is_finite(piece: Any) -> Any:
    return abs(piece) < math.inf
