"""Following infinities through the calls of one process, until they prove to be masks or faults.

A suspect is a call at which an infinity appeared that may be there on purpose, as in an attention mask. The suspect is
cleared if a later call absorbs that infinity: it takes the infinity in and gives finite results, as softmax does.
"""

from typing import Literal, NamedTuple

from optrace.diagnose.compact_calls import CompactCall
from optrace.diagnose.nan.effects import CallEffect, ContentIds
from optrace.runtime.bounded_cache import BoundedCache

_MAX_OPEN_SUSPECTS = 64  # Only the first is ever reported, so a few are enough.


class NanOrigin(NamedTuple):
    """A call at which a NaN or an Inf first shows. The call "made" it, or it "arrived" from no checked call."""

    kind: Literal["made", "arrived"]
    call: CompactCall
    reason: str


class InfSuspects:
    """The suspects of one process, and the values that their infinities have spread to."""

    def __init__(self) -> None:
        self.open: dict[CompactCall, NanOrigin] = {}  # the suspects that have not been cleared, oldest first
        # Suspects that were cleared by a call whose infinities could not be traced, so they may have come from others.
        self._cleared_by_guess: dict[CompactCall, NanOrigin] = {}
        # For each value that contains an infinity, by its content id: the suspects that the infinity came from.
        self._sources: BoundedCache[str | None, frozenset[CompactCall]] = BoundedCache(1 << 16)
        self._has_seen_mask = False

    def add_suspect(self, origin: NanOrigin, effect: CallEffect) -> None:
        """Open a suspect, unless there are too many, or an earlier suspect accounts for the same values."""
        if len(self.open) >= _MAX_OPEN_SUSPECTS or self._suspects_behind(effect.infinite_outputs):
            return
        self.open[origin.call] = origin
        sources = frozenset([origin.call])
        if origin.kind == "arrived":
            self._set_sources(effect.infinite_inputs, sources)
        self._set_sources(effect.infinite_outputs, sources)

    def note_mask(self, effect: CallEffect) -> None:
        """Note a call that made a mask. Its infinities come from no suspect."""
        self._has_seen_mask = True
        self._set_sources(effect.infinite_outputs, frozenset())

    def note_passed_on(self, call: CompactCall, effect: CallEffect) -> None:
        """Note a call that passed an infinity on. It is a suspect if no earlier call can explain that infinity."""
        if self._are_inputs_traced(effect):
            self._set_sources(effect.infinite_outputs, self._sources_of(effect.infinite_inputs))
        elif not self.open and not self._has_seen_mask:
            self.add_suspect(NanOrigin("arrived", call, effect.reason), effect)

    def clear_absorbed(self, effect: CallEffect) -> int:
        """Clear the suspects whose infinities a call absorbed. Return how many of them thus prove to have made a mask.

        If the infinities cannot be traced, they may have come from any open suspect, so all are cleared.
        """
        self._has_seen_mask = True
        cleared = []
        for call in self._sources_of(effect.infinite_inputs):
            self._cleared_by_guess.pop(call, None)
            if call in self.open:
                cleared.append(self.open.pop(call))
        if self.open and not self._are_inputs_traced(effect):
            cleared += self.open.values()
            self._cleared_by_guess = self.open
            self.open = {}
        return sum(origin.kind == "made" for origin in cleared)

    def find_source(self, effect: CallEffect) -> NanOrigin | None:
        """Return the suspect that a call's infinite inputs came from. If they cannot be traced, guess the oldest."""
        suspects = self._suspects_behind(effect.infinite_inputs)
        if not suspects and not self._are_inputs_traced(effect):
            suspects = list(self.open.values())
        return suspects[0] if suspects else None

    def _suspects_behind(self, values: ContentIds) -> list[NanOrigin]:
        """Return the suspects that these values' infinities came from, except those that were cleared for certain."""
        sources = self._sources_of(values)
        return [origin for call, origin in (self._cleared_by_guess | self.open).items() if call in sources]

    def _are_inputs_traced(self, effect: CallEffect) -> bool:
        """Return whether the call's infinite inputs were all seen before, and so are not from unrecorded code."""
        return bool(effect.infinite_inputs) and all(value in self._sources for value in effect.infinite_inputs)

    def _sources_of(self, values: ContentIds) -> frozenset[CompactCall]:
        return frozenset(call for value in values for call in self._sources.get(value, ()))

    def _set_sources(self, values: ContentIds, sources: frozenset[CompactCall]) -> None:
        for value in values:
            self._sources.put(value, sources)
