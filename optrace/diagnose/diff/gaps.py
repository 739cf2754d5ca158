"""How far apart one value is in two runs, and whether rounding upstream can account for that."""

import math
from collections.abc import Hashable, Iterable
from typing import Literal, NamedTuple

import numpy as np

from optrace.diagnose.operands import Operand
from optrace.metrics.default.scale import MASK_MAGNITUDE
from optrace.metrics.judge import judge
from optrace.metrics.rounding import dtype_of
from optrace.metrics.tiles import ArrayPair
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.runtime.bounded_cache import BoundedCache

DIGITS_KEPT = 2 / 3  # an honest op keeps this share of the digits on which its inputs agree
GAIN = 8  # and may magnify any error so many times


class Gap(NamedTuple):
    state: Literal["same", "close", "differs", "unknown"]
    reason: str = ""
    error: float = 0.0  # root mean square; infinite for a NaN, a shape or a text that does not match
    size: float = 0.0  # root mean square of the values
    elements: int = 1
    discrete: bool = False  # all values are whole numbers, such as indices or flags
    only_cast: bool = False  # one is the other, rounded to its dtype

    @property
    def relative(self) -> float:
        return self.error and (self.error / self.size if self.size else math.inf)


SAME = Gap("same")


def explains(inputs: Iterable[Gap], output: Gap) -> bool:
    """Whether an honest op could turn the differences in its inputs into this one."""
    return any(gap.error and (output.discrete or output.error <= _reach(gap, output)) for gap in inputs)


def _reach(gap: Gap, output: Gap) -> float:
    scaled = grown(gap.relative) * output.size
    cancelled = gap.error * math.sqrt(
        max(gap.elements / output.elements, 1)
    )  # a sum loses its size and keeps its error
    exponentiated = gap.error * output.size
    return max(scaled, GAIN / 2 * cancelled, GAIN / 2 * exponentiated)


def grown(relative: float) -> float:
    """What an honest op may make of a relative error."""
    return max(math.pow(relative, DIGITS_KEPT), GAIN * relative)


def coarsest(*dtypes: str | None) -> str | None:
    return max((name for name in dtypes if name and DTYPES[name].inexact), key=lambda n: DTYPES[n].eps, default=None)


class Gaps:
    """Hashes settle most comparisons. The rest are remembered, so that a weight is read once."""

    def __init__(self) -> None:
        self._known: BoundedCache[Hashable, Gap] = BoundedCache(1 << 16)

    def between(self, a: Operand | None, b: Operand | None, criteria: Criteria, precision: str | None) -> Gap:
        """`precision` is a dtype that the values have passed through."""
        if a is None or b is None:
            return Gap("differs", f"only {'A' if a else 'B'} has it", math.inf)
        if a.shape != b.shape:
            return Gap("differs", f"{a} in A, {b} in B", math.inf)
        if a.content is None or b.content is None:
            side, lost = ("A", a) if a.content is None else ("B", b)
            return Gap("unknown", f"not kept in {side}" + (f": {lost.tensor.encoded.omitted}" if lost.tensor else ""))
        if a.key == b.key:
            return SAME
        if not (a.is_numeric and b.is_numeric):
            return Gap("differs", f"{a} in A, {b} in B", math.inf)
        precision = precision if a.tensor or b.tensor else coarsest(precision, "float32")  # as from `item()`
        key = (a.key, b.key, precision, *criteria.items())
        if key not in self._known:
            with np.errstate(all="ignore"):
                gap = _measure(a.read(), b.read(), criteria, precision)
            self._known.put(key, gap if a.tensor or b.tensor else gap._replace(reason=f"{a} in A, {b} in B"))
        return self._known[key]


def _measure(a: Array, b: Array, criteria: Criteria, precision: str | None) -> Gap:
    if a.dtype == b.dtype and np.array_equal(a, b):
        return SAME
    ours, theirs = dtype_of(a.dtype), dtype_of(b.dtype)
    dtype = coarsest(ours.name, theirs.name, precision) if ours.inexact and theirs.inexact else None
    if dtype and ours.kind == theirs.kind == "float" and (ours != theirs or precision):
        a, b = _without_masks(a, b, DTYPES[dtype].max)
    error, size, discrete = _spread(ArrayPair(b, a, "float64" if dtype else None))
    if not error:
        return SAME
    comparison = judge(b, a, criteria, dtype=dtype)
    only_cast = ours != theirs and any(np.array_equal(x.astype(y.dtype), y) for x, y in ((a, b), (b, a)))
    if error == math.inf:  # also an overflow in the narrower dtype, which the criteria would call correctly rounded
        return Gap("differs", _non_finite(a, b) or comparison.reason, error, size, a.size)
    return Gap("close" if comparison else "differs", comparison.reason, error, size, a.size, discrete, only_cast)


def _non_finite(a: Array, b: Array) -> str:
    ours, theirs = (x.size - np.count_nonzero(np.isfinite(x)) for x in (a, b))
    return f"{ours:,} of {a.size:,} elements are NaN or Inf in A, and {theirs:,} in B" if ours != theirs else ""


def _without_masks(a: Array, b: Array, largest: float) -> tuple[Array, Array]:
    """Each dtype has its own lowest number to mask with."""
    floor = -max(min(largest, DTYPES["float32"].max) / 2, MASK_MAGNITUDE)
    masked = (a.astype(float) <= floor) & (b.astype(float) <= floor)
    if masked.any():
        a, b = a.copy(), b.copy()
        a[masked] = b[masked] = 0
    return a, b


def _spread(pair: ArrayPair) -> tuple[float, float, bool]:
    """The error and the size of the values, masks aside, and whether they are whole numbers."""
    error, size, discrete = 0.0, 0.0, True
    for tile in pair.tiles():
        values = tile.expected * ((tile.distance > 0) | (tile.expected.real > -MASK_MAGNITUDE))
        error = math.inf if tile.unmatched.any() else math.hypot(error, _norm(tile.distance))
        size = math.hypot(size, _norm(np.abs(values)))
        discrete = discrete and all(np.array_equal(x, x.round()) for x in (tile.expected, tile.actual))
    root = math.sqrt(pair.actual.size or 1)
    return error / root, size / root, discrete


def _norm(sizes: Array) -> float:
    largest = float(sizes.max())
    return largest and largest * float(np.linalg.norm(sizes / largest))
