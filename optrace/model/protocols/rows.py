"""Optional methods for tensors of which a call touches only a few rows, such as a paged KV cache.

They belong to a framework's adapter, which is the object that teaches optrace that framework. A row is one index of a
tensor's first dimension. An `Array` is a NumPy array.
"""

from typing import Any, Protocol

from optrace.model.elements import Array


class RowReading(Protocol):
    """A framework that can gather rows on a device, so that the rest of the tensor never crosses to the host."""

    def read_rows(self, tensor: Any, indices: Array) -> Array:
        """Return a host copy of the rows with these indices, which are distinct int64 values within range.

        Raises `Unsupported` if the rows cannot be read.
        """


class RowWriting(Protocol):
    """A framework whose tensors can take new values in some of their rows."""

    def write_rows(self, tensor: Any, indices: Array, rows: Array) -> None:
        """Write back rows that `read_rows` returned. Autograd must not count that as a change of the tensor."""
