"""The operations with which optrace summarises a tensor on its own device, for the option `--stats`.

That option logs a few numbers, such as sums, for each result. An `Array` is a NumPy array.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from optrace import Unsupported
from optrace.model.protocols import Array

from .memory import has_own_memory
from .waiting import is_capturing_graph


@dataclass(frozen=True)
class TorchMath:
    """The array operations that each framework spells differently, for the tensors of one device."""

    device: torch.device
    # how many values to work on at once. The temporary tensors for that many take about 100 MB.
    piece_size: int = 1 << 22
    dtype_for_integer_sums: str = "float32"  # Apple's MPS has no float64.

    def cast(self, array: torch.Tensor, dtype: str) -> torch.Tensor:
        return array.to(getattr(torch, dtype))

    def bits_of(self, floats: torch.Tensor) -> torch.Tensor:
        """Return the bits of the floats, as signed integers of the same size."""
        return floats.view(torch.int32 if floats.itemsize == 4 else torch.int64)

    def pad(self, vector: torch.Tensor, before: int, after: int) -> torch.Tensor:
        """Return the vector with this many zeros before it and after it."""
        return torch.constant_pad_nd(vector, (before, after))

    def dot(self, array: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
        # A matrix product could run in TF32 or under autocast, and a GPU has none for integers.
        return (array * vector).sum(-1, dtype=array.dtype)

    def where(self, condition: torch.Tensor, array: torch.Tensor, otherwise: float) -> torch.Tensor:
        return array.masked_fill(~condition, otherwise)

    def count(self, flags: torch.Tensor) -> torch.Tensor:
        return flags.sum()

    def join(self, arrays: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the elements of all the tensors as one vector."""
        return torch.cat([array.reshape(-1) for array in arrays])

    def upload(self, array: Array) -> torch.Tensor:
        """Return a NumPy array as a tensor on the device."""
        return torch.from_numpy(array).to(self.device)

    def download(self, arrays: Sequence[torch.Tensor]) -> Array:
        """Return the elements of all the tensors as one NumPy vector on the host."""
        return np.asarray(self.join(arrays).cpu().numpy())


@contextmanager
def computing_on(tensor: torch.Tensor) -> Iterator[tuple[TorchMath, Any]]:
    """Yield the operations for the tensor's device, and the tensor's values. A complex value becomes two real ones.

    The ops within the `with` block are hidden from the program's dispatch modes and from autograd. Raises `Unsupported`
    if the tensor cannot be read.
    """
    if not has_own_memory(tensor) or not tensor.untyped_storage().nbytes():
        raise Unsupported("it has no memory of its own")
    if is_capturing_graph(tensor):  # a CUDA graph, or another device's equivalent
        raise Unsupported("any read would break the graph that is being captured")
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        try:
            yield TorchMath(tensor.device), _real_values(tensor)
        except RuntimeError as error:  # The device lacks the memory, or one of the ops.
            raise Unsupported(f"{tensor.device} cannot reduce it") from error


def _real_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's values, with a last axis of size 2 if they are complex.

    A tensor may have flags that negate or conjugate its memory. Not every device can copy such a tensor, so the
    flags are applied by arithmetic, to a view that has none.
    """
    values = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    values.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_complex():
        values = torch.view_as_real(values)
    if tensor.is_complex() and tensor.is_conj():
        values = torch.stack([values[..., 0], -values[..., 1]], -1)
    return -values if tensor.is_neg() else values
