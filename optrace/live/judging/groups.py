"""Copying and comparing the memory of a *group*: those inputs of a call that share memory, or one input by itself.

A copy has the same strides, alignment and aliasing as the original. A *guard* is a known pattern of bytes on each side
of a copy, which shows a write past its ends. A `Tensor` is a description, and a *live* tensor is a framework's own
object. A tensor's `offset` is the position of its first element in its group's memory, in bytes.

A *handle* stands for the memory of one group in one run. What it is depends on the class of the group.

A tensor's `extent` is the range of its bytes, counted from its first element. Its `role` is "out" if the op only writes
it, "inout" if it also reads it, and "scratch" for workspace. Its `traits` are flags such as "requires_grad". A call *is
below autograd* if autograd has already dealt with its tensors, as for a framework's own op. `Copyable` and
`DeviceWatching` are the adapter's methods for viewing and comparing memory, on the host and on a device.
"""

import ctypes
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, cast

from msgspec.structs import replace

from optrace.live.judging.copy_buffer import CopyBuffer
from optrace.live.live_values import have_same_values, read_values
from optrace.model.protocols import Copyable, DeviceWatching
from optrace.model.record import Tensor
from optrace.runtime import adapters
from optrace.runtime.build import build_tensors
from optrace.runtime.memory import ALIGNMENT

MARGIN = 4096  # bytes on each side of a copy, in which a small overrun does no harm

_GUARD_BYTES = 64  # the part of the margin that is checked
_NAN_BYTE = 0xFF  # Repeated, it is a NaN in every float dtype of 16 bits or more.
_AUTOGRAD_TRAITS = ("requires_grad", "non_leaf", "parameter")

_memmove = ctypes.memmove
compare_memory = ctypes.CDLL(None).memcmp  # returns 0 if the bytes at two addresses are equal
compare_memory.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class InputGroup(ABC):
    """The inputs of a signature that share memory. `members` has their descriptions, by their index among all."""

    def __init__(self, members: dict[int, Tensor]) -> None:
        self.members = members
        self.is_written = any(tensor.role in ("out", "inout", "scratch") for tensor in members.values())

    @abstractmethod
    def find(self, tensors: list[Any], addresses: list[int]) -> Any:
        """Return the handle of the group, given the live tensor and the address of each of a call's inputs."""

    @abstractmethod
    def copy(self, original: Any, buffer: CopyBuffer, tensors: list[Any]) -> Any:
        """Copy the memory behind a handle. Put the new live tensors into `tensors`, and return the copy's handle."""

    @abstractmethod
    def are_equal(self, first: Any, second: Any) -> bool:
        """Return whether the memory behind two handles has the same bits."""

    def is_copy_intact(self, copy: Any, original: Any, buffer: CopyBuffer) -> bool:
        """Return whether a copy has the bits of its original. A large original is taken to be as it was when copied."""
        return self.are_equal(copy, original)

    def overwrite(self, target: Any, source: Any) -> None:  # noqa: B027 - immutable tensors need nothing
        """Give the memory behind one handle the bits of another's, without autograd's knowledge."""

    def is_overrun(self, copy: Any, buffer: CopyBuffer) -> bool:
        """Return whether something has written just outside a copy."""
        return False


class _SpanGroup(InputGroup):
    """A group that is copied as one run of bytes, from its lowest element to its highest, with any gaps."""

    def __init__(self, members: dict[int, Tensor], number: int) -> None:
        """`number` tells the groups of one call apart."""
        super().__init__(members)
        self._first_index, first = next(iter(members.items()))
        self._adapter = adapters.load(first.framework)
        low = min(tensor.offset + tensor.relative_byte_range[0] for tensor in members.values())
        self.size = max(tensor.offset + tensor.relative_byte_range[1] for tensor in members.values()) - low
        self._low = low
        self._start_from_first = low - first.offset  # the run's start, in bytes from the first member's address
        # A lone buffer that the op only writes is filled with NaN, so that an element which a kernel skips shows.
        self._is_filled_with_nan = len(members) == 1 and first.role == "out" and self.size == first.nbytes
        # Each group has its own pattern, or a kernel that copies past the ends of two groups would go unseen.
        self._guard_byte = _NAN_BYTE - 1 - number % 8

    def _start_of(self, tensor: Tensor, position: int) -> int:
        """Return where a member's first element lies, if the run of bytes begins at `position`."""
        return position + tensor.offset - self._low


class HostGroup(_SpanGroup):
    """A group in host memory. A handle is the address of its run of bytes."""

    def __init__(self, members: dict[int, Tensor], number: int, free_position: int, is_below_autograd: bool) -> None:
        """Its copy lies in the buffer from `free_position`, which is aligned, up to `end`."""
        super().__init__(members, number)
        self._position = free_position + MARGIN + self._low % ALIGNMENT
        stop = self._position + self.size
        self.end = stop + MARGIN + -stop % ALIGNMENT
        self._guard = bytes([self._guard_byte]) * _GUARD_BYTES
        self._before = slice(self._position - _GUARD_BYTES, self._position)
        self._after = slice(stop, stop + _GUARD_BYTES)
        self._is_below_autograd = is_below_autograd
        self._new_view = cast("Copyable", self._adapter).new_view

    def find(self, tensors: list[Any], addresses: list[int]) -> int:
        return addresses[self._first_index] + self._start_from_first

    def copy(self, original: int, buffer: CopyBuffer, tensors: list[Any]) -> int:
        address = buffer.address + self._position
        if self._is_filled_with_nan:
            ctypes.memset(address, _NAN_BYTE, self.size)
        else:
            _memmove(address, original, self.size)
        self._finish_copy(buffer, tensors)
        return address

    def _finish_copy(self, buffer: CopyBuffer, tensors: list[Any]) -> None:
        """Write the guards around the copied bytes, and put live tensors that view those bytes into `tensors`."""
        buffer.memory[self._before] = buffer.memory[self._after] = self._guard
        if not self._is_below_autograd:
            for index, tensor in self.members.items():
                tensors[index] = buffer.view(tensor, self._start_of(tensor, self._position))
            return
        # A framework's own ops are called so often that their views are kept. Each call still gets new objects.
        views = buffer.views.get(self) or buffer.views.put(self, self._make_plain_views(buffer))
        for index, view in views:
            tensors[index] = self._new_view(view)

    def _make_plain_views(self, buffer: CopyBuffer) -> list[tuple[int, Any]]:
        return [
            (index, buffer.view(without_autograd(tensor), self._start_of(tensor, self._position)))
            for index, tensor in self.members.items()
        ]

    def are_equal(self, first: int, second: int) -> bool:
        return not compare_memory(first, second, self.size)

    def overwrite(self, target: int, source: int) -> None:
        _memmove(target, source, self.size)

    def is_overrun(self, copy: int, buffer: CopyBuffer) -> bool:
        memory = buffer.memory
        return memory[self._after].tobytes() != self._guard or memory[self._before].tobytes() != self._guard


class DeviceGroup(_SpanGroup):
    """A group on a device. A handle is a tensor of bytes that views its run of bytes."""

    def __init__(self, members: dict[int, Tensor], number: int, is_below_autograd: bool) -> None:
        if is_below_autograd:
            members = {index: without_autograd(tensor) for index, tensor in members.items()}
        super().__init__(members, number)
        self._device = members[self._first_index].device
        self._on_device = cast("DeviceWatching", self._adapter)

    def find(self, tensors: list[Any], addresses: list[int]) -> Any:
        return self._on_device.bytes_around(tensors[self._first_index], self._start_from_first, self.size)

    def copy(self, original: Any, buffer: CopyBuffer, tensors: list[Any]) -> Any:
        position = MARGIN + self._low % ALIGNMENT
        storage = self._on_device.new_bytes(self._device, position + self.size + MARGIN, self._guard_byte)
        storage[position : position + self.size] = _NAN_BYTE if self._is_filled_with_nan else original
        for index, tensor in self.members.items():
            tensors[index] = self._adapter.view(storage, tensor, self._start_of(tensor, position))
        return storage[position : position + self.size]

    def are_equal(self, first: Any, second: Any) -> bool:
        return self._on_device.have_same_bits(first, second)

    def overwrite(self, target: Any, source: Any) -> None:
        target[:] = source

    def is_overrun(self, copy: Any, buffer: CopyBuffer) -> bool:
        guard = self._on_device.new_bytes(self._device, _GUARD_BYTES, self._guard_byte)
        sides = (self._on_device.bytes_around(copy, start, _GUARD_BYTES) for start in (-_GUARD_BYTES, self.size))
        return not all(self.are_equal(side, guard) for side in sides)


class RebuiltGroup(InputGroup):
    """A group that is read to the host and built again, as replay would build it. A handle is its live tensors.

    That works in every framework, and takes no memory for wide gaps between the elements.
    """

    def __init__(self, members: dict[int, Tensor], names: list[str], is_below_autograd: bool) -> None:
        """`names` has the name of each of the call's inputs."""
        super().__init__(members)
        self._names = [names[index] for index in members]
        self._is_below_autograd = is_below_autograd

    @cached_property
    def _by_name(self) -> dict[str, Tensor]:
        tensors = map(without_autograd, self.members.values()) if self._is_below_autograd else self.members.values()
        return dict(zip(self._names, tensors, strict=True))

    def find(self, tensors: list[Any], addresses: list[int]) -> list[Any]:
        return [tensors[index] for index in self.members]

    def copy(self, original: list[Any], buffer: CopyBuffer, tensors: list[Any]) -> list[Any]:
        live_by_name = dict(zip(self._names, original, strict=True))
        built = build_tensors(self._by_name, lambda name: read_values(live_by_name[name]))
        for index, name in zip(self.members, self._names, strict=True):
            tensors[index] = built[name]
        return self.find(tensors, [])

    def are_equal(self, first: list[Any], second: list[Any]) -> bool:
        return all(map(have_same_values, first, second))

    def overwrite(self, target: list[Any], source: list[Any]) -> None:
        for tensor, live, values in zip(self.members.values(), target, source, strict=True):
            # Reading gives the tensor's own memory if its framework lets optrace write through addresses.
            if tensor.device == "cpu" and hasattr(adapters.load(tensor.framework), "new_view"):
                read_values(live)[...] = read_values(values)


def without_autograd(tensor: Tensor) -> Tensor:
    """Return the description without the flags that give a tensor a part in autograd."""
    if not tensor.traits:
        return tensor
    return replace(tensor, traits=tuple(trait for trait in tensor.traits if trait not in _AUTOGRAD_TRAITS))
