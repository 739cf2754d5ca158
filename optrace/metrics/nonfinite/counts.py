"""Counting the NaNs and infinities in an array, and looking for the signs of a mask.

A mask is a tensor that a program fills with -Inf or a hugely negative number on purpose, so that softmax ignores those
positions.
"""

import math
from typing import NamedTuple

import numpy as np

from optrace.metrics.default.scale import MASK_MAGNITUDE
from optrace.metrics.tiles import tile_slices
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.model.fingerprints import ValueFingerprint


class NonFiniteCounts(NamedTuple):
    """How many of an array's values are not finite, and whether the array looks like a mask."""

    total: int = 0  # all the values, finite or not
    nan: int = 0
    plus_inf: int = 0
    minus_inf: int = 0
    mask_value: float = 0.0  # a finite, hugely negative value that seems to have been filled in; 0 if there is none
    has_masked_row: bool = False  # Some row is nothing but -Inf.
    is_additive_mask: bool = False  # The array has both zeros and -Inf, and nothing else.

    @property
    def has_inf(self) -> bool:
        return self.plus_inf > 0 or self.minus_inf > 0

    def __str__(self) -> str:
        counts = {"NaN": self.nan, "+Inf": self.plus_inf, "-Inf": self.minus_inf}
        listed = " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        return f"{listed} among {self.total:,} values"


def count_non_finite(array: Array) -> NonFiniteCounts:
    """Return the counts for a float or complex array. It is read in pieces, so that little memory is needed."""
    array = np.atleast_1d(array)
    nan = plus_inf = minus_inf = 0
    lowest = 0.0  # the lowest finite value so far
    lowest_count = 0
    with np.errstate(all="ignore"):
        for slices in tile_slices(array.shape):
            piece = _as_real_floats(array[slices])
            if piece.min() > -MASK_MAGNITUDE and piece.max() < math.inf:  # A NaN fails both tests.
                continue
            nan += int(np.count_nonzero(np.isnan(piece)))
            plus_inf += int(np.count_nonzero(np.isposinf(piece)))
            minus_inf += int(np.count_nonzero(np.isneginf(piece)))
            lowest_so_far = float(piece.min(where=np.isfinite(piece), initial=lowest))
            if lowest_so_far < lowest:
                lowest, lowest_count = lowest_so_far, 0
            lowest_count += int(np.count_nonzero(piece == lowest))
    mask_value = lowest if is_mask_value(lowest, lowest_count, array.size) else 0.0
    has_masked_row = minus_inf >= array.shape[-1] and bool((array == -math.inf).all(-1).any())
    is_additive_mask = 0 < minus_inf < array.size and int(np.count_nonzero(array)) == minus_inf
    return NonFiniteCounts(array.size, nan, plus_inf, minus_inf, mask_value, has_masked_row, is_additive_mask)


def counts_in_fingerprint(fingerprint: ValueFingerprint, total: int) -> NonFiniteCounts:
    """Return the counts for a tensor of `total` values, from its fingerprint: a few logged statistics."""
    lowest = fingerprint.min  # A fingerprint's `min` and `max` leave out NaN and Inf.
    # `fingerprint.masked` counts how often the lowest value occurs, if it is hugely negative.
    mask_value = lowest if is_mask_value(lowest, fingerprint.masked, total) else 0.0
    is_zero_elsewhere = lowest == fingerprint.max == 0 and not (fingerprint.nan or fingerprint.plus_inf)
    return NonFiniteCounts(
        total,
        fingerprint.nan,
        fingerprint.plus_inf,
        fingerprint.minus_inf,
        mask_value,
        has_masked_row=0 < total == fingerprint.minus_inf,  # A fingerprint does not show single rows.
        is_additive_mask=is_zero_elsewhere and 0 < fingerprint.minus_inf < total,
    )


def _as_real_floats(piece: Array) -> Array:
    """Return the values as float32 or wider. A complex value gives its real and its imaginary part."""
    if piece.dtype.kind == "c":
        piece = np.stack([piece.real, piece.imag])
    if piece.dtype.kind == "f" and piece.itemsize >= 4:
        return piece
    return piece.astype(np.float32)


def is_mask_value(value: float, occurrences: int, array_size: int) -> bool:
    """Return whether a value is hugely negative, and seems to have been filled in and not computed."""
    if value >= -MASK_MAGNITUDE:  # That is just under 1e4, the smallest magnitude in common use for a mask.
        return False
    is_lowest_of_a_dtype = any(-value == dtype.max for dtype in DTYPES.values())
    return occurrences > 1 or array_size == 1 or is_lowest_of_a_dtype
