"""Waiting for the work that is queued on a device. A *stream* is one of the device's queues."""

import torch

from .memory import has_own_memory


def is_capturing_graph(tensor: torch.Tensor) -> bool:
    """Return whether a CUDA graph, or another device's equivalent, is being captured on the current stream."""
    backend = getattr(torch, tensor.device.type, None)
    is_capturing = getattr(backend, "is_current_stream_capturing", None)
    return is_capturing is not None and bool(is_capturing())


def sync(tensor: torch.Tensor) -> None:
    """Wait until the work that is queued on the tensor's device is done."""
    if not (tensor.is_cpu or tensor.is_meta or is_capturing_graph(tensor)):
        torch.accelerator.synchronize(tensor.device)


def wait_for_stream(tensor: torch.Tensor) -> None:
    """Wait for the current stream of the tensor's device, by copying one byte of the tensor's storage to the host.

    `sync` would also wait for the other streams. That could hang, because a collective on one of them may be waiting
    for other ranks.
    """
    # A tensor under `vmap` or `grad` only wraps another one, and has no memory to copy from.
    if has_own_memory(tensor) and tensor.untyped_storage().nbytes() and not is_capturing_graph(tensor):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            first_byte = torch.empty(0, dtype=torch.uint8, device=tensor.device)
            first_byte.set_(tensor.untyped_storage(), 0, (1,), (1,)).cpu()
