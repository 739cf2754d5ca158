"""Keys by which a call is known again in another run, from the most telling to the least. None says nothing."""

import os
from collections.abc import Hashable
from functools import cache

import numpy as np

from optrace.diagnose.operands import Operand, operands_at
from optrace.diagnose.steps import Step
from optrace.model.errors import CaseError
from optrace.runtime.bounded_cache import BoundedCache

_SAMPLES = 24


class MatchKeys:
    """Cases are read only when a key needs them, and then once."""

    def __init__(self) -> None:
        self._outlines = cache(_outline)
        self._sketches: dict[str | None, int | None] = {}
        self._slopes: BoundedCache[Hashable, bytes] = BoundedCache(1 << 16)

    def case(self, step: Step) -> Hashable:
        return step.path and step.path.rpartition("/")[2]

    def inputs(self, step: Step) -> Hashable:
        return self._outlines(step.path)[0]

    def sketch(self, step: Step) -> Hashable:
        """The ups and downs of a few elements of each input, which rounding seldom changes."""
        if step.path not in self._sketches:
            try:
                found = operands_at(step.path)
                slopes = tuple(self._slopes_of(operand) for operand in found.inputs.values()) if found else ()
            except CaseError:
                slopes = ()  # the comparison will report it
            self._sketches[step.path] = hash((self.shapes(step), *filter(None, slopes))) if any(slopes) else None
        return self._sketches[step.path]

    def site(self, step: Step) -> Hashable:
        return step.place.op, step.place.module, os.path.basename(step.place.site)

    def module(self, step: Step) -> Hashable:
        return step.place.module, self.shapes(step)

    def shapes(self, step: Step) -> Hashable:
        return step.place.op, self._outlines(step.path)[1]

    def op(self, step: Step) -> Hashable:
        return step.place.op

    def _slopes_of(self, operand: Operand) -> bytes:
        if operand.tensor is None or operand.content is None or operand.tensor.count < _SAMPLES // 3:
            return b""
        if operand.key not in self._slopes:
            values = operand.read()
            # A prime step does not fall in with the rows.
            some = values.flat[np.arange(_SAMPLES) * 1_000_003 % values.size].astype(complex).real
            self._slopes.put(operand.key, (some[1:] > some[:-1]).tobytes())
        return self._slopes[operand.key]


def _outline(path: str | None) -> tuple[int | None, int | None]:
    try:
        found = operands_at(path)
    except CaseError:
        found = None
    if found is None:
        return None, None
    inputs = found.inputs.values()
    return hash((found.record.op, *(x.key for x in inputs))), hash(tuple(x.shape for x in inputs if x.tensor))
