"""`optrace log --address`: finding the calls whose tensors cover the address of a memory fault.

A tensor *covers* an address if the address lies within the tensor's bytes.

A `LoggedCall` is one call in a log. Its `tensors()` gives a summary of each input and output, with the address of the
tensor's first element, or 0 if there is no address. The summaries come from the call's *case*, the file in which the
call is saved. So they are not known if that file is missing or cannot be read.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from optrace.cli.output import complain, format_count
from optrace.model.errors import UsageError
from optrace.store.log.entries import CallBegin
from optrace.store.log.logged_call import LoggedCall
from optrace.store.log.tensor_summary import TensorSummary


class _NearestTensor(NamedTuple):
    """The tensor that lies nearest to an address which it does not cover."""

    distance: int  # in bytes
    is_above_address: bool  # whether the tensor starts at a higher address than the one that is searched for
    name: str
    begin: CallBegin  # the log's entry for the latest call that had the tensor

    def __str__(self) -> str:
        where = "before the start" if self.is_above_address else "past the end"
        # `call` is the call's number in its process, and `site` is the file and line that made it.
        call = f"{self.begin.op} #{self.begin.call} {self.begin.site}"
        return f"{format_count(self.distance, 'byte')} {where} of {self.name}, last seen in {call}"


def parse_address(text: str) -> int:
    try:
        return int(text, 16)
    except ValueError:
        raise UsageError(f"--address takes a hexadecimal address, such as 0x7f3a1c000040, not {text!r}") from None


class AddressSearch:
    """A search for the calls that have a tensor which covers an address."""

    def __init__(self, address: int) -> None:
        self._address = address
        self._is_covered = False
        self._nearest: _NearestTensor | None = None
        self._unsearched_calls = 0  # the calls whose tensors are not known

    def select(self, calls: Iterable[LoggedCall]) -> Iterator[LoggedCall]:
        """Yield the calls that have a tensor which covers the address, and remember what `conclude` reports."""
        for call in calls:
            if tensors_covering(call, self._address):
                self._is_covered = True
                yield call
            elif not call.has_known_tensors():
                self._unsearched_calls += 1
            elif not self._is_covered:
                self._nearest = _update_nearest(self._nearest, call, self._address)

    def conclude(self, has_gaps: bool) -> bool:
        """Say on stderr what the search missed. Return True if it found no tensor, and some calls were not searched.

        `has_gaps` says that the logs lack some calls. If no tensor covers the address, the nearest one is named,
        because a kernel that runs past the end of a buffer faults just outside it.
        """
        if self._unsearched_calls:
            calls = format_count(self._unsearched_calls, "call")
            complain(f"{calls} could not be searched, for lack of a readable case")
        if self._is_covered:
            return False
        is_incomplete = has_gaps or self._unsearched_calls > 0
        if is_incomplete:
            complain(f"cannot tell whether a tensor covers {self._address:#x}: not every call could be searched")
        else:
            complain(f"no logged tensor covers {self._address:#x}")
        if self._nearest is not None:
            complain(f"it is {self._nearest}")
        return is_incomplete


def tensors_covering(call: LoggedCall, address: int) -> list[tuple[TensorSummary, int]]:
    """Return the call's tensors that the address lies in, each with the address's byte offset in that tensor."""
    covering = []
    for tensor, start in call.tensors():
        low, high = tensor.relative_byte_range  # the range of bytes that it covers, counted from its address `start`
        if start and low <= address - start < high:
            covering.append((tensor, address - start))
    return covering


def _update_nearest(nearest: _NearestTensor | None, call: LoggedCall, address: int) -> _NearestTensor | None:
    """Return the call's tensor that is nearest to the address, or `nearest` if that is nearer still."""
    for tensor, start in call.tensors():
        low, high = tensor.relative_byte_range
        distance = max((start + low) - address, address - (start + high))
        if start and (nearest is None or distance <= nearest.distance):
            nearest = _NearestTensor(distance, start > address, tensor.name, call.begin)
    return nearest
