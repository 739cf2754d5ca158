"""Copying and comparing the memory of a *group*: those inputs of a call that share memory, or one input by itself.

A copy has the same strides, alignment and aliasing as the original. A *guard* is a known pattern of bytes on each side
of a copy, which shows an *overrun*: a write past the copy's ends. A *handle* stands for the memory of an original or of
a copy, and its type depends on the class of the group. A `Tensor` only describes a *live* tensor, which is a
framework's own object. A framework's own ops run *below autograd*, so their copies need no part in it.
"""

import ctypes
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, cast

from msgspec.structs import replace

from optrace.live.judging.copy_buffer import CopyBuffer
from optrace.live.live_values import allows_raw_access, have_same_values, read_values
from optrace.model.protocols import Copyable, DeviceWatching
from optrace.model.record import Tensor
from optrace.runtime import adapters
from optrace.runtime.build import build_tensors
from optrace.runtime.memory import ALIGNMENT

_MARGIN = 4096  # bytes on each side of a copy, in which a small overrun does no harm
_GUARD_BYTES = 64  # the part of the margin that is checked
_NAN_BYTE = 0xFF  # Repeated, it is a NaN in every float dtype of 16 bits or more.
_AUTOGRAD_TRAITS = ("requires_grad", "non_leaf", "parameter")
_WRITING_ROLES = ("out", "inout", "scratch")  # An op declares by these that it writes an input.

compare_memory = ctypes.CDLL(None).memcmp  # returns 0 if the bytes at two addresses are equal
compare_memory.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)

# A view of all host memory, in which the byte at an address has the index `address - 1`, since 0 is the null pointer.
_HOST_MEMORY = memoryview((ctypes.c_ubyte * 2**62).from_address(1)).cast("B")


class InputGroup(ABC):
    """The inputs of a call that share memory. `members` has their descriptions, by their index among all the inputs."""

    def __init__(self, members: dict[int, Tensor]) -> None:
        self.members = members
        self.is_declared_written = any(tensor.role in _WRITING_ROLES for tensor in members.values())

    @abstractmethod
    def find_handle(self, tensors: list[Any], addresses: list[int]) -> Any:
        """Return the handle of the group, given the live tensor and the address of each of a call's inputs."""

    @abstractmethod
    def copy(self, original: Any, buffer: CopyBuffer, tensors: list[Any]) -> Any:
        """Copy the memory behind a handle. Put the new live tensors into `tensors`, and return the copy's handle."""

    @abstractmethod
    def are_equal(self, first: Any, second: Any) -> bool:
        """Return whether the memory behind two handles has the same bits."""

    @abstractmethod
    def overwrite(self, target: Any, source: Any) -> None:
        """Give the memory behind one handle the bits of another's, without autograd's knowledge."""

    def is_overrun(self, copy: Any, buffer: CopyBuffer) -> bool:
        """Return whether something has written just outside a copy."""
        return False

    def is_copy_intact(self, copy: Any, original: Any, buffer: CopyBuffer) -> bool:
        """Return whether nothing has written to a copy or just outside it. The original must not have changed."""
        return not self.is_overrun(copy, buffer) and self.are_equal(copy, original)


class _SpanGroup(InputGroup):
    """A group that is copied as one span of bytes, from its lowest element to its highest, with any gaps."""

    def __init__(self, members: dict[int, Tensor], number: int) -> None:
        """`number` tells the groups of one call apart."""
        super().__init__(members)
        self._first_index, first = next(iter(members.items()))
        self._adapter = adapters.load(first.framework)
        self._low, high = _span_of(members)
        self.span_bytes = high - self._low
        self.start_from_first_member = self._low - first.offset  # in bytes from that member's address
        # A lone buffer that the op only writes is filled with NaN, so that an element which a kernel skips shows.
        self._is_filled_with_nan = len(members) == 1 and first.role == "out" and self.span_bytes == first.nbytes
        # Each group has its own pattern, or a kernel that copies past the ends of two groups would go unseen.
        self._guard_byte = _NAN_BYTE - 1 - number % 8

    def _start_of(self, tensor: Tensor, position: int) -> int:
        """Return where a member's first element lies, if the span begins at `position`."""
        return position + tensor.offset - self._low


def _span_of(members: dict[int, Tensor]) -> tuple[int, int]:
    """Return the start and the end of the bytes that the members' elements lie in, within their shared memory."""
    edges = [tensor.offset + edge for tensor in members.values() for edge in tensor.relative_byte_range]
    return min(edges), max(edges)


class HostGroup(_SpanGroup):
    """A group in host memory. A handle is the address of its span."""

    def __init__(self, members: dict[int, Tensor], number: int, free_position: int, is_below_autograd: bool) -> None:
        """The copy and its margins will lie in a buffer from `free_position`, which is aligned."""
        super().__init__(members, number)
        start = self.start_in_buffer = free_position + _MARGIN + self._low % ALIGNMENT
        stop = start + self.span_bytes
        self.needed_buffer_bytes = stop + _MARGIN + -stop % ALIGNMENT
        self._span = slice(start, stop)
        self._guard = bytes([self._guard_byte]) * _GUARD_BYTES
        self._before = slice(start - _GUARD_BYTES, start)
        self._after = slice(stop, stop + _GUARD_BYTES)
        self._is_below_autograd = is_below_autograd
        self._new_view = cast("Copyable", self._adapter).new_view

    def find_handle(self, tensors: list[Any], addresses: list[int]) -> int:
        return addresses[self._first_index] + self.start_from_first_member

    def copy(self, original: int, buffer: CopyBuffer, tensors: list[Any], has_bytes_already: bool = False) -> int:
        """Copy the span into the buffer, unless that `has_bytes_already`, and make its guards and its live tensors."""
        memory, address = buffer.memory, buffer.address + self.start_in_buffer
        if self._is_filled_with_nan:
            ctypes.memset(address, _NAN_BYTE, self.span_bytes)
        elif not has_bytes_already:
            memory[self._span] = _HOST_MEMORY[original - 1 : original - 1 + self.span_bytes]
        memory[self._before] = memory[self._after] = self._guard
        if self._is_below_autograd:
            # A framework's own ops are called so often that their views are kept. Each call still gets new objects.
            for index, view in buffer.kept_views.get(self) or buffer.kept_views.put(self, self._make_views(buffer)):
                tensors[index] = self._new_view(view)
        else:
            for index, view in self._make_views(buffer):
                tensors[index] = view
        return address

    def _make_views(self, buffer: CopyBuffer) -> list[tuple[int, Any]]:
        """Return the index of each member, with a live tensor that views the member's copy in the buffer."""
        views = []
        for index, tensor in self.members.items():
            description = _without_autograd(tensor) if self._is_below_autograd else tensor
            views.append((index, buffer.view(description, self._start_of(tensor, self.start_in_buffer))))
        return views

    def are_equal(self, first: int, second: int) -> bool:
        return not compare_memory(first, second, self.span_bytes)

    def overwrite(self, target: int, source: int) -> None:
        ctypes.memmove(target, source, self.span_bytes)

    def is_overrun(self, copy: int, buffer: CopyBuffer) -> bool:
        return buffer.memory[self._before] != self._guard or buffer.memory[self._after] != self._guard

    def is_copy_intact(self, copy: int, original: int, buffer: CopyBuffer) -> bool:
        # This runs for each input of each call, so it saves the calls of `is_overrun` and `are_equal`.
        has_guards = buffer.memory[self._before] == self._guard == buffer.memory[self._after]
        return has_guards and not compare_memory(copy, original, self.span_bytes)


class DeviceGroup(_SpanGroup):
    """A group on a device. A handle is a tensor of bytes that views its span."""

    def __init__(self, members: dict[int, Tensor], number: int, is_below_autograd: bool) -> None:
        if is_below_autograd:
            members = {index: _without_autograd(tensor) for index, tensor in members.items()}
        super().__init__(members, number)
        self._device = members[self._first_index].device
        self._on_device = cast("DeviceWatching", self._adapter)

    def find_handle(self, tensors: list[Any], addresses: list[int]) -> Any:
        return self._on_device.bytes_around(tensors[self._first_index], self.start_from_first_member, self.span_bytes)

    def copy(self, original: Any, buffer: CopyBuffer, tensors: list[Any]) -> Any:
        start = _MARGIN + self._low % ALIGNMENT
        stop = start + self.span_bytes
        storage = self._on_device.new_bytes(self._device, stop + _MARGIN, self._guard_byte)
        storage[start:stop] = _NAN_BYTE if self._is_filled_with_nan else original
        for index, tensor in self.members.items():
            tensors[index] = self._adapter.view(storage, tensor, self._start_of(tensor, start))
        return storage[start:stop]

    def are_equal(self, first: Any, second: Any) -> bool:
        return self._on_device.have_same_bits(first, second)

    def overwrite(self, target: Any, source: Any) -> None:
        target[:] = source

    def is_overrun(self, copy: Any, buffer: CopyBuffer) -> bool:
        guard = self._on_device.new_bytes(self._device, _GUARD_BYTES, self._guard_byte)
        guard_starts = (-_GUARD_BYTES, self.span_bytes)
        guards_now = (self._on_device.bytes_around(copy, start, _GUARD_BYTES) for start in guard_starts)
        return not all(self.are_equal(guard_now, guard) for guard_now in guards_now)


class RebuiltGroup(InputGroup):
    """A group whose values are read to the host, and are built into new tensors. A handle is its live tensors.

    That works in every framework, and takes no memory for wide gaps between the elements.
    """

    def __init__(self, members: dict[int, Tensor], names: list[str], is_below_autograd: bool) -> None:
        """`names` has the name of each of the call's inputs."""
        super().__init__(members)
        self._names = [names[index] for index in members]
        self._is_below_autograd = is_below_autograd

    @cached_property
    def _by_name(self) -> dict[str, Tensor]:
        tensors = map(_without_autograd, self.members.values()) if self._is_below_autograd else self.members.values()
        return dict(zip(self._names, tensors, strict=True))

    def find_handle(self, tensors: list[Any], addresses: list[int]) -> list[Any]:
        return [tensors[index] for index in self.members]

    def copy(self, original: list[Any], buffer: CopyBuffer, tensors: list[Any]) -> list[Any]:
        live_by_name = dict(zip(self._names, original, strict=True))
        built = build_tensors(self._by_name, lambda name: read_values(live_by_name[name]))
        for index, name in zip(self.members, self._names, strict=True):
            tensors[index] = built[name]
        return self.find_handle(tensors, [])

    def are_equal(self, first: list[Any], second: list[Any]) -> bool:
        return all(map(have_same_values, first, second))

    def overwrite(self, target: list[Any], source: list[Any]) -> None:
        for tensor, live, values in zip(self.members.values(), target, source, strict=True):
            if tensor.device == "cpu" and allows_raw_access(tensor.framework):  # Reading then gives no copy.
                read_values(live)[...] = read_values(values)


def _without_autograd(tensor: Tensor) -> Tensor:
    """Return the description without the flags that give a tensor a part in autograd."""
    if not tensor.traits:
        return tensor
    return replace(tensor, traits=tuple(trait for trait in tensor.traits if trait not in _AUTOGRAD_TRAITS))
