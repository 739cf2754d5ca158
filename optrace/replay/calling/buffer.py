"""One storage group of a call, built with guards around it, and what the call did to it."""

from collections.abc import Callable
from operator import call
from typing import Any

from optrace.model.elements import Array, pack, resolve_conj_neg
from optrace.model.errors import Unsupported
from optrace.model.record import Tensor
from optrace.replay.calling.poison import GUARD_BYTES, Guard
from optrace.replay.checking import observation
from optrace.replay.checking.observation import Output
from optrace.runtime import adapters
from optrace.runtime.build import fill_block, upload_block
from optrace.runtime.memory import HostBlock
from optrace.store.files import digest

_SMALL_BYTES = 1 << 16  # up to here, one look at all the memory is quicker than a look at each tensor and guard


class Buffer:
    def __init__(self, tensors: dict[str, Tensor], values: Callable[[str], Array], number: int) -> None:
        self._block = block = HostBlock(tensors, GUARD_BYTES)
        self._guard = Guard(block, number)
        fill_block(block, values)
        self._copy = block.memory.tobytes() if block.memory.size <= _SMALL_BYTES else None
        self._digests = {} if self._copy else {name: self._digest(name, block.memory) for name in tensors}
        self._storage, self.live = upload_block(block)
        self._adapter = adapters.adapter_of(type(self._storage))
        self._locators = [adapters.load(tensor.framework).locate for tensor in tensors.values()]
        self._is_on_host = all(tensor.device == "cpu" for tensor in tensors.values())
        self._places = self._locate()

    def is_as_built(self) -> bool:
        """Whether a glance shows that the call left it all alone."""
        if self._copy is None or not self._places[0][1] or self._locate() != self._places:
            return False
        borrow = self._is_on_host and getattr(self._adapter, "borrow", None)
        memory = borrow(self._storage, len(self._copy)) if borrow else self._memory()
        return memory is not None and memory.tobytes() == self._copy

    def changed(self) -> dict[str, Output]:
        """The tensors that are outputs, by their role or because the call wrote to them."""
        changed = {}
        for name, tensor in self._block.tensors.items():
            after = observation.of_tensor(self.live[name], False)
            if tensor.role == "scratch" or after.array is None or after.tensor is None:
                continue
            if tensor.role == "out" or after.tensor.shape != tensor.shape or self._differs(name, after):
                changed[name] = Output(after.tensor, after.array, declared=tensor)
        return changed

    def breach(self) -> str | None:
        """Where the call wrote outside the tensors. One that it resized may rightly have grown into a guard band."""
        members = self._block.tensors.items()
        if any(adapters.describe(self.live[name]).shape != tensor.shape for name, tensor in members):
            return None
        memory = self._memory()
        return None if memory is None else self._guard.breach(memory)

    def _differs(self, name: str, after: Output) -> bool:
        assert after.array is not None
        assert after.tensor
        before = self._digests.get(name) or self._digest(name, self._copy)
        return digest(pack(resolve_conj_neg(after.array, after.tensor), self._block.tensors[name])) != before

    def _digest(self, name: str, memory: Any) -> str:
        return digest(pack(self._block.view(name, memory), self._block.tensors[name]))

    def _locate(self) -> list[tuple[Any, int]]:
        return list(map(call, self._locators, self.live.values()))

    def _memory(self) -> Array | None:
        try:
            return self._adapter.read(self._storage) if self._adapter else None
        except Unsupported:  # the call freed it
            return None
