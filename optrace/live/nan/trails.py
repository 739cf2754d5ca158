"""Following NaNs and infinities from one call to the next, by the addresses of the tensors that hold them.

A *suspect* is a call that gave such a value, which may be a fault or may be harmless. For example, a program fills a
*mask* with -Inf on purpose. A suspect is *open* until a later call takes that value in and gives finite results, as
softmax does. A *trail* is the memory range of a tensor that is not finite, with the suspect that it came from. A *live*
tensor is a framework's own object.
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

_MAX_TRAILS = 256
# A suspect keeps a copy of its tensors, so only a few are remembered.
_MAX_OPEN_SUSPECTS = 2
_MAX_RECENT_SUSPECTS = 2


@dataclass(eq=False)
class SuspectCall:
    """A call that may have to be reported, with all that the report needs."""

    case: Case  # the call as a test case, with copies of its values
    place: PlaceInProgram
    settings: Settings  # says where to write the case
    reason: str  # what the report says of the call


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
        # A trail refers to its suspect only weakly. This keeps the latest suspects alive, even if they are closed.
        self._recent: deque[SuspectCall] = deque(maxlen=_MAX_RECENT_SUSPECTS)
        self._trails: deque[tuple[_MemoryRange, weakref.ref[SuspectCall] | None]] = deque(maxlen=_MAX_TRAILS)

    @property
    def has_suspects(self) -> bool:
        return bool(self.open or self._recent)

    def add_suspect(self, suspect: SuspectCall) -> None:
        self._recent.append(suspect)
        self.reopen(suspect)

    def reopen(self, suspect: SuspectCall) -> None:
        """Make the suspect open, unless too many are open already."""
        if len(self.open) < _MAX_OPEN_SUSPECTS and suspect not in self.open:
            self.open.append(suspect)

    def close(self, suspect: SuspectCall | None) -> None:
        self.open = [other for other in self.open if other is not suspect]

    def mark(self, tensors: Iterable[Any], suspect: SuspectCall | None) -> None:
        """Note from which suspect the NaNs and infinities in these live tensors came. For a mask, pass None."""
        source = None if suspect is None else weakref.ref(suspect)
        self._trails.extendleft((_range_of(live), source) for live in tensors)

    def source_of(self, live: Any) -> SuspectCall | None:
        """Return the suspect from which a tensor's NaN or Inf came, or None if no such suspect is remembered."""
        memory = _range_of(live)
        for other, source in list(self._trails):  # The newest comes first, since memory is reused.
            if other.overlaps(memory):
                return None if source is None else source()
        return None


def _range_of(live: Any) -> _MemoryRange:
    tensor = adapters.describe(live)
    # With this address, two tensors' ranges overlap only if they share memory, even on a device without pointers.
    _, address = key_and_unique_address(adapters.load(tensor.framework), live, tensor.device)
    low, high = tensor.relative_byte_range  # the bytes that the elements lie in, counted from the first element
    return _MemoryRange(tensor.device, address + low, address + high)
