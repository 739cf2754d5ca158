"""Copying and comparing the memory of a *group*: those inputs of a call that share memory, or one input by itself.

A copy has the same strides, alignment and aliasing as the original. A *guard* is a known pattern of bytes on each side
of a copy. It shows an *overrun*: a write past the copy's ends. A *handle* refers to the memory of an original or of a
copy, and each class of group has its own type of handle.

A *live* tensor is a framework's own object, and a `Tensor` is only its description. A framework's built-in ops run
*below autograd*: autograd has already noted the call, so their copies need not track gradients.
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

PIECE_BYTES = 512 << 10  # This much memory fits in the cache of one processor core.
_MARGIN = 4096  # bytes on each side of a copy, in which a small overrun does no harm
_GUARD_BYTES = 64  # the part of the margin that is checked
_NAN_BYTE = 0xFF  # Repeated, it is a NaN in every float dtype of 16 bits or more.
_AUTOGRAD_TRAITS = ("requires_grad", "non_leaf", "parameter")  # A description's `traits` are its flags.
# An input's `role` says how the op uses it. With these, the op declares that it writes the input.
_WRITING_ROLES = ("out", "inout", "scratch")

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
        """Copy the memory behind the handle `original`, and return the copy's handle.

        `tensors` has a live tensor for each of the call's inputs. The members' items are replaced by their copies.
        `buffer` is host memory that the copy may use.
        """

    @abstractmethod
    def are_equal(self, first: Any, second: Any) -> bool:
        """Return whether the memory behind two handles has the same bits."""

    @abstractmethod
    def overwrite(self, target: Any, source: Any) -> None:
        """Copy the bits behind the handle `source` to the memory behind `target`. Autograd does not notice."""

    def is_overrun(self, copy: Any, buffer: CopyBuffer) -> bool:
        """Return whether something has written just outside a copy."""
        return False

    def is_copy_intact(self, copy: Any, original: Any, buffer: CopyBuffer) -> bool:
        """Return whether nothing has written to a copy or just outside it. This assumes an unchanged original."""
        return not self.is_overrun(copy, buffer) and self.are_equal(copy, original)


class _SpanGroup(InputGroup):
    """A group that is copied as one span of bytes, from its lowest element to its highest, with any gaps."""

    def __init__(self, members: dict[int, Tensor], number: int) -> None:
        """`number` is the position of this group among the groups of the call."""
        super().__init__(members)
        self._first_index, first = next(iter(members.items()))
        self._adapter = adapters.load(first.framework)  # the module with the functions for this framework
        # These two, and each member's `offset`, count bytes from the start of the memory that the members share.
        self._span_start, span_end = _span_of(members)
        self.span_bytes = span_end - self._span_start
        # where the span starts, in bytes from the address of the first member
        self.start_from_first_member = self._span_start - first.offset
        # The copy of an input that the op only writes is filled with NaN, so that an element which a kernel skips
        # shows.
        self._is_filled_with_nan = len(members) == 1 and first.role == "out" and self.span_bytes == first.nbytes
        # Each group has its own pattern. Otherwise a kernel could copy one group's guard over another's, unseen.
        self._guard_byte = _NAN_BYTE - 1 - number % 8

    def _start_of(self, tensor: Tensor, position: int) -> int:
        """Return where a member's first element lies, if the span begins at `position`."""
        return position + tensor.offset - self._span_start


def _span_of(members: dict[int, Tensor]) -> tuple[int, int]:
    """Return the start and the end of the bytes that the members' elements lie in, within their shared memory."""
    edges = [tensor.offset + edge for tensor in members.values() for edge in tensor.relative_byte_range]
    return min(edges), max(edges)


class HostGroup(_SpanGroup):
    """A group in host memory. A handle is the address of its span."""

    def __init__(self, members: dict[int, Tensor], number: int, free_position: int, is_below_autograd: bool) -> None:
        """The copy and its margins will lie in a buffer, from the aligned byte offset `free_position` onwards."""
        super().__init__(members, number)
        start = self.start_in_buffer = free_position + _MARGIN + self._span_start % ALIGNMENT
        stop = start + self.span_bytes
        self.needed_buffer_bytes = stop + _MARGIN + -stop % ALIGNMENT
        self._span = slice(start, stop)
        self._guard = bytes([self._guard_byte]) * _GUARD_BYTES
        self._guard_before = slice(start - _GUARD_BYTES, start)
        self._guard_after = slice(stop, stop + _GUARD_BYTES)
        self._is_below_autograd = is_below_autograd
        self._new_view = cast("Copyable", self._adapter).new_view  # makes another tensor for the same memory

    def find_handle(self, tensors: list[Any], addresses: list[int]) -> int:
        return addresses[self._first_index] + self.start_from_first_member

    def copy(self, original: int, buffer: CopyBuffer, tensors: list[Any], has_bytes_already: bool = False) -> int:
        """Copy the span into the buffer, write its guards, and put its live tensors into `tensors`.

        With `has_bytes_already`, the caller has copied the span itself.
        """
        memory, address = buffer.memory, buffer.address + self.start_in_buffer
        if self._is_filled_with_nan:
            ctypes.memset(address, _NAN_BYTE, self.span_bytes)
        elif not has_bytes_already:
            source = _HOST_MEMORY[original - 1 : original - 1 + self.span_bytes]
            if self.span_bytes <= PIECE_BYTES:
                memory[self._span] = source
            else:
                _copy_in_pieces(memory[self._span], source)
        memory[self._guard_before] = memory[self._guard_after] = self._guard
        if self._is_below_autograd:
            # Built-in ops are called so often that their views are cached. Each call still gets new objects.
            views = buffer.kept_views.get(self) or buffer.kept_views.put(self, self._make_views(buffer))
            for index, view in views:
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
        return buffer.memory[self._guard_before] != self._guard or buffer.memory[self._guard_after] != self._guard

    def is_copy_intact(self, copy: int, original: int, buffer: CopyBuffer) -> bool:
        # This runs for each input of each call, so the code of `is_overrun` and `are_equal` is repeated here.
        has_guards = buffer.memory[self._guard_before] == self._guard == buffer.memory[self._guard_after]
        return has_guards and not compare_memory(copy, original, self.span_bytes)


def _copy_in_pieces(target: memoryview, source: memoryview) -> None:
    """Copy a few megabytes. The C library has a quicker method for pieces that fit in the cache."""
    for start in range(0, len(source), PIECE_BYTES):
        target[start : start + PIECE_BYTES] = source[start : start + PIECE_BYTES]


class DeviceGroup(_SpanGroup):
    """A group on a device. A handle is a tensor of bytes that views its span."""

    def __init__(self, members: dict[int, Tensor], number: int, is_below_autograd: bool) -> None:
        if is_below_autograd:
            members = {index: _without_autograd(tensor) for index, tensor in members.items()}
        super().__init__(members, number)
        self._device = members[self._first_index].device
        self._device_adapter = cast("DeviceWatching", self._adapter)

    def find_handle(self, tensors: list[Any], addresses: list[int]) -> Any:
        return self._device_adapter.bytes_around(
            tensors[self._first_index], self.start_from_first_member, self.span_bytes
        )

    def copy(self, original: Any, buffer: CopyBuffer, tensors: list[Any]) -> Any:
        start = _MARGIN + self._span_start % ALIGNMENT
        stop = start + self.span_bytes
        storage = self._device_adapter.new_bytes(self._device, stop + _MARGIN, self._guard_byte)  # all guard bytes
        storage[start:stop] = _NAN_BYTE if self._is_filled_with_nan else original
        for index, tensor in self.members.items():
            tensors[index] = self._adapter.view(storage, tensor, self._start_of(tensor, start))
        return storage[start:stop]

    def are_equal(self, first: Any, second: Any) -> bool:
        return self._device_adapter.have_same_bits(first, second)

    def overwrite(self, target: Any, source: Any) -> None:
        target[:] = source

    def is_overrun(self, copy: Any, buffer: CopyBuffer) -> bool:
        guard = self._device_adapter.new_bytes(self._device, _GUARD_BYTES, self._guard_byte)
        guard_starts = (-_GUARD_BYTES, self.span_bytes)
        guards_now = (self._device_adapter.bytes_around(copy, start, _GUARD_BYTES) for start in guard_starts)
        return not all(self.are_equal(guard_now, guard) for guard_now in guards_now)


class RebuiltGroup(InputGroup):
    """A group that is copied by reading its values to the host and building new tensors from them.

    That works in every framework, and takes no memory for wide gaps between the elements. A handle is a list of the
    members' live tensors.
    """

    def __init__(self, members: dict[int, Tensor], names: list[str], is_below_autograd: bool) -> None:
        """`names` has the name of each of the call's inputs."""
        super().__init__(members)
        self._names = [names[index] for index in members]
        self._is_below_autograd = is_below_autograd

    @cached_property
    def _descriptions_by_name(self) -> dict[str, Tensor]:
        tensors = map(_without_autograd, self.members.values()) if self._is_below_autograd else self.members.values()
        return dict(zip(self._names, tensors, strict=True))

    def find_handle(self, tensors: list[Any], addresses: list[int]) -> list[Any]:
        return [tensors[index] for index in self.members]

    def copy(self, original: list[Any], buffer: CopyBuffer, tensors: list[Any]) -> list[Any]:
        live_by_name = dict(zip(self._names, original, strict=True))
        built = build_tensors(self._descriptions_by_name, lambda name: read_values(live_by_name[name]))
        for index, name in zip(self.members, self._names, strict=True):
            tensors[index] = built[name]
        return self.find_handle(tensors, [])

    def are_equal(self, first: list[Any], second: list[Any]) -> bool:
        return all(map(have_same_values, first, second))

    def overwrite(self, target: list[Any], source: list[Any]) -> None:
        for tensor, live, values in zip(self.members.values(), target, source, strict=True):
            # For a host tensor, `read_values` returns a view of its memory. Other tensors are left as they are.
            if tensor.device == "cpu" and allows_raw_access(tensor.framework):
                read_values(live)[...] = read_values(values)


def _without_autograd(tensor: Tensor) -> Tensor:
    """Return the description without the flags that make autograd track a tensor."""
    if not tensor.traits:
        return tensor
    return replace(tensor, traits=tuple(trait for trait in tensor.traits if trait not in _AUTOGRAD_TRAITS))
