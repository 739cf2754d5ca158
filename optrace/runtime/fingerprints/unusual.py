"""Making a tensor's fingerprint from its sums, with further passes over the values if they are unusual.

A fingerprint is a few statistics of a tensor's values: their extremes, mean and norm, a hash, and some weighted sums
that are called *projections*. A `PieceReader` computes the sums, one piece of the tensor at a time.

Values are *unusual* if one is not finite, if their squares would overflow or underflow, or if some are mask values. A
*mask value* is a hugely negative number that a program fills in, as in an attention mask. It would hide all other
values in a sum, so the projections leave it out. A *gap* is any position that the projections leave out: that of a NaN,
an Inf or a mask value. The *peak* is the largest absolute value.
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
# A program adds attention scores to its mask values, so they may differ from the lowest value by this fraction of it.
_MASK_SPREAD = 0.02
_MASK_DOMINANCE = 32  # In size, a mask value is at least this many times larger than any other value.


def format_hash(total: int) -> str:
    return f"{total & 0xFFFF_FFFF_FFFF_FFFF:016x}"


def are_usual_extremes(lowest: float, highest: float) -> bool:
    """Return whether values with this minimum and maximum are not unusual. A NaN for either one is unusual."""
    if lowest >= -_SMALLEST_MASK_SIZE and _SMALLEST_SAFE_PEAK < highest < _LARGEST_SAFE_PEAK:
        return True  # This quick test covers nearly all tensors.
    return _is_safe_peak(max(highest, -lowest)) and not _may_be_mask_value(lowest, highest)


def _is_safe_peak(peak: float) -> bool:
    return _SMALLEST_SAFE_PEAK < peak < _LARGEST_SAFE_PEAK or peak == 0


def take_fingerprint(reader: PieceReader) -> ValueFingerprint:
    """Return the fingerprint of a tensor that is not empty."""
    sums = reader.sum()
    bits_hash = format_hash(sums.hash)
    if reader.dtype == "int64" or are_usual_extremes(sums.min, sums.max):
        return _from_sums(sums, reader.count, bits_hash, scale=1.0, is_float32=reader.dtype == "float32")
    return _take_from_unusual_values(reader, sums, bits_hash)


def _from_sums(sums: WeightedSums, count: int, bits_hash: str, scale: float, is_float32: bool) -> ValueFingerprint:
    """Return the fingerprint of `count` values that were divided by `scale` before they were summed."""
    norm = min(math.sqrt(sums.squares) * scale, sys.float_info.max)
    projections = pack_projections([projection * scale for projection in sums.projections], is_float32)
    mean = sums.total / max(count, 1) * scale
    return ValueFingerprint(sums.min * scale, sums.max * scale, mean, norm, bits_hash, projections)


def _may_be_mask_value(lowest: float, highest: float) -> bool:
    return lowest < -_SMALLEST_MASK_SIZE and highest < -lowest / _MASK_DOMINANCE


def _take_from_unusual_values(reader: PieceReader, sums: WeightedSums, bits_hash: str) -> ValueFingerprint:
    """Return the fingerprint of any float values, however unusual. `sums` are those of all the values."""
    nan = reader.count_where(_is_nan) if math.isnan(sums.max) else 0
    plus_inf = 0 if sums.max < math.inf else reader.count_where(lambda piece: piece == math.inf)
    minus_inf = 0 if sums.min > -math.inf else reader.count_where(lambda piece: piece == -math.inf)
    # This is the fingerprint of the finite values alone.
    finite = _take_where(reader, _is_finite, reader.count - nan - plus_inf - minus_inf)
    fingerprint = replace(finite, hash=bits_hash, nan=nan, plus_inf=plus_inf, minus_inf=minus_inf)
    highest_left_out = -math.inf
    if _may_be_mask_value(finite.min, finite.max):
        highest_mask = finite.min * (1 - _MASK_SPREAD)
        very_low_count = reader.count_where(lambda piece: piece <= highest_mask)
        # The very low values are mask values only if all other values are much nearer to zero. If some values lie in
        # between, then the values are merely spread widely.
        if very_low_count == reader.count_where(lambda piece: piece <= finite.min / _MASK_DOMINANCE):
            highest_left_out = highest_mask
            fingerprint = _without_mask_values(reader, fingerprint, very_low_count - minus_inf, highest_mask)
    if fingerprint.nan or fingerprint.inf or fingerprint.masked:
        return replace(fingerprint, gaps_hash=_hash_gaps(reader, fingerprint, highest_left_out))
    return fingerprint


def _without_mask_values(
    reader: PieceReader, fingerprint: ValueFingerprint, masked: int, highest_mask: float
) -> ValueFingerprint:
    """Return the fingerprint with projections that leave out the mask values. `masked` is how many there are."""
    count = reader.count - fingerprint.nan - fingerprint.inf - masked
    unmasked = _take_where(reader, lambda piece: (piece > highest_mask) & (piece < math.inf), count)
    return replace(fingerprint, projections=unmasked.projections, masked=masked, unmasked_norm=unmasked.norm)


def _take_where(reader: PieceReader, is_included: _Test, count: int) -> ValueFingerprint:
    """Return the fingerprint, without a hash, of the `count` finite values that `is_included` selects."""
    where = reader.arrays.where
    sums = reader.sum(lambda piece: where(is_included(piece), piece, 0.0), with_hash=False)
    low = sums.min
    high = sums.max
    # The excluded values were replaced by zeros, so an extreme of 0 may be false. Compute it again without those zeros.
    if count and low == 0:
        low = reader.sum(lambda piece: where(is_included(piece), piece, high), with_hash=False).min
    elif count and high == 0:
        high = reader.sum(lambda piece: where(is_included(piece), piece, low), with_hash=False).max
    peak = max(high, -low)
    # If the squares would overflow or underflow, sum the values again after dividing them by a scale near the peak. The
    # scale itself may not fit in their dtype, so they are divided twice by its square root, which is a power of two.
    root_of_scale = 1.0
    if not _is_safe_peak(peak):
        _, exponent = math.frexp(peak)
        root_of_scale = 2.0 ** ((exponent - 1) // 2)
        sums = reader.sum(
            lambda piece: where(is_included(piece), piece, 0.0) / root_of_scale / root_of_scale, with_hash=False
        )
    return replace(_from_sums(sums, count, "", root_of_scale * root_of_scale, is_float32=False), min=low, max=high)


def _hash_gaps(reader: PieceReader, fingerprint: ValueFingerprint, highest_left_out: float) -> str:
    """Return a hash of the positions of the gaps: NaN, +Inf, and the values up to `highest_left_out`.

    The hash does not depend on the tensor's dtype.
    """
    total = 0
    if fingerprint.minus_inf or fingerprint.masked:
        total += reader.hash_where(lambda piece: piece <= highest_left_out)
    if fingerprint.plus_inf:
        total += 2 * reader.hash_where(lambda piece: piece == math.inf)
    if fingerprint.nan:
        total += 3 * reader.hash_where(_is_nan)
    return format_hash(total)


def _is_nan(piece: Any) -> Any:
    return piece != piece  # Only a NaN differs from itself, and this test works in every framework.


def _is_finite(piece: Any) -> Any:
    return abs(piece) < math.inf
