"""A few numbers that sum up an array."""

import numpy as np

from optrace.model.elements import Array

_BLOCK = 1 << 16


def statistics(array: Array) -> dict[str, float]:
    """Of the finite values, or for complex ones their magnitudes; and how many are zero, NaN and infinite."""
    counts = dict.fromkeys(("zeros", "nan", "inf"), 0)
    low, high, total, finite = np.inf, -np.inf, 0.0, 0
    flat = array.ravel("K")
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK]
            block = np.abs(block.astype(complex)) if block.dtype.kind == "c" else block.astype(float)
            for name, found in zip(counts, (block == 0, np.isnan(block), np.isinf(block)), strict=True):
                counts[name] += int(np.count_nonzero(found))
            block = block[np.isfinite(block)]
            low, high = block.min(initial=low), block.max(initial=high)
            total, finite = total + float(block.sum()), finite + block.size
    return ({"min": float(low), "max": float(high), "mean": total / finite} if finite else {}) | counts
