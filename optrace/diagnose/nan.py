"""The call at which a NaN or an Inf began. Infinities that are there on purpose, as in masks, are passed over."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from optrace.diagnose.operands import Operand, operands_at
from optrace.diagnose.steps import Step
from optrace.metrics.scale import MASK
from optrace.metrics.tiles import windows
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.model.errors import CaseError
from optrace.runtime.memo import Memo


class Census(NamedTuple):
    total: int = 0
    nan: int = 0
    high: int = 0  # +Inf
    low: int = 0  # -Inf
    mask: float = 0.0  # a huge negative value that was filled in
    blank_row: bool = False  # a row is nothing but -Inf

    def __str__(self) -> str:
        counts = (f"{n:,} {name}" for n, name in zip(self[1:4], ("NaN", "+Inf", "-Inf"), strict=True) if n)
        return f"{' and '.join(counts)} among {self.total:,} values"


class Event(NamedTuple):
    """What a call did, as far as its own case tells."""

    kind: Literal["finite", "unknown", "made", "suspect", "mask", "passed on", "absorbed"]
    reason: str = ""
    from_inf: bool = False  # an infinity among its inputs may be the reason


class Origin(NamedTuple):
    kind: Literal["made", "arrived"]
    step: Step
    reason: str


@dataclass
class Search:
    """Stops at the first call that made a NaN or an Inf.

    A -Inf, or an Inf that an argument asked for, is only a suspect: it is cleared if a later call takes it in
    and gives finite results, as softmax does with a mask.
    """

    checked: int = 0
    unchecked: int = 0
    why_unchecked: str = ""
    masks: int = 0
    _censuses: Memo[Hashable, Census] = field(default_factory=lambda: Memo(1 << 16))
    _events: Memo[Hashable, Event] = field(default_factory=lambda: Memo(1 << 18))

    def origins(self, steps: Iterable[Step]) -> list[Origin]:
        """The call that made one, and then the first that was handed one which no recorded call had made."""
        suspects, arrivals, masked = dict[int, Origin](), list[Origin](), False
        for step in steps:
            event, process = self._event(step), step.place.pid
            if event.kind == "made":
                if event.from_inf and (suspect := suspects.get(process)):
                    return [suspect._replace(reason=f"{suspect.reason}; {step} makes NaN of it"), *arrivals]
                return [Origin("made", step, event.reason), *arrivals]
            if event.kind == "suspect":
                suspects.setdefault(process, Origin("made", step, event.reason))
            elif event.kind == "mask":
                self.masks, masked = self.masks + 1, True
            elif event.kind == "absorbed":
                self.masks += suspects.pop(process, None) is not None
                masked = True
            elif event.kind == "passed on" and not arrivals and not (event.from_inf and (masked or suspects)):
                arrivals.append(Origin("arrived", step, event.reason))
            if event.kind == "absorbed" and arrivals and self._event_of(arrivals[0].step).from_inf:
                arrivals.clear()
        return [*suspects.values()][:1] + arrivals

    def _event(self, step: Step) -> Event:
        event = self._event_of(step)
        if event.kind == "unknown":
            self.unchecked, self.why_unchecked = self.unchecked + 1, self.why_unchecked or event.reason
        else:
            self.checked += 1
        return event

    def _event_of(self, step: Step) -> Event:
        if step.status != "ok":
            return Event("finite")  # it made nothing
        try:
            return self._events.get(step.path) or self._events.put(step.path, self._examine(step.path))
        except CaseError as error:
            return Event("unknown", str(error))

    def _examine(self, path: str | None) -> Event:
        call = operands_at(path)
        if call is None:
            return Event("unknown", "a case is missing")
        outputs = {name: self._census(x) for name, x in call.outputs.items() if x.content is not None}
        name = next((name for kind in (1, 2, 3) for name, census in outputs.items() if census[kind]), None)
        lost = next((x for x in (*call.outputs.values(), *call.inputs.values()) if _is_lost(x)), None)
        if name is None and len(outputs) < len(call.outputs) and lost:
            return Event("unknown", (lost.tensor and lost.tensor.stored.omitted) or "")
        tensors = {name: self._census(x) for name, x in call.inputs.items() if x.tensor and x.content is not None}
        if name is None:
            return Event("absorbed" if any(x.low or x.high for x in tensors.values()) else "finite")
        found = f"{name} has {outputs[name]}"
        if lost:
            return Event(
                "passed on", f"{found}; {lost.name} was not kept", not (outputs[name].nan or outputs[name].high)
            )
        plain = [self._census(x) for x in call.inputs.values() if not x.tensor]
        return _classify(call.outputs[name], outputs[name], found, tensors, plain)

    def _census(self, operand: Operand) -> Census:
        inexact = DTYPES[operand.tensor.dtype].inexact if operand.tensor else operand.number is not None
        if not inexact:
            return Census()
        return self._censuses.get(operand.key) or self._censuses.put(operand.key, _take_census(operand.read()))


def _is_lost(operand: Operand) -> bool:
    return operand.content is None and (not operand.tensor or DTYPES[operand.tensor.dtype].inexact)


def _classify(operand: Operand, output: Census, found: str, tensors: dict[str, Census], plain: list[Census]) -> Event:
    """For a call that was seen whole, and whose output is not finite."""
    holding = {kind: [f"{name} has {x}" for name, x in tensors.items() if x[kind]] for kind in (1, 2, 3)}
    nans, highs, lows = holding.values()
    if output.nan:
        if nans:
            return Event("passed on", nans[0])
        if blank := [name for name, x in tensors.items() if x.blank_row and x.total > 1]:
            return Event("made", f"{found}; a whole row of {blank[0]} is -Inf, as when a mask hides every position")
        return Event("made", "; ".join([found, *(highs + lows)[:1]]), from_inf=bool(highs or lows))
    if output.high and not highs and not (lows and not output.low):  # a negated mask is no new infinity
        return Event("suspect" if any(x.high or x.low for x in plain) else "made", found)
    if highs or lows:
        return Event("passed on", (highs + lows)[0], from_inf=True)
    # Two masks added, or one cast to a narrower type, overflow.
    largest = DTYPES[operand.tensor.dtype].max if operand.tensor else math.inf
    is_mask = any(x.low or x.mask <= -largest / 2 for x in (*plain, *tensors.values()))
    return Event("mask" if is_mask else "suspect", found)


def _take_census(array: Array) -> Census:
    array = np.atleast_1d(array)
    counts, lowest, repeats = np.zeros(3, int), 0.0, 0
    with np.errstate(all="ignore"):
        for window in windows(array.shape):
            tile = array[window]
            tile = np.stack([tile.real, tile.imag]) if tile.dtype.kind == "c" else tile
            tile = tile if tile.dtype.kind == "f" and tile.itemsize >= 4 else tile.astype(np.float32)
            if not tile.min() > -MASK or not tile.max() < math.inf:
                counts += [np.count_nonzero(test(tile)) for test in (np.isnan, np.isposinf, np.isneginf)]
                lowest = float(tile.min(where=np.isfinite(tile), initial=lowest))
                repeats += int(np.count_nonzero(tile == lowest))
    is_filled = lowest < -MASK and (repeats > 1 or array.size == 1 or any(-lowest == t.max for t in DTYPES.values()))
    blank_row = counts[2] >= array.shape[-1] and bool((array == -math.inf).all(-1).any())
    nan, high, low = map(int, counts)
    return Census(array.size, nan, high, low, lowest * is_filled, blank_row)
