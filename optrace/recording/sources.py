"""Taking the values of a signature's tensors. How to get at them is settled once."""

from typing import Any

from optrace.model.errors import Unsupported
from optrace.model.record import Tensor, Values
from optrace.runtime import adapters
from optrace.store import values
from optrace.store.values import Encoding, ValueFiles


class Source:
    __slots__ = ("_borrow", "_size", "adapter", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.adapter, self._size = tensor, adapters.load(tensor.framework), tensor.nbytes
        is_as_stored = tensor.device == "cpu" and tensor.strides is None and "big_endian" not in tensor.traits
        lender = adapters.lender(tensor.framework)
        self._borrow = lender.borrow if lender and is_as_stored else None

    def take(self, live: Any, encoding: Encoding, files: ValueFiles) -> Values:
        if self.tensor.unsupported:
            return Values(omitted=f"it is {self.tensor.unsupported}")
        if self._borrow and encoding != "numbers" and (memory := self._borrow(live, self._size)):
            return values.encode_bytes(memory, encoding, files)
        try:
            return values.encode(self.adapter.read(live), self.tensor, encoding, files)
        except Unsupported as reason:
            return Values(omitted=str(reason))
