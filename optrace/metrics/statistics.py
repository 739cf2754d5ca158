"""A few numbers that summarise an array."""

from collections.abc import Iterator

import numpy as np

from optrace.model.elements import Array

_BLOCK_SIZE = 1 << 16  # elements; a large array is converted to float64 one block at a time


def summarise_array(array: Array) -> dict[str, float]:
    """Return the `min`, `max` and `mean` of the finite values, and the counts `zeros`, `nan` and `inf`.

    The first three are left out if no value is finite. A complex value counts as its magnitude.
    """
    counts: dict[str, float] = {"zeros": 0, "nan": 0, "inf": 0}
    lowest, highest = np.inf, -np.inf
    finite_sum = 0.0
    finite_count = 0
    with np.errstate(all="ignore"):
        for block in _real_blocks(array):
            counts["zeros"] += int(np.count_nonzero(block == 0))
            counts["nan"] += int(np.count_nonzero(np.isnan(block)))
            counts["inf"] += int(np.count_nonzero(np.isinf(block)))
            finite = block[np.isfinite(block)]
            lowest, highest = finite.min(initial=lowest), finite.max(initial=highest)
            finite_sum += float(finite.sum())
            finite_count += finite.size
    if not finite_count:
        return counts
    return {"min": float(lowest), "max": float(highest), "mean": finite_sum / finite_count, **counts}


def _real_blocks(array: Array) -> Iterator[Array]:
    """Yield the values, or the magnitudes of complex ones, as flat blocks of float64."""
    flat = array.ravel("K")
    is_complex = "complex" in flat.dtype.name  # NumPy does not give bcomplex32 the kind "c".
    for start in range(0, flat.size, _BLOCK_SIZE):
        block = flat[start : start + _BLOCK_SIZE]
        yield np.abs(block.astype(complex)) if is_complex else block.astype(float)
