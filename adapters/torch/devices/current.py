"""PyTorch's current device. Triton and CUDA extensions launch kernels there, even if the tensors are elsewhere."""

from contextlib import AbstractContextManager

import torch


def using_device(device: str) -> AbstractContextManager[object]:
    """Return a context manager within which this is the current device. A name like "cuda" alone changes nothing."""
    return torch.accelerator.device_index(torch.device(device).index)


def started_devices() -> list[str]:
    """Return a list with the accelerator's name if this process has initialised it, or else an empty list.

    Asking does not initialise the accelerator.
    """
    accelerator = torch.accelerator.current_accelerator()
    backend = getattr(torch, accelerator.type, None) if accelerator else None
    is_initialized = getattr(backend, "is_initialized", None)
    return [str(accelerator)] if is_initialized and is_initialized() else []
