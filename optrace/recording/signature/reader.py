"""Reading the values of a running program's tensors, so that they can be stored in a case file.

A *live* tensor is the program's own object, and a `Tensor` is only its description. `StoredValues` has a tensor's
encoded data, or the reason why the data is `omitted`. Large data goes to a file beside the case. An adapter is
optrace's code for one framework.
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
        # This function returns a view of a tensor's memory, which saves a copy. It is None if a view would not do.
        self._borrow_bytes: Callable[[Any, int], memoryview | None] | None = None
        # A view will do for a row-major, little-endian tensor on the CPU, since a case stores exactly those bytes.
        # `strides` is None for a row-major tensor. If `rows` is set, only some of the tensor's rows are stored.
        is_stored_as_it_is = tensor.strides is None and tensor.rows is None and "big_endian" not in tensor.traits
        if tensor.device == "cpu" and is_stored_as_it_is:
            adapter = adapters.adapter_with_raw_bytes(tensor.framework)
            self._borrow_bytes = adapter.borrow if adapter else None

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
    """The data that is needed to find out whether a call has changed one of its input tensors."""

    __slots__ = ("_key_and_address_of", "_unchanged_key", "description", "may_change", "name", "reader")

    def __init__(self, name: str, reader: TensorReader, description: Tensor, may_change: bool) -> None:
        self.name = name
        self.reader = reader
        self.description = description  # the input before the call, without the user's `Arg` hints
        self.may_change = may_change  # whether the input's values must be read again after the call
        # This function returns a hashable form of a tensor's description (its key), and the tensor's address.
        self._key_and_address_of = adapters.load(description.framework).locate
        self._unchanged_key: DescriptionKey | None = None

    def describe_if_reshaped(self, live_tensor: Any) -> Tensor | None:
        """Return the input's new description if the call has changed its dtype, its shape or its strides."""
        description_key, _ = self._key_and_address_of(live_tensor)
        if description_key == self._unchanged_key:  # This is quicker than looking up the description.
            return None
        old = self.description
        new = adapters.describe(live_tensor)
        if (new.dtype, new.shape, new.strides) != (old.dtype, old.shape, old.strides):
            return new
        self._unchanged_key = description_key
        return None
