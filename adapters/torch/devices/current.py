"""The current device, on which Triton and CUDA extensions launch their kernels wherever the tensors are."""

from contextlib import AbstractContextManager

import torch


def using_device(device: str) -> AbstractContextManager[object]:
    """Return a context manager within which this is the current device. A name with no index changes nothing."""
    return torch.accelerator.device_index(torch.device(device).index)


def started_devices() -> list[str]:
    """Return the accelerator's name if this process has begun to use it. Asking does not start it."""
    accelerator = torch.accelerator.current_accelerator()
    backend = getattr(torch, accelerator.type, None) if accelerator else None
    is_initialized = getattr(backend, "is_initialized", None)
    return [str(accelerator)] if is_initialized and is_initialized() else []
