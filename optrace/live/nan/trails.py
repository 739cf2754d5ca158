"""Following infinities, and NaNs that no watched call made, from one call to the next by their addresses.

A *mask* is a tensor that a program fills with -Inf on purpose. A *suspect* is a call whose infinity may be a mask or a
fault. It is *open* until a later call absorbs that infinity: takes it in and gives finite results, as softmax does.
A *trail* is the memory of a tensor that is not finite, with the suspect that it came from. A *live* tensor is a
framework's own object.
"""

import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from optrace.live.live_call import PlaceInProgram
from optrace.recording.settings import Settings
from optrace.runtime import adapters
from optrace.runtime.memory import key_and_unique_address
from optrace.store.case import Case

_MOST_TRAILS = 256
# A suspect keeps a copy of its tensors, so only a few are remembered.
_MOST_OPEN_SUSPECTS = 2
_MOST_RECENT_SUSPECTS = 2


@dataclass(eq=False)
class SuspectCall:
    """A call that may have to be reported, with all that the report needs."""

    case: Case  # with copies of the call's values
    place: PlaceInProgram
    settings: Settings
    reason: str


class _MemoryRange(NamedTuple):
    device: str
    start: int
    stop: int

    def overlaps(self, other: "_MemoryRange") -> bool:
        return self.device == other.device and self.start < other.stop and other.start < self.stop


class InfinityTrails:
    """The latest tensors that were not finite, each with the suspect that it came from, if any."""

    def __init__(self) -> None:
        self.open: list[SuspectCall] = []  # oldest first
        self._recent: deque[SuspectCall] = deque(maxlen=_MOST_RECENT_SUSPECTS)
        self._trails: deque[tuple[_MemoryRange, weakref.ref[SuspectCall] | None]] = deque(maxlen=_MOST_TRAILS)

    @property
    def has_suspects(self) -> bool:
        return bool(self.open or self._recent)

    def add_suspect(self, suspect: SuspectCall) -> None:
        self._recent.append(suspect)
        self.reopen(suspect)

    def reopen(self, suspect: SuspectCall) -> None:
        if len(self.open) < _MOST_OPEN_SUSPECTS and suspect not in self.open:
            self.open.append(suspect)

    def close(self, suspect: SuspectCall | None) -> None:
        self.open = [other for other in self.open if other is not suspect]

    def mark(self, tensors: Iterable[Any], suspect: SuspectCall | None) -> None:
        """Note where the NaNs and infinities in these live tensors came from. None stands for a mask."""
        source = None if suspect is None else weakref.ref(suspect)
        self._trails.extendleft((_range_of(live), source) for live in tensors)

    def source_of(self, live: Any) -> SuspectCall | None:
        """Return the suspect behind a tensor that is known not to be finite, or None if there is none to name."""
        memory = _range_of(live)
        for other, source in list(self._trails):  # The newest comes first, since memory is reused.
            if other.overlaps(memory):
                return None if source is None else source()
        return None


def _range_of(live: Any) -> _MemoryRange:
    tensor = adapters.describe(live)
    _, address = key_and_unique_address(adapters.load(tensor.framework), live, tensor.device)
    low, high = tensor.relative_byte_range  # the bytes that the elements lie in, counted from the first element
    return _MemoryRange(tensor.device, address + low, address + high)
