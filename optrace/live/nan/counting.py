"""Counting the NaNs and infinities in a tensor, on the tensor's own device.

`live` is a framework's own tensor, and `adapters.describe` gives its dtype, shape and device. An *adapter* is optrace's
module for one framework. Only some adapters have the functions of `DeviceWatching`, which compute on a device.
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
    counts = count_non_finite_in(live)
    return not (counts.nan or counts.has_inf)


def count_non_finite_in(live: Any) -> NonFiniteCounts:
    """Return how many NaNs and infinities a tensor of any dtype has, and whether it looks like a mask.

    A *mask* is a tensor that a program fills on purpose with -Inf, or with a very low number. Raises `Unsupported` if
    the tensor cannot be read.
    """
    tensor = adapters.describe(live)
    if tensor.unsupported:  # This names its kind, such as "a nested tensor".
        raise Unsupported(f"{tensor.unsupported} cannot be searched")
    # `count` is the number of elements.
    if not tensor.count or not DTYPES[tensor.dtype].is_float_or_complex:
        return NonFiniteCounts(tensor.count)
    if adapters.is_tracer(live):  # It is a compiler's stand-in for a tensor, and has no values.
        raise Unsupported("it was traced, and the traced code runs where optrace cannot see it")
    adapter = adapters.load(tensor.framework)
    if tensor.device == "cpu":
        return count_non_finite(apply_conj_and_neg_flags(adapter.read(live), tensor))
    if not hasattr(adapter, "non_finite_figures"):
        # A fingerprint is a few numbers that summarise a tensor's values. These counts are among them.
        return counts_in_fingerprint(FingerprintReader(tensor).read(live), tensor.count)
    figures = cast("DeviceWatching", adapter).non_finite_figures(live)
    has_only_minus_inf_and_zeros = figures.minus_inf + figures.zeros == tensor.count
    return NonFiniteCounts(
        tensor.count,
        figures.nan,
        figures.plus_inf,
        figures.minus_inf,
        mask_value=figures.lowest if is_mask_value(figures.lowest, figures.lowest_count, tensor.count) else 0.0,
        has_masked_row=figures.rows_of_minus_inf > 0,
        is_additive_mask=has_only_minus_inf_and_zeros and 0 < figures.minus_inf < tensor.count,
    )


def has_zero(live: Any) -> bool:
    """Return whether a tensor has a zero."""
    tensor = adapters.describe(live)
    adapter = adapters.load(tensor.framework)
    if tensor.device != "cpu" and tensor.count and hasattr(adapter, "non_finite_figures"):
        return cast("DeviceWatching", adapter).non_finite_figures(live).zeros > 0
    return not adapter.read(live).all()
