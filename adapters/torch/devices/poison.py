"""Filling each new tensor on a device with one repeated byte, the *poison*, so that uninitialised memory shows.

The device's own kernels for `empty`, `empty_strided` and `resize_` are wrapped during a `with` block. Other
allocations, such as `empty_like` and `new_empty`, call these kernels, from any thread, and also from C++ extensions and
custom ops. A dispatch mode would miss some of those, and would change the paths that PyTorch and its compiler take.
"""

import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

_lock = threading.Lock()
_open_block_counts: Counter[str] = Counter()  # by the type of device
_wrapped_kernels: dict[str, ExitStack] = {}  # Closing a stack gives that type of device its own kernels back.


@contextmanager
def filling_allocations(device: str, byte: int) -> Iterator[None]:
    """Fill each tensor that is allocated on this kind of device with `byte`, until the `with` block ends.

    Blocks that overlap share the first one's wrappers and its byte. A wrapper around a wrapper would crash the process
    under a dispatch mode, where PyTorch calls the newest Python kernel of an op in place of any older one.
    """
    device_type = torch.device(device).type
    with _lock:
        if not _open_block_counts[device_type]:
            _wrapped_kernels[device_type] = ExitStack()
            _wrapped_kernels[device_type].enter_context(_wrapping_kernels(device_type, byte))
        _open_block_counts[device_type] += 1
    try:
        yield
    finally:
        with _lock:
            _open_block_counts[device_type] -= 1
            if not _open_block_counts[device_type]:
                _wrapped_kernels.pop(device_type).close()


@contextmanager
def _wrapping_kernels(device_type: str, byte: int) -> Iterator[None]:
    dispatch_key = torch._C._dispatch_key_for_device(device_type)
    wrappers = {"empty.memory_format": _allocate, "empty_strided": _allocate, "resize_": _resize}
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns when a kernel is replaced.
            for op, wrapper in wrappers.items():
                kernel = torch.library.get_kernel(f"aten::{op}", dispatch_key)
                library.impl(op, partial(wrapper, kernel, byte), dispatch_key, with_keyset=True, allow_override=True)
        yield


def _allocate(kernel: Any, byte: int, dispatch_keys: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    tensor: torch.Tensor = kernel.call_boxed(dispatch_keys, *args, **kwargs)
    _fill_storage(tensor, 0, byte)
    return tensor


def _resize(kernel: Any, byte: int, dispatch_keys: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    old_size = tensor.untyped_storage().nbytes()
    kernel.call_boxed(dispatch_keys, tensor, *args, **kwargs)
    _fill_storage(tensor, old_size, byte)
    return tensor


def _fill_storage(tensor: torch.Tensor, start: int, byte: int) -> None:
    """Fill the tensor's storage from byte `start` to its end. This is queued on the device like any other kernel."""
    storage = tensor.untyped_storage()
    size = storage.nbytes() - start
    if size > 0:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage, start, (size,), (1,)).fill_(byte)


# A function that `torch.compile` made may call the wrappers between two graphs. This keeps the compiler out of them.
for _wrapper in (_allocate, _resize):
    set_code_exec_strategy(_wrapper.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
