"""Calling a kernel in ways that show its reads and writes just outside its buffers.

A *fence* is memory that no process may touch. A buffer is put right before a fence, or right after one, so that a stray
access ends the process. Fences work only in the CPU's memory. On a device, and in any gap that alignment leaves beside
a fence, a *guard* is used: a known pattern of bytes, which shows stray writes.

A *procedure* takes a `Trial`, which is a case with its kernel and its reference. It calls the kernel and returns the
verdict. The procedures here ignore `other`, which is the trial of a second call. A `PreparedCall` has a case's
arguments, built for a call. Its `live_tensors` are the framework's own tensor objects, by name.
"""

import ctypes
import mmap
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from optrace.model.elements import Array
from optrace.model.record import Tensor
from optrace.replay.calling.devices import accelerators_of
from optrace.replay.calling.prepared_call import PreparedCall, await_if_async
from optrace.replay.checking.verdict import Verdict
from optrace.replay.monitor import ProcessStage
from optrace.replay.trial import Trial
from optrace.runtime import adapters
from optrace.runtime.build import fill_block
from optrace.runtime.memory import ALIGNMENT, HostBlock, storage_groups

BufferEnd: TypeAlias = Literal["start", "end"]

_FENCE_BYTES = 1 << 20  # A kernel that is one row off lands far outside its buffer.
_GUARD_BYTE = 0xA5
_GUARD_BYTES_ON_DEVICE = 4096
_MOST_ALLOCATIONS = 64  # A kernel allocates its buffers first. An interpreter then makes thousands of temporaries.
_MOST_ALLOCATED_BYTES = 32 << 20
_NO_ACCESS = 0
_SETUP_ERRORS = (OSError, MemoryError, RuntimeError, ValueError)  # The system or a framework refuses the memory.


@dataclass(frozen=True)
class FencedArgument:
    """A procedure that calls the kernel with a fence at one end of the tensor called `name`.

    With `drops_alignment`, the tensor loses its alignment, so that no gap is left before the fence. Without
    `is_protected`, the tensor lies in the same place, but the fence may be touched. That shows whether the tensor's
    address alone makes the kernel fail.
    """

    name: str
    end: BufferEnd
    drops_alignment: bool = False
    is_protected: bool = True

    def __call__(self, trial: Trial, other: Trial | None) -> Verdict:
        prepared_call = PreparedCall(trial.case, trial.kernel, trial.options.device, trial.stage_monitor)
        # A storage group has the tensors that share one block of memory.
        groups = [group for group in storage_groups(prepared_call.descriptions) if self.name in group]
        try:
            for group in groups:
                prepared_call.rebuild_arguments_with(self._rebuild(group, prepared_call.live_tensors))
        except _SETUP_ERRORS as error:
            return Verdict("error", str(error))
        _call(trial, prepared_call, enter_contexts=lambda stack: None)
        return Verdict("pass" if groups else "skipped")

    def _rebuild(self, group: dict[str, Tensor], live: dict[str, Any]) -> dict[str, Any]:
        """Return copies of the live tensors that share one block of memory, in a new block that lies beside a fence."""
        # A `HostBlock` lays the tensors out in the CPU's memory. Its usual memory is replaced by the fenced pages.
        block = HostBlock(group)
        pages, start = _pages_with_fences(
            block.memory.size, self.end, 1 if self.drops_alignment else ALIGNMENT, self.is_protected
        )
        block.memory = pages[start : start + block.memory.size]
        fill_block(block, lambda name: adapters.load(group[name].framework).read(live[name]))
        copies = {}
        for name, tensor in group.items():
            adapter = adapters.load(tensor.framework)  # An adapter makes and reads the tensors of one framework.
            copies[name] = adapter.view(adapter.upload(block.memory, "cpu", True), tensor, block.start(name))
        return copies


@dataclass(frozen=True)
class FencedAllocations:
    """A procedure that calls the kernel with a fence at one end of each buffer that the kernel allocates."""

    end: BufferEnd

    def __call__(self, trial: Trial, other: Trial | None) -> Verdict:
        prepared_call = PreparedCall(trial.case, trial.kernel, trial.options.device, trial.stage_monitor)
        # An adapter has `allocating_from` if its framework's allocations can be redirected to a function of ours.
        frameworks = [name for name in prepared_call.frameworks if hasattr(adapters.load(name), "allocating_from")]
        allocators = [_GuardingAllocator(framework, self.end) for framework in frameworks]

        def redirect_allocations(stack: ExitStack) -> None:
            for allocator in allocators:
                adapter: Any = adapters.load(allocator.framework)
                stack.enter_context(adapter.allocating_from(allocator.allocate))

        _call(trial, prepared_call, redirect_allocations)
        for allocator in allocators:
            if overrun := allocator.find_overrun():
                # The stray writes may have damaged this process, so later cases run in a new one.
                trial.stage_monitor.report_possible_damage()
                return Verdict("fail", overrun, cause="overrun")
            if allocator.error is not None:
                return Verdict("error", str(allocator.error))
        return Verdict("pass" if allocators else "skipped")


def _call(trial: Trial, prepared_call: PreparedCall, enter_contexts: Callable[[ExitStack], None]) -> None:
    """Call the kernel, and wait for its devices. `enter_contexts` may add contexts that last until that is done."""
    # The monitor is told that the kernel is running, so that a crash or a hang is blamed on the kernel.
    trial.stage_monitor.begin_stage(ProcessStage.RUNNING_KERNEL)
    # `recorded_context` applies the framework's recorded settings, such as autocast.
    with prepared_call.recorded_context(), ExitStack() as stack:
        enter_contexts(stack)
        await_if_async(trial.kernel.function(*prepared_call.args, **prepared_call.kwargs))
        for device in accelerators_of(prepared_call.descriptions.values()):
            device.wait()
    trial.stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK)


class _GuardingAllocator:
    """Hands out buffers with guards around them and, in the CPU's memory, with a fence at one end."""

    def __init__(self, framework: str, end: BufferEnd) -> None:
        self.framework = framework
        self.error: Exception | None = None  # why a buffer could not be guarded, if one could not
        self._adapter = adapters.load(framework)
        self._end = end
        self._buffers: list[tuple[Any, slice]] = []  # each block with its guards, and where the buffer lies in it

    def allocate(self, size: int, device: str, alignment: int) -> Any:
        """Return a tensor of `size` bytes, or None if enough has been handed out."""
        allocated_bytes = size + sum(place.stop - place.start for _, place in self._buffers)
        if len(self._buffers) >= _MOST_ALLOCATIONS or allocated_bytes > _MOST_ALLOCATED_BYTES:
            return None
        try:
            return self._allocate_guarded(size, device, alignment)
        except _SETUP_ERRORS as error:  # It must not reach the kernel, or the C code of NumPy that called this.
            self.error = error
            return None

    def _allocate_guarded(self, size: int, device: str, alignment: int) -> Any:
        if device == "cpu":
            memory, start = _pages_with_fences(size, self._end, alignment, is_protected=True)
        else:
            memory, start = np.empty(size + 2 * _GUARD_BYTES_ON_DEVICE, np.uint8), _GUARD_BYTES_ON_DEVICE
        memory.fill(_GUARD_BYTE)
        uploaded = self._adapter.upload(memory, device, True)
        self._buffers.append((uploaded, slice(start, start + size)))
        return uploaded[start : start + size]

    def find_overrun(self) -> str | None:
        """Say where the kernel wrote outside a buffer, if it did."""
        for uploaded, place in self._buffers:
            memory = self._adapter.read(uploaded)
            buffer = f"a buffer of {place.stop - place.start:,} bytes that it allocated"
            if (memory[place.stop :] != _GUARD_BYTE).any():
                return f"wrote after the end of {buffer}"
            if (memory[: place.start] != _GUARD_BYTE).any():
                return f"wrote before the start of {buffer}"
        return None


def _pages_with_fences(size: int, end: BufferEnd, alignment: int, is_protected: bool) -> tuple[Array, int]:
    """Return pages between two fences, and the offset in them at which a buffer has its `end` beside a fence."""
    usable_bytes = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
    everything = np.frombuffer(mmap.mmap(-1, usable_bytes + 2 * _FENCE_BYTES, mmap.MAP_PRIVATE), np.uint8)
    if is_protected:
        for fence in (everything[:_FENCE_BYTES], everything[-_FENCE_BYTES:]):
            _forbid_access(fence)
    start = (usable_bytes - size) // alignment * alignment if end == "end" else 0
    return everything[_FENCE_BYTES:-_FENCE_BYTES], start


def _forbid_access(pages: Array) -> None:
    c_library = ctypes.CDLL(None, use_errno=True)
    if c_library.mprotect(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size), _NO_ACCESS):
        raise OSError(ctypes.get_errno(), "mprotect failed")
