"""Which elements are wrong, gathered in constant memory and put into words."""

import math
from typing import Any

import numpy as np

from optrace.metrics.rounding import Array
from optrace.metrics.tiles import ArrayPair, Window

Index = tuple[int, ...]


class BadElements:
    """The count of bad elements, the worst of them, and the box that holds them all."""

    def __init__(self, pair: ArrayPair) -> None:
        self.pair = pair
        self.count = 0
        self.severity = -1.0  # of the worst
        self._worst = self._first = self._low = pair.actual.shape
        self._high: Index = (0,) * pair.actual.ndim

    def add(self, window: Window, bad: Array, severity: Array) -> None:
        count = int(np.count_nonzero(bad))
        if not count:
            return
        self.count += count
        place = int(np.where(bad, severity, -1.0).argmax())
        if severity.flat[place] > self.severity:
            self.severity, self._worst = float(severity.flat[place]), _index(window, bad.shape, place)
        self._first = min(self._first, _index(window, bad.shape, int(bad.argmax())))
        hits = [cut.start + np.flatnonzero(_along(bad, axis)) for axis, cut in enumerate(window)]
        self._low = tuple(min(low, int(hit[0])) for low, hit in zip(self._low, hits, strict=True))
        self._high = tuple(max(high, int(hit[-1]) + 1) for high, hit in zip(self._high, hits, strict=True))

    def describe(self, state: str) -> str:
        """Such as `6 of 64 elements wrong (last 3 columns); worst at [1, 30]: got 0.0, expected 1.5`."""
        pair, index = self.pair, self._worst
        values = f"got {_shown(pair.actual[index])}, expected {_shown(pair.expected[index])}"
        if not pair.shape:
            return f"1 of 1 elements {state}: {values}"
        return f"{self.extent(state)}; worst at {list(index)}: {values}"

    def extent(self, state: str) -> str:
        """Say how many are bad and where, as in `6 of 64 elements wrong (last 3 columns)`."""
        where = f" ({self._where()})" if self.count > 1 else ""
        return f"{self.count:,} of {self.pair.actual.size:,} elements {state}{where}"

    def _where(self) -> str:
        shape, size = self.pair.shape, self.pair.actual.size
        if self.count == size:
            return "every element"
        spans = list(zip(self._low, self._high, shape, strict=True))
        box = math.prod(high - low for low, high, _ in spans)
        if self.count < box and self.count == size - np.ravel_multi_index(self._first, shape):
            return f"last {self.count:,} elements"
        region = ", ".join(
            _span(low, high, length, axis, len(shape))
            for axis, (low, high, length) in enumerate(spans)
            if high - low < length
        )
        if region and 2 * self.count > box:
            return region
        if 4 * box <= size:
            return f"scattered over {region}"
        return "nearly every element" if self.count >= 0.9 * size else "scattered"


def describe_flagged(flags: Array, state: str) -> str:
    """Say how many of these booleans are true and where, as in `6 of 64 elements <state> (last 3 columns)`."""
    pair = ArrayPair(flags, flags)
    flagged = BadElements(pair)
    for window in pair.windows():
        flagged.add(window, pair.actual[window], pair.actual[window])
    return flagged.extent(state)


def _index(window: Window, shape: Index, place: int) -> Index:
    return tuple(cut.start + int(i) for cut, i in zip(window, np.unravel_index(place, shape), strict=True))


def _along(bad: Array, axis: int) -> Array:
    return np.asarray(bad.any(tuple(other for other in range(bad.ndim) if other != axis)))


def _span(low: int, high: int, length: int, axis: int, ndim: int) -> str:
    noun = "element" if ndim == 1 else {1: "column", 2: "row"}.get(ndim - axis)
    if noun is None:
        return f"index {low} of axis {axis}" if high - low == 1 else f"{low} to {high - 1} of axis {axis}"
    if high - low == 1:
        return f"last {noun}" if high == length else f"{noun} {low}"
    if high == length or low == 0:
        return f"{'first' if low == 0 else 'last'} {high - low:,} {noun}s"
    return f"{noun}s {low} to {high - 1}"


def _shown(value: Any) -> str:
    """Enough digits to tell neighbouring values apart, which ml_dtypes' own printing need not give."""
    return str(np.float32(value.item()) if value.itemsize <= 2 and isinstance(value.item(), float) else value)
