"""Counting the NaNs and infinities in live tensors, which are a framework's own objects, on their own device.

`adapters.describe` gives a tensor's dtype, shape and device. A dtype is *inexact* if it is a float or a complex one.

A *mask* is a tensor that a program fills on purpose with -Inf, or with a very low number, its `mask_value`. An
*additive* mask has only -Inf and zeros. A *fingerprint* is a few numbers that stand for a tensor's values, with these
counts among them. `DeviceWatching` is the adapter's methods that compute on a device. A *tracer* is a compiler's
stand-in for a tensor.
"""

from typing import Any, cast

from optrace.metrics.nonfinite.counts import NonFiniteCounts, count_non_finite, counts_in_fingerprint, is_mask_value
from optrace.model.dtypes import DTYPES
from optrace.model.elements import apply_conj_and_neg_flags
from optrace.model.errors import Unsupported
from optrace.model.protocols import DeviceWatching
from optrace.runtime import adapters
from optrace.runtime.fingerprints.reader import FingerprintReader


def is_finite(live: Any) -> bool:
    """Return whether a tensor has no NaN and no Inf. Raises `Unsupported` if it cannot be read."""
    tensor = adapters.describe(live)
    adapter = adapters.load(tensor.framework)
    if hasattr(adapter, "is_finite") and not tensor.unsupported:
        return cast("DeviceWatching", adapter).is_finite(live)
    counts = count_in(live)
    return not (counts.nan or counts.has_inf)


def count_in(live: Any) -> NonFiniteCounts:
    """Return the counts for a tensor of any dtype. Raises `Unsupported` if it cannot be read."""
    tensor = adapters.describe(live)
    if tensor.unsupported:  # This names its kind, such as "a nested tensor".
        raise Unsupported(f"{tensor.unsupported} cannot be searched")
    if not tensor.count or not DTYPES[tensor.dtype].is_float_or_complex:
        return NonFiniteCounts(tensor.count)
    if adapters.is_tracer(live):
        raise Unsupported("it was traced, and the traced code runs where optrace cannot see it")
    adapter = adapters.load(tensor.framework)
    if tensor.device == "cpu":
        return count_non_finite(apply_conj_and_neg_flags(adapter.read(live), tensor))
    if not hasattr(adapter, "non_finite_figures"):
        return counts_in_fingerprint(FingerprintReader(tensor).read(live), tensor.count)
    figures = cast("DeviceWatching", adapter).non_finite_figures(live)
    return NonFiniteCounts(
        tensor.count,
        figures.nan,
        figures.plus_inf,
        figures.minus_inf,
        mask_value=figures.lowest if is_mask_value(figures.lowest, figures.lowest_count, tensor.count) else 0.0,
        has_masked_row=figures.rows_of_minus_inf > 0,
        is_additive_mask=0 < figures.minus_inf < tensor.count == figures.minus_inf + figures.zeros,
    )


def has_zero(live: Any) -> bool:
    """Return whether a tensor has a zero."""
    tensor = adapters.describe(live)
    adapter = adapters.load(tensor.framework)
    if tensor.device != "cpu" and tensor.count and hasattr(adapter, "non_finite_figures"):
        return cast("DeviceWatching", adapter).non_finite_figures(live).zeros > 0
    return not adapter.read(live).all()
