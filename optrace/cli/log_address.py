"""`optrace log --address`: find the calls whose tensors cover the address of a memory fault."""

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
    is_above_address: bool
    name: str
    begin: CallBegin  # of the latest call that had the tensor

    def __str__(self) -> str:
        where = "before the start" if self.is_above_address else "past the end"
        call = f"{self.begin.op} #{self.begin.call} {self.begin.site}"
        return f"{format_count(self.distance, 'byte')} {where} of {self.name}, last seen in {call}"


def parse_address(text: str) -> int:
    try:
        return int(text, 16)
    except ValueError:
        raise UsageError(f"--address takes a hexadecimal address, such as 0x7f3a1c000040, not {text!r}") from None


def calls_covering(calls: Iterable[LoggedCall], address: int) -> Iterator[LoggedCall]:
    """Yield the calls that have a tensor which covers the address.

    If there is none, name the nearest tensor on stderr, since an overrun faults just outside its buffer.
    """
    is_covered = False
    nearest = None
    for call in calls:
        if tensors_covering(call, address):
            is_covered = True
            yield call
        elif not is_covered:
            nearest = _update_nearest(nearest, call, address)
    if not is_covered:
        complain(f"no logged tensor covers {address:#x}")
        if nearest is not None:
            complain(f"it is {nearest}")


def tensors_covering(call: LoggedCall, address: int) -> list[tuple[TensorSummary, int]]:
    """Return the call's tensors that the address lies in, each with the bytes from its first element to the address."""
    covering = []
    for tensor, start in call.tensors():
        low, high = tensor.extent
        if start and low <= address - start < high:
            covering.append((tensor, address - start))
    return covering


def _update_nearest(nearest: _NearestTensor | None, call: LoggedCall, address: int) -> _NearestTensor | None:
    """Return the call's tensor that is nearest to the address, or `nearest` if that is nearer still."""
    for tensor, start in call.tensors():
        low, high = tensor.extent
        distance = max((start + low) - address, address - (start + high))
        if start and (nearest is None or distance <= nearest.distance):
            nearest = _NearestTensor(distance, start > address, tensor.name, call.begin)
    return nearest
