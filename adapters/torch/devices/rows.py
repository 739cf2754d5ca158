"""Copying a few rows of a large tensor, such as a paged KV cache, to the host and back.

A row is one index of the tensor's first dimension. The rows are gathered and scattered on the tensor's own device. An
`Array` is a NumPy array, and `numpy_dtype` returns NumPy's dtype for a dtype's name.
"""

import numpy as np
import torch

from optrace import Unsupported
from optrace.adapter_api import numpy_dtype
from optrace.model.protocols import Array

from .memory import has_own_memory
from .waiting import is_capturing_graph

# A dtype of each size in bytes that every device can gather and scatter bit for bit. float8 and uint16 would not do.
_PLAIN_DTYPE_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def read_rows(tensor: torch.Tensor, indices: Array) -> Array:
    """Return a host copy of these rows, with their bits unchanged. Raises `Unsupported` if they cannot be read."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        rows = _raw_view(tensor)[torch.from_numpy(indices).to(tensor.device)].contiguous().cpu()
        return rows.numpy().view(numpy_dtype(str(tensor.dtype).removeprefix("torch.")))


def write_rows(tensor: torch.Tensor, indices: Array, rows: Array) -> None:
    """Write back rows that `read_rows` returned. Autograd does not notice that the tensor has changed."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        raw = _raw_view(tensor)
        as_bytes = torch.from_numpy(np.array(rows, order="C").reshape(-1).view(np.uint8))
        raw_rows = as_bytes.view(raw.dtype).reshape(rows.shape)
        raw[torch.from_numpy(indices).to(tensor.device)] = raw_rows.to(tensor.device)


def _raw_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the tensor's memory in a dtype of `_PLAIN_DTYPE_BY_SIZE`, detached from autograd.

    The view has no flag for lazy conjugation or negation.
    """
    if not has_own_memory(tensor):
        raise Unsupported("a tensor under vmap, grad or another transform has no memory of its own")
    if not tensor.is_cpu and is_capturing_graph(tensor):  # a CUDA graph, or another device's equivalent
        raise Unsupported("any read would break the graph that is being captured")
    storage = tensor.untyped_storage()
    last_element = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if (tensor.storage_offset() + last_element + 1) * tensor.itemsize > storage.nbytes():
        raise Unsupported("its storage was freed")
    raw = torch.empty(0, dtype=_PLAIN_DTYPE_BY_SIZE[tensor.itemsize], device=tensor.device)
    return raw.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
