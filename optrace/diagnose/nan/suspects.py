"""Following infinities through the calls of one process, until they prove to be masks or faults.

A *mask* is a tensor that a program fills with -Inf on purpose, as for attention. A *suspect* is a call at which an
infinity appeared that may be a mask or a fault. The suspect is *open* until a later call *absorbs* that infinity: that
call takes the infinity in and gives finite results, as softmax does. The suspect is then *cleared*. Other calls may
still read the same infinity. If it reaches a *loss*, a result that is a single number, it is a fault, even if its
suspect was cleared.

A call's *effect* says what it did with NaNs and infinities. A *content id* is a hash by which a value is recognised
when it reaches another call. An effect's `infinite_inputs` and `infinite_outputs` are the content ids of the tensors
that have an infinity, and its `negates_inf` says that the call made +Inf out of -Inf. An infinity can be *traced* if an
earlier call had a tensor with the same content id.

A `BoundedCache` is a dict that forgets its entries once it is full.
"""

from typing import Literal, NamedTuple

from optrace.diagnose.compact_calls import RecordedCall
from optrace.metrics.nonfinite.effects import CallEffect, ContentIds
from optrace.runtime.bounded_cache import BoundedCache

_MAX_OPEN_SUSPECTS = 64  # Only the oldest open suspect is ever reported, so a few are enough.


class NanOrigin(NamedTuple):
    """A call at which a NaN or an Inf first shows.

    Either the call "made" it, or it "arrived": it was already in an input, and no call that was examined had made it.
    """

    kind: Literal["made", "arrived"]
    call: RecordedCall
    reason: str


class _InfMaker(NamedTuple):
    """The call at which an infinity began, and whether that call was taken to make a mask."""

    origin: NanOrigin
    is_mask: bool


class InfSuspects:
    """The suspects of one process, and the values that their infinities have spread to."""

    def __init__(self) -> None:
        self.open: dict[RecordedCall, NanOrigin] = {}  # the suspects that have not been cleared, oldest first
        # The suspects that were cleared by a call whose infinities could not be traced. That may have been a mistake.
        self._cleared_by_guess: dict[RecordedCall, NanOrigin] = {}
        # For each value that contains an infinity, by its content id: the suspects that the infinity came from.
        self._suspects_by_value: BoundedCache[str | None, frozenset[RecordedCall]] = BoundedCache(1 << 16)
        # For each such value: the call at which its infinity began. This is kept even after a suspect is cleared.
        self._maker_by_value: BoundedCache[str | None, _InfMaker] = BoundedCache(1 << 16)
        self._latest_suspect: NanOrigin | None = None  # It may have been cleared.
        self._has_seen_mask = False

    def add_suspect(self, origin: NanOrigin, effect: CallEffect) -> None:
        """Open a suspect, unless there are too many, or an earlier suspect accounts for the same values."""
        self._latest_suspect = origin
        self._set_maker(effect.infinite_outputs, _InfMaker(origin, is_mask=False))
        self._open_suspect(origin.call, origin, effect)

    def _open_suspect(self, call: RecordedCall, origin: NanOrigin, effect: CallEffect) -> None:
        """Follow the infinities in the outputs of `call`, so as to report `origin` unless a later call absorbs them."""
        if len(self.open) >= _MAX_OPEN_SUSPECTS or self._suspects_behind(effect.infinite_outputs):
            return
        self.open[call] = origin
        suspect_calls = frozenset([call])
        if origin.kind == "arrived":
            self._set_suspect_calls(effect.infinite_inputs, suspect_calls)
        self._set_suspect_calls(effect.infinite_outputs, suspect_calls)

    def note_mask(self, origin: NanOrigin, effect: CallEffect) -> None:
        """Note a call that made a mask. Its infinities come from no suspect."""
        self._has_seen_mask = True
        self._set_suspect_calls(effect.infinite_outputs, frozenset())
        self._set_maker(effect.infinite_outputs, _InfMaker(origin, is_mask=True))

    def note_passed_on(self, call: RecordedCall, effect: CallEffect) -> None:
        """Note a call that passed an infinity on. It is a suspect if no earlier call can explain that infinity."""
        maker = self._find_maker(effect)
        if maker is None and effect.negates_inf:
            maker = self._guess_maker()
        if maker is not None:
            self._set_maker(effect.infinite_outputs, maker)
        if maker is not None and effect.negates_inf:
            # -Inf became +Inf, as in a per-sample loss. That is no mask, so this call becomes a new suspect.
            self._open_suspect(call, _with_consequence(maker.origin, call), effect)
        elif self._are_inputs_traced(effect):
            self._set_suspect_calls(effect.infinite_outputs, self._suspect_calls_of(effect.infinite_inputs))
        elif effect.negates_inf or not (self.open or self._has_seen_mask):
            self.add_suspect(NanOrigin("arrived", call, effect.reason), effect)

    def find_origin_of_loss(self, call: RecordedCall, effect: CallEffect) -> NanOrigin | None:
        """If the call gives an infinite loss, return where that infinity began. Otherwise return None."""
        # `infinite_loss` is +Inf or -Inf if the call turned an infinite input into such a single number, or else 0.
        if not effect.infinite_loss:
            return None
        maker = self._find_maker(effect) or self._guess_maker()
        is_from_mask = self._has_seen_mask if maker is None else maker.is_mask
        if is_from_mask and effect.infinite_loss < 0:
            return None  # This may be only the mask's minimum.
        return NanOrigin("arrived", call, effect.reason) if maker is None else _with_consequence(maker.origin, call)

    def _guess_maker(self) -> _InfMaker | None:
        """Return the likeliest maker of an infinity that cannot be traced, as after a slice or unrecorded code."""
        origin = next(iter(self.open.values()), self._latest_suspect)
        return None if origin is None else _InfMaker(origin, is_mask=False)

    def _find_maker(self, effect: CallEffect) -> _InfMaker | None:
        """Return where the call's infinite inputs began, if that is known. A suspect is preferred to a mask's maker."""
        makers = [self._maker_by_value[value] for value in effect.infinite_inputs if value in self._maker_by_value]
        return min(makers, key=lambda maker: maker.is_mask, default=None)

    def _set_maker(self, values: ContentIds, maker: _InfMaker) -> None:
        for value in values:
            self._maker_by_value.put(value, maker)

    def clear_absorbed(self, effect: CallEffect) -> int:
        """Clear the suspects whose infinities a call absorbed. Return how many of them are of the kind "made".

        Those are the calls that made a mask. If the infinities cannot be traced, they may have come from any open
        suspect, so all are cleared.
        """
        self._has_seen_mask = True
        cleared = []
        for call in self._suspect_calls_of(effect.infinite_inputs):
            self._cleared_by_guess.pop(call, None)
            if call in self.open:
                cleared.append(self.open.pop(call))
        if self.open and not self._are_inputs_traced(effect):
            cleared += self.open.values()
            self._cleared_by_guess = self.open
            self.open = {}
        return sum(origin.kind == "made" for origin in cleared)

    def find_suspect_behind(self, effect: CallEffect) -> NanOrigin | None:
        """Return the suspect that a call's infinite inputs came from. If they cannot be traced, guess the oldest."""
        suspects = self._suspects_behind(effect.infinite_inputs)
        if not suspects and not self._are_inputs_traced(effect):
            suspects = list(self.open.values())
        return suspects[0] if suspects else None

    def _suspects_behind(self, values: ContentIds) -> list[NanOrigin]:
        """Return the suspects that these values' infinities came from, except those that were cleared for certain."""
        suspect_calls = self._suspect_calls_of(values)
        return [origin for call, origin in (self._cleared_by_guess | self.open).items() if call in suspect_calls]

    def _are_inputs_traced(self, effect: CallEffect) -> bool:
        """Return whether the call's infinite inputs were all seen before, and so are not from unrecorded code."""
        values = effect.infinite_inputs
        return bool(values) and all(value in self._suspects_by_value for value in values)

    def _suspect_calls_of(self, values: ContentIds) -> frozenset[RecordedCall]:
        return frozenset(call for value in values for call in self._suspects_by_value.get(value, ()))

    def _set_suspect_calls(self, values: ContentIds, suspect_calls: frozenset[RecordedCall]) -> None:
        for value in values:
            self._suspects_by_value.put(value, suspect_calls)


def _with_consequence(origin: NanOrigin, call: RecordedCall) -> NanOrigin:
    """Return the origin, with a reason that also says that its infinity reached this call's result."""
    return origin._replace(reason=f"{origin.reason}; the infinity reaches the result of {call}")
