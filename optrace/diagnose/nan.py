"""The call at which a NaN or an Inf began. Infinities that are there on purpose, as in masks, are passed over."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from optrace.diagnose.operands import Operand, operands_at
from optrace.diagnose.steps import Step
from optrace.metrics.default.scale import MASK_MAGNITUDE
from optrace.metrics.tiles import windows
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.model.errors import CaseError
from optrace.runtime.bounded_cache import BoundedCache

_MOST_SUSPECTS = 64  # only the first is named


class Census(NamedTuple):
    total: int = 0
    nan: int = 0
    high: int = 0  # +Inf
    low: int = 0  # -Inf
    mask: float = 0.0  # a huge negative value that was filled in
    blank_row: bool = False  # a row is nothing but -Inf
    zeros: int = 0  # counted only beside a -Inf

    def __str__(self) -> str:
        counts = (f"{n:,} {name}" for n, name in zip(self[1:4], ("NaN", "+Inf", "-Inf"), strict=True) if n)
        return f"{' and '.join(counts)} among {self.total:,} values"


class Event(NamedTuple):
    """What a call did, as far as its own case tells."""

    kind: Literal["finite", "unknown", "made", "suspect", "mask", "passed on", "absorbed"]
    reason: str = ""
    from_inf: bool = False  # an infinity among its inputs may be the reason
    takes: tuple[str | None, ...] = ()  # the content of each input that has an infinity
    gives: tuple[str | None, ...] = ()  # and of each such output


class Origin(NamedTuple):
    kind: Literal["made", "arrived"]
    step: Step
    reason: str


class Suspects:
    """Infinities that may yet prove to be masks, and the values that they have spread to."""

    def __init__(self) -> None:
        self.open: dict[Step, Origin] = {}
        self._guessed: dict[Step, Origin] = {}  # closed, but by a call that may have had its infinities elsewhere
        self._sources: BoundedCache[str | None, frozenset[Step]] = BoundedCache(1 << 16)
        self._has_mask = False

    def add(self, origin: Origin, event: Event) -> None:
        if len(self.open) < _MOST_SUSPECTS and not self._named(self._known(event.gives)):
            self.open[origin.step] = origin
            self._mark(event.takes * (origin.kind == "arrived") + event.gives, frozenset([origin.step]))

    def add_mask(self, event: Event) -> None:
        self._has_mask = True
        self._mark(event.gives, frozenset())

    def pass_on(self, step: Step, event: Event) -> None:
        if self._is_traced(event):
            self._mark(event.gives, self._known(event.takes))
        elif not self.open and not self._has_mask:
            self.add(Origin("arrived", step, event.reason), event)

    def absorb(self, event: Event) -> int:
        """Returns how many calls are thus seen to have made a mask."""
        self._has_mask, cleared = True, []
        for step in self._known(event.takes):
            self._guessed.pop(step, None)
            cleared += [self.open.pop(step)] if step in self.open else []
        if not self._is_traced(event):
            cleared += self.open.values()
            self._guessed, self.open = self.open or self._guessed, {}
        return sum(origin.kind == "made" for origin in cleared)

    def behind(self, event: Event) -> Origin | None:
        guesses = () if self._is_traced(event) else self.open.values()
        return next(iter(self._named(self._known(event.takes)) or guesses), None)

    def _named(self, steps: frozenset[Step]) -> list[Origin]:
        return [origin for step, origin in (self._guessed | self.open).items() if step in steps]

    def _is_traced(self, event: Event) -> bool:
        """Code that is not recorded breaks the trail."""
        return bool(event.takes) and all(content in self._sources for content in event.takes)

    def _known(self, contents: tuple[str | None, ...]) -> frozenset[Step]:
        return frozenset().union(*(self._sources.get(content, ()) for content in contents))

    def _mark(self, contents: tuple[str | None, ...], sources: frozenset[Step]) -> None:
        for content in contents:
            self._sources.put(content, sources)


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
    _censuses: BoundedCache[Hashable, Census] = field(default_factory=lambda: BoundedCache(1 << 16))
    _events: BoundedCache[Hashable, Event] = field(default_factory=lambda: BoundedCache(1 << 18))

    def origins(self, steps: Iterable[Step]) -> list[Origin]:
        """The call that made one, and then the first that was handed one which no recorded call had made."""
        processes, arrivals = defaultdict[int, Suspects](Suspects), list[Origin]()
        for step in steps:
            event, suspects = self._event(step), processes[step.place.pid]
            if event.kind == "made":
                return [*_blame(step, event, suspects), *arrivals][:2]
            if event.kind == "passed on" and not event.from_inf:
                arrivals = arrivals or [Origin("arrived", step, event.reason)]
            else:
                self._follow(step, event, suspects)
        left = [*(origin for suspects in processes.values() for origin in suspects.open.values()), *arrivals]
        return [origin for kind in ("made", "arrived") for origin in [o for o in left if o.kind == kind][:1]]

    def _follow(self, step: Step, event: Event, suspects: Suspects) -> None:
        match event.kind:
            case "suspect":
                suspects.add(Origin("made", step, event.reason), event)
            case "mask":
                suspects.add_mask(event)
                self.masks += 1
            case "passed on":
                suspects.pass_on(step, event)
            case "absorbed":
                self.masks += suspects.absorb(event)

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
            return Event("unknown", (lost.tensor and lost.tensor.encoded.omitted) or "")
        tensors = {name: self._census(x) for name, x in call.inputs.items() if x.tensor and x.content is not None}
        takes, gives = _infinite(call.inputs, tensors), _infinite(call.outputs, outputs)
        if name is None:
            return Event("absorbed" if takes else "finite", takes=takes)
        found = f"{name} has {outputs[name]}"
        if lost:
            from_inf = not (outputs[name].nan or outputs[name].high)
            return Event("passed on", f"{found}; {lost.name} was not kept", from_inf, gives=gives)
        plain = [self._census(x) for x in call.inputs.values() if not x.tensor]
        return _classify(call.outputs[name], outputs[name], found, tensors, plain)._replace(takes=takes, gives=gives)

    def _census(self, operand: Operand) -> Census:
        inexact = DTYPES[operand.tensor.dtype].inexact if operand.tensor else operand.number is not None
        if not inexact:
            return Census()
        return self._censuses.get(operand.key) or self._censuses.put(operand.key, _take_census(operand.read()))


def _blame(step: Step, event: Event, suspects: Suspects) -> list[Origin]:
    """For a call that made a NaN, perhaps of an infinity that it was given."""
    maker, suspect = Origin("made", step, event.reason), suspects.behind(event) if event.from_inf else None
    if suspect and suspect.kind == "made":
        return [suspect._replace(reason=f"{suspect.reason}; {step} makes NaN of it")]
    return [maker, suspect] if suspect else [maker]


def _infinite(operands: dict[str, Operand], censuses: dict[str, Census]) -> tuple[str | None, ...]:
    return tuple(operands[name].content for name, census in censuses.items() if census.low or census.high)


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
    is_additive = output.zeros > 0 and output.zeros + output.low == output.total
    is_mask = is_additive or any(x.low or x.mask <= -largest / 2 for x in (*plain, *tensors.values()))
    return Event("mask" if is_mask else "suspect", found)


def _take_census(array: Array) -> Census:
    array = np.atleast_1d(array)
    counts, lowest, repeats = np.zeros(3, int), 0.0, 0
    with np.errstate(all="ignore"):
        for window in windows(array.shape):
            tile = array[window]
            tile = np.stack([tile.real, tile.imag]) if tile.dtype.kind == "c" else tile
            tile = tile if tile.dtype.kind == "f" and tile.itemsize >= 4 else tile.astype(np.float32)
            if not tile.min() > -MASK_MAGNITUDE or not tile.max() < math.inf:
                counts += [np.count_nonzero(test(tile)) for test in (np.isnan, np.isposinf, np.isneginf)]
                lowest = float(tile.min(where=np.isfinite(tile), initial=lowest))
                repeats += int(np.count_nonzero(tile == lowest))
    is_filled = lowest < -MASK_MAGNITUDE and (
        repeats > 1 or array.size == 1 or any(-lowest == t.max for t in DTYPES.values())
    )
    blank_row = counts[2] >= array.shape[-1] and bool((array == -math.inf).all(-1).any())
    nan, high, low = map(int, counts)
    zeros = array.size - int(np.count_nonzero(array)) if low else 0
    return Census(array.size, nan, high, low, lowest * is_filled, blank_row, zeros)
