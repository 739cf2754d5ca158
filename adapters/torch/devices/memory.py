"""Finding out which memory a tensor lies in."""

import torch

_is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
_has_storage = torch._C._has_storage


def has_own_memory(tensor: torch.Tensor) -> bool:
    """Return whether the tensor has a storage. One under `torch.vmap` or `torch.func.grad` only wraps another."""
    return not _is_functorch_wrapper(tensor) and _has_storage(tensor)


def allocation_of(tensor: torch.Tensor) -> int | None:
    """Return the address of the tensor's storage, or None if PyTorch did not allocate it, as with a DLPack import."""
    storage = tensor.untyped_storage()
    return storage.data_ptr() if storage.resizable() else None
