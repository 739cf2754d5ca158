"""Copying and comparing the memory of tensors on their own device.

Raising `Unsupported` tells optrace that a tensor's elements cannot be read.
"""

import torch

from optrace import Unsupported

from ..devices.memory import has_own_memory
from ..devices.waiting import is_capturing_graph

# Comparing in these dtypes compares bits. As floats, a NaN would differ from itself, and -0.0 would equal 0.0.
_INTEGER_DTYPE_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_readable(tensor: torch.Tensor) -> None:
    """Raise `Unsupported` if computing with the tensor would fail, or would disturb the program."""
    if not has_own_memory(tensor):
        raise Unsupported("a tensor under vmap, grad or another transform has no memory of its own")
    if not tensor.is_cpu and is_capturing_graph(tensor):  # a CUDA graph, or another device's equivalent
        raise Unsupported("any read would break the graph that is being captured")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise Unsupported("its storage was freed")


def new_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return another tensor for the same elements, whose changes in place autograd does not notice.

    Unlike `detach`, `data` does not share the counter of such changes with the original.
    """
    return tensor.data


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy on the same device, through which gradients flow back to the tensor."""
    return tensor.clone()


def bytes_around(tensor: torch.Tensor, start: int, size: int) -> torch.Tensor:
    """Return a tensor of bytes that views `size` bytes of memory, from `start` bytes past the first element."""
    check_readable(tensor)
    storage = tensor.untyped_storage()
    offset = int(tensor.storage_offset()) * tensor.itemsize + start
    if offset < 0 or offset + size > storage.nbytes():
        raise Unsupported("its tensors overlap, but belong to different storages")
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage, offset, (size,), (1,))


def new_bytes(device: str, size: int, value: int) -> torch.Tensor:
    """Return a new tensor of bytes that all have this value."""
    try:
        return torch.full((size,), value, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise Unsupported(f"{device} has no room for a copy of the inputs") from MemoryError(error)


def have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors of one dtype, shape and device have the same bits in each element."""
    return torch.equal(_as_integers(first), _as_integers(second))


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's values, detached from autograd. A complex value becomes two, along a new last axis."""
    check_readable(tensor)
    values = tensor.data.resolve_conj().resolve_neg()
    return torch.view_as_real(values) if values.is_complex() else values


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    values = as_real(tensor)
    return values.view(_INTEGER_DTYPE_BY_SIZE[values.itemsize])
