"""Finding the calls that made a tensor, by its address, when a log has no values to recognise it by.

An `Operand` is one of a call's inputs or outputs. Its `tensor` describes it, and its `address` is that of its first
element. A *note* is whatever the caller wants to remember about a result.

An address can mislead: if unrecorded code puts a tensor into freed memory, that tensor is mistaken for the result that
lay there before.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from typing import Generic, NamedTuple, TypeVar

from optrace.diagnose.operands import Operand

Note = TypeVar("Note")

# The most notes that are returned for one input. A KV cache that is filled slot by slot has a note for every slot.
_MOST_NOTES_READ = 64


class _Stretch(NamedTuple, Generic[Note]):
    """A range of addresses that one result was written to, and that no later result has overwritten."""

    start: int
    end: int
    dtype: str
    note: Note


class MemoryMap(Generic[Note]):
    """Keeps a note about the latest result at each address, for each process and device."""

    def __init__(self) -> None:
        # For each process id and device: the stretches by rising address, and the start of each in the same order.
        self._stretches: dict[tuple[int, str], list[_Stretch[Note]]] = defaultdict(list)
        self._starts: dict[tuple[int, str], list[int]] = defaultdict(list)

    def __bool__(self) -> bool:
        """Return whether there is any note."""
        return any(self._starts.values())

    def write(self, pid: int, operand: Operand, note: Note | None) -> None:
        """Keep a note about a result. If `note` is None, only forget the earlier notes about the result's memory."""
        tensor = operand.tensor
        if tensor is None or not operand.address:
            return
        start, end = _range_of(operand)
        starts = self._starts[pid, tensor.device]
        stretches = self._stretches[pid, tensor.device]
        first, stop = _find_overlap(starts, stretches, start, end)
        replacement = [] if note is None or start == end else [_Stretch(start, end, tensor.dtype, note)]
        if first < stop and stretches[first].start < start:
            replacement.insert(0, stretches[first]._replace(end=start))
        if first < stop and stretches[stop - 1].end > end:
            replacement.append(stretches[stop - 1]._replace(start=end))
        stretches[first:stop] = replacement
        starts[first:stop] = [stretch.start for stretch in replacement]

    def read(self, pid: int, operand: Operand) -> list[Note]:
        """Return the notes about the earlier results that lie in an input's memory, and have the input's dtype."""
        tensor = operand.tensor
        if tensor is None or not operand.address:
            return []
        stretches = self._stretches[pid, tensor.device]
        first, stop = _find_overlap(self._starts[pid, tensor.device], stretches, *_range_of(operand))
        overlapping = stretches[max(first, stop - _MOST_NOTES_READ) : stop]
        return [stretch.note for stretch in overlapping if stretch.dtype == tensor.dtype]


def _range_of(operand: Operand) -> tuple[int, int]:
    assert operand.tensor is not None
    start, end = operand.tensor.relative_byte_range  # counted from the first element
    return operand.address + start, operand.address + end


def _find_overlap(starts: list[int], stretches: list[_Stretch[Note]], start: int, end: int) -> tuple[int, int]:
    """Return the index of the first stretch that overlaps the range, and the index after the last one that does."""
    first = bisect_right(starts, start)
    if first and stretches[first - 1].end > start:
        first -= 1
    return first, max(first, bisect_left(starts, end))
