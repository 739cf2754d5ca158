"""The memory behind a call's tensors, and what the call did to that memory.

A `Tensor` describes a tensor, and a *live* tensor is the framework's own object. A tensor's role says how the op uses
it: `in` is only read, `out` only written, `inout` both, and `scratch` is workspace. The tensors of one storage are laid
out in a `HostBlock` of host memory, which the framework's *adapter* then uploads to the device.

A *guard* is a known bit pattern around the tensors and between their elements. If it has changed after the call, the
call wrote out of bounds. A *pool* is a tensor of which a call touches only some rows. Its other rows have a known
value, the *filler*, and a write to one of those rows is a *stray write*.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from optrace.model.elements import Array, apply_conj_and_neg_flags, pack_elements
from optrace.model.errors import Unsupported
from optrace.model.record import Tensor
from optrace.replay.calling.guard import GUARD_BYTES, Guard
from optrace.replay.calling.observing import observe_tensor
from optrace.replay.calling.pools.filler import filler_for, find_stray_write
from optrace.replay.calling.pools.results import BuiltPool
from optrace.replay.checking.observation import ObservedValue
from optrace.runtime import adapters
from optrace.runtime.build import fill_block, upload_block
from optrace.runtime.memory import HostBlock, key_and_unique_address, tensors_with_touched_rows
from optrace.runtime.rows.filled_memory import ranges_maybe_written, split_range
from optrace.store.files import digest

# Up to this size, comparing all the memory with a copy is quicker than checking each tensor and guard.
_LARGEST_COPIED_BYTES = 1 << 16


class GuardedBuffer:
    """The tensors that share one storage, built on their device.

    `live_tensors` has the framework's tensors, by name. `number` tells the buffers of one call apart, so that their
    guards get different patterns. `poisons_pools` chooses the filler of any pools: NaN, or else an ordinary number.
    """

    def __init__(
        self, tensors: dict[str, Tensor], initial_values: Callable[[str], Array], number: int, poisons_pools: bool
    ) -> None:
        self._first_tensor = next(iter(tensors.values()))
        self._pools = tensors_with_touched_rows(tensors)
        filler = filler_for(next(iter(self._pools.values())), poisons_pools) if self._pools else None
        self._block = block = HostBlock(tensors, GUARD_BYTES, filler)
        self._guard = Guard(block, number)
        self._fill(initial_values)
        self._storage, self.live_tensors = upload_block(block)
        self._initial_layouts_and_addresses = self._layouts_and_addresses()

    def _fill(self, values: Callable[[str], Array]) -> None:
        """Write the tensors' values into the host's memory, and remember them so that a change can be seen."""
        block = self._block
        fill_block(block, values)
        # A small block is remembered whole, and a large one by a digest of each tensor.
        self._initial_bytes = block.memory.tobytes() if block.memory.size <= _LARGEST_COPIED_BYTES else None
        self._initial_digests = {}
        if self._initial_bytes is None:
            self._initial_digests = {name: self._digest_in(block.memory, name) for name in block.tensors}

    def try_to_overwrite_values(self, values: Callable[[str], Array]) -> bool:
        """Write other values into the same live tensors. Return False, and change nothing, if that cannot be done."""
        if self._pools:  # Overwriting a whole pool would take far longer than building a new one.
            return False
        # An adapter for immutable tensors has no `overwrite`.
        overwrite = getattr(adapters.load(self._first_tensor.framework), "overwrite", None)
        if (
            overwrite is None
            or not self._has_one_framework_and_device()
            or self._layouts_and_addresses() != self._initial_layouts_and_addresses
        ):
            return False
        self._fill(values)
        overwrite(self._storage, self._block.memory, list(self.live_tensors.values()))
        return True

    def is_surely_untouched(self) -> bool:
        """Return True if a quick check shows that the call changed nothing here. False means that it may have."""
        _, first_address = self._initial_layouts_and_addresses[0]
        if (
            self._initial_bytes is None
            or not first_address
            or self._layouts_and_addresses() != self._initial_layouts_and_addresses
        ):
            return False
        memory = self._borrow_or_read(len(self._initial_bytes))
        return memory is not None and memory.tobytes() == self._initial_bytes

    def tensor_at(self, device: str, address: int) -> str | None:
        """Return the name of the tensor whose memory included this address before the call, if there is one."""
        for position, (name, tensor) in enumerate(self._block.tensors.items()):
            _, start = self._initial_layouts_and_addresses[position]
            # This is the range of bytes that the tensor covers, counted from its first element.
            low, high = tensor.relative_byte_range
            if start and low <= address - start < high and tensor.device.partition(":")[0] == device.partition(":")[0]:
                return name
        return None

    def built_pools(self) -> list[BuiltPool]:
        """Return each pool that lies in this storage, with its address."""
        located = zip(self._block.tensors.items(), self._initial_layouts_and_addresses, strict=True)
        return [BuiltPool(tensor, address) for (name, tensor), (_, address) in located if name in self._pools]

    def written_tensors(self) -> dict[str, ObservedValue]:
        """Return the tensors that are outputs, either by their role or because the call changed them."""
        written = {}
        for name, tensor in self._block.tensors.items():
            if name in self._pools and self._was_resized(name):
                continue  # Its rows may be gone. `find_stray_write` reports it.
            after = observe_tensor(self.live_tensors[name], rows=tensor.rows if name in self._pools else None)
            if tensor.role == "scratch" or after.array is None or after.description is None:
                continue
            was_resized = after.description.shape != tensor.shape
            if tensor.role == "out" or was_resized or self._has_changed(name, after.array, after.description):
                written[name] = ObservedValue(after.description, after.array, declared_in_case=tensor)
        return written

    def find_out_of_bounds_write(self) -> str | None:
        """Say where the call wrote outside the tensors, if it did."""
        if any(map(self._was_resized, self._block.tensors)):
            return None  # A tensor that the call resized may rightly have grown into a guard.
        if self._pools:
            with suppress(Unsupported):  # The call has freed the storage.
                return self._guard.find_out_of_bounds_write(self._read_range)
            return None
        memory = self._read_storage()
        return None if memory is None else self._guard.find_out_of_bounds_write(memory.__getitem__)

    def find_stray_write(self) -> str | None:
        """Say where the call wrote to a row of a pool that it should not have touched, if it did."""
        if not self._pools:
            return None
        if resized := list(filter(self._was_resized, self._pools)):
            return f"changed the shape of {resized[0]}, of which it should touch only some rows"
        memory = self._block.memory
        adapter = adapters.adapter_of(type(self._storage))
        is_uploaded_copy = adapter is None or adapter.locate(self._storage)[1] != memory.ctypes.data
        # A copy on a device is checked in full, piece by piece. On the host, only pages that may have been written are.
        ranges = split_range(0, memory.size) if is_uploaded_copy else ranges_maybe_written(memory)
        with suppress(Unsupported):  # The call has freed the storage.
            return find_stray_write(self._block, ranges, self._read_range)
        return None

    def _was_resized(self, name: str) -> bool:
        return adapters.describe(self.live_tensors[name]).shape != self._block.tensors[name].shape

    def _read_range(self, wanted: slice) -> Array:
        """Return some of the storage's bytes. No others are copied from its device."""
        adapter = adapters.adapter_of(type(self._storage))
        assert adapter is not None
        start, stop, _ = wanted.indices(self._block.memory.size)
        return adapter.read(adapter.view(self._storage, Tensor("uint8", (stop - start,)), start))

    def _has_changed(self, name: str, values: Array, description: Tensor) -> bool:
        before = self._initial_digests.get(name) or self._digest_in(self._initial_bytes, name)
        # PyTorch can flag a view as conjugated or negated without changing its memory. Applying the flags a second time
        # undoes them, so that raw bytes are compared with raw bytes.
        after = digest(pack_elements(apply_conj_and_neg_flags(values, description), self._block.tensors[name]))
        return after != before

    def _digest_in(self, memory: Any, name: str) -> str:
        return digest(pack_elements(self._block.read(name, memory), self._block.tensors[name]))

    def _layouts_and_addresses(self) -> list[tuple[Any, int]]:
        """Return a summary of each tensor's layout, and its address. They change if the call reshapes or moves it."""
        locations = []
        for name, tensor in self._block.tensors.items():
            locations.append(
                key_and_unique_address(adapters.load(tensor.framework), self.live_tensors[name], tensor.device)
            )
        return locations

    def _has_one_framework_and_device(self) -> bool:
        """Return whether all the tensors belong to one framework and one device."""
        tensors = self._block.tensors
        return len(tensors) == 1 or len({(tensor.framework, tensor.device) for tensor in tensors.values()}) == 1

    def _borrow_or_read(self, size: int) -> memoryview | Array | None:
        """Return the storage's bytes: as a view if the adapter can lend one, and else by reading them."""
        lender = adapters.adapter_with_raw_bytes(self._first_tensor.framework)
        is_lendable = self._first_tensor.device == "cpu" and self._has_one_framework_and_device()
        return lender.borrow(self._storage, size) if lender and is_lendable else self._read_storage()

    def _read_storage(self) -> Array | None:
        adapter = adapters.adapter_of(type(self._storage))
        try:
            return adapter.read(self._storage) if adapter else None
        except Unsupported:  # The call has freed the storage.
            return None
