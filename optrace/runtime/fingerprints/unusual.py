"""Making a fingerprint from a tensor's sums, with further passes over the values if they are unusual.

Values are *unusual* if one is not finite, if their squares would overflow or underflow, or if some are mask values.
A *mask value* is a hugely negative number that a program fills in, as for attention. It would hide all other values in
a sum, so the projections leave it out. A *gap* is a place that they leave out: a NaN, an Inf or a mask value.

A `PieceReader` reduces one tensor on its own device, piece by piece. Its `arrays` has the operations for that device.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from optrace.model.fingerprints import ValueFingerprint, pack_projections
from optrace.runtime.fingerprints.sums import PieceReader, WeightedSums

_SMALLEST_MASK_SIZE = 6e4  # just under the largest float16, whose negative is a common mask value
_SMALLEST_SAFE_PEAK = 1e-12  # The squares that matter to the norm do not underflow if some value is this large.
_LARGEST_SAFE_PEAK = 1e12  # A sum of such squares does not overflow.
_MASK_SPREAD = 0.02  # A mask value has scores added to it, so it may be this much smaller than the lowest value.
_MASK_DOMINANCE = 32  # A mask value is at least this many times larger than any other value.


def format_hash(total: int) -> str:
    return f"{total & 0xFFFF_FFFF_FFFF_FFFF:016x}"


def are_usual_extremes(lowest: float, highest: float) -> bool:
    """Return whether plain sums are enough for values with this minimum and maximum, which are NaN if any value is."""
    peak = max(highest, -lowest)
    is_safe = _SMALLEST_SAFE_PEAK < peak < _LARGEST_SAFE_PEAK or peak == 0
    return is_safe and (lowest > -_SMALLEST_MASK_SIZE or not _may_be_mask_value(lowest, highest))


def take_fingerprint(reader: PieceReader) -> ValueFingerprint:
    """Return the fingerprint of a tensor that is not empty."""
    sums = reader.sum()
    if reader.dtype == "int64":
        return _from_sums(sums, reader.count, sums.hash, scale=1.0)
    if not are_usual_extremes(sums.min, sums.max):
        return _take_with_gaps(reader, sums.hash)
    return _from_sums(sums, reader.count, sums.hash, scale=1.0, is_float32=reader.dtype == "float32")


def _from_sums(
    sums: WeightedSums, count: int, bits_hash: int, scale: float, is_float32: bool = False
) -> ValueFingerprint:
    """Return the fingerprint of `count` values that were divided by `scale` before they were summed."""
    norm = min(math.sqrt(sums.squares) * scale, sys.float_info.max)
    projections = pack_projections([projection * scale for projection in sums.projections], is_float32)
    mean = sums.total / max(count, 1) * scale
    return ValueFingerprint(sums.min * scale, sums.max * scale, mean, norm, format_hash(bits_hash), projections)


def _may_be_mask_value(lowest: float, highest: float) -> bool:
    return lowest < -_SMALLEST_MASK_SIZE and highest < -lowest / _MASK_DOMINANCE


def _take_with_gaps(reader: PieceReader, bits_hash: int) -> ValueFingerprint:
    """Return the fingerprint of any float values, however unusual."""
    nan, plus_inf, minus_inf = _count(
        reader, [_is_nan, lambda piece: piece == math.inf, lambda piece: piece == -math.inf]
    )
    finite = _take_where(reader, _is_finite, reader.count - nan - plus_inf - minus_inf, bits_hash)
    fingerprint = replace(finite, nan=nan, plus_inf=plus_inf, minus_inf=minus_inf)
    highest_gap = -math.inf
    if _may_be_mask_value(finite.min, finite.max):
        highest_mask = finite.min * (1 - _MASK_SPREAD)
        low, very_low = _count(
            reader, [lambda piece: piece <= finite.min / _MASK_DOMINANCE, lambda piece: piece <= highest_mask]
        )
        if low == very_low:  # Otherwise the values are merely spread widely.
            highest_gap = highest_mask
            fingerprint = _without_mask_values(reader, fingerprint, very_low - minus_inf, highest_mask)
    if fingerprint.nan or fingerprint.inf or fingerprint.masked:
        return replace(fingerprint, gaps_hash=_hash_gaps(reader, highest_gap))
    return fingerprint


def _without_mask_values(
    reader: PieceReader, fingerprint: ValueFingerprint, masked: int, highest_mask: float
) -> ValueFingerprint:
    """Return the fingerprint with projections that leave out its `masked` mask values."""
    count = reader.count - fingerprint.nan - fingerprint.inf - masked
    unmasked = _take_where(reader, lambda piece: (piece > highest_mask) & (piece < math.inf), count, 0)
    return replace(fingerprint, projections=unmasked.projections, masked=masked, unmasked_norm=unmasked.norm)


def _take_where(reader: PieceReader, is_included: Callable[[Any], Any], count: int, bits_hash: int) -> ValueFingerprint:
    """Return the fingerprint of the `count` finite values that `is_included` selects. The others count as zeros."""
    where = reader.arrays.where
    extremes = []
    for piece in reader.pieces():
        included = is_included(piece)
        extremes += [where(included, piece, math.inf).min(), where(included, piece, -math.inf).max()]
    lows, highs = reader.arrays.download(extremes).reshape(-1, 2).T
    low = float(lows.min()) if count else 0.0
    high = float(highs.max()) if count else 0.0
    # The values are divided twice by a power of two, since the square of that may be too large for their dtype.
    _, exponent = math.frexp(max(high, -low))
    root_of_scale = 2.0 ** ((exponent - 1) // 2)
    sums = reader.sum(lambda piece: where(is_included(piece), piece, 0.0) / root_of_scale / root_of_scale)
    return replace(_from_sums(sums, count, bits_hash, root_of_scale * root_of_scale), min=low, max=high)


def _count(reader: PieceReader, tests: list[Callable[[Any], Any]]) -> list[int]:
    """Return how many values pass each of the tests."""
    counts = [test(piece).sum() for piece in reader.pieces() for test in tests]
    return [int(total) for total in reader.arrays.download(counts).reshape(-1, len(tests)).sum(0)]


def _hash_gaps(reader: PieceReader, highest_gap: float) -> str:
    """Return a hash of the places of NaN, of +Inf, and of the values up to `highest_gap`. It is one for all dtypes."""
    cast = reader.arrays.cast

    def mark_gaps(piece: Any) -> Any:
        marks = cast(piece <= highest_gap, "int64") + 2 * cast(piece == math.inf, "int64")
        return marks + 3 * cast(_is_nan(piece), "int64")

    return format_hash(reader.hash_integers(mark_gaps))


def _is_nan(piece: Any) -> Any:
    return piece != piece  # Every framework spells this test alike.


def _is_finite(piece: Any) -> Any:
    return abs(piece) < math.inf
