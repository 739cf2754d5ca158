"""Reading the values of the running program's own (live) tensors, for a case.

A `Tensor` is only a description. `StoredValues` has a tensor's encoded data, or the reason why that is `omitted`. Large
data goes to a file beside the case.
"""

from collections.abc import Callable
from typing import Any

from optrace.model.errors import Unsupported
from optrace.model.protocols import DescriptionKey
from optrace.model.record import StoredValues, Tensor
from optrace.runtime import adapters
from optrace.runtime.rows.live import read_elements
from optrace.store import values
from optrace.store.values import SMALL_BYTES, Encoding, ValueFiles


class TensorReader:
    """Reads any live tensor that fits the description `tensor`. The quickest way to do so is chosen once."""

    __slots__ = ("_borrow_bytes", "_size", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._size = tensor.nbytes
        # If it is set, this gives a view of a tensor's memory, which saves a copy.
        self._borrow_bytes: Callable[[Any, int], memoryview | None] | None = None
        # A case stores exactly the bytes that a row-major, little-endian tensor has in host memory.
        # If `rows` is set, only some of the tensor's rows are stored.
        is_stored_as_it_is = tensor.strides is None and tensor.rows is None and "big_endian" not in tensor.traits
        if tensor.device == "cpu" and is_stored_as_it_is:
            lender = adapters.adapter_with_raw_bytes(tensor.framework)
            self._borrow_bytes = lender.borrow if lender else None

    def copy_if_small(self, live_tensor: Any) -> bytes | None:
        """Return the bytes that a case stores for a small tensor, or None if they are not quick to get."""
        if self._borrow_bytes is None or self._size > SMALL_BYTES or self.tensor.unsupported:
            return None
        memory = self._borrow_bytes(live_tensor, self._size)
        return memory.tobytes() if memory else None

    def read(self, live_tensor: Any, encoding: Encoding, files: ValueFiles) -> StoredValues:
        """Return the encoded values, or why they cannot be read. If they go to a file, it is added to `files`."""
        if self.tensor.unsupported:
            # `unsupported` says what kind of tensor this is, if optrace cannot handle that kind.
            return StoredValues(omitted=f"it is {self.tensor.unsupported}")
        if self._borrow_bytes and encoding != "numbers":
            memory = self._borrow_bytes(live_tensor, self._size)
            if memory:
                return values.encode_bytes(memory, encoding, files)
        try:
            return values.encode(read_elements(live_tensor, self.tensor), self.tensor, encoding, files)
        except Unsupported as reason:
            return StoredValues(omitted=str(reason))


class InputCheck:
    """What is needed to see whether a call has changed one of its inputs."""

    __slots__ = ("_locate", "_unchanged_key", "description", "may_change", "name", "reader")

    def __init__(self, name: str, reader: TensorReader, description: Tensor, may_change: bool) -> None:
        self.name = name
        self.reader = reader
        self.description = description  # as the adapter gave it before the call, without what the user declared
        self.may_change = may_change  # if not, its values are not read again
        self._locate = adapters.load(description.framework).locate
        self._unchanged_key: DescriptionKey | None = None

    def describe_if_reshaped(self, live_tensor: Any) -> Tensor | None:
        """Return the input's new description if the call has changed its dtype, its shape or its strides."""
        description_key, _ = self._locate(live_tensor)
        if description_key == self._unchanged_key:  # This is quicker than looking up the description.
            return None
        old = self.description
        new = adapters.describe(live_tensor)
        if (new.dtype, new.shape, new.strides) != (old.dtype, old.shape, old.strides):
            return new
        self._unchanged_key = description_key
        return None
