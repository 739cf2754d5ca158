"""Moving the tensors that a kernel creates into memory that optrace provides.

`optrace stress` uses this to catch a kernel that reads or writes beyond a tensor which it allocated itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_ALIGNMENT = 64  # what PyTorch's allocator promises on the CPU
_DEVICE_ALIGNMENT = 512  # what it promises on a GPU

# Takes a size in bytes, a device and an alignment. Returns a tensor of that many bytes, or None to decline.
_Allocate: TypeAlias = Callable[[int, str, int], torch.Tensor | None]


def allocating_from(allocate: _Allocate) -> Any:
    """Return a context manager within which each new tensor is moved into memory that `allocate` returns."""
    return _MovingMode(allocate)


class _MovingMode(TorchDispatchMode):
    """A dispatch mode that runs each op, and then moves its new results."""

    def __init__(self, allocate: _Allocate) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._allocate = allocate

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, or PyTorch would import its compiler for this mode, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if _is_plain(leaf)]
        if func.namespace != "aten" and inputs:
            # A custom op allocates its buffers inside, so the mode stays on while its body runs.
            keys_below_modes = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
            with self:
                return func.redispatch(keys_below_modes & torch._C._dispatch_keys(inputs[0]), *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        return tree_map_only(torch.Tensor, partial(self._move_if_new, inputs), result)

    def _move_if_new(self, inputs: list[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of the tensor in provided memory, or the tensor itself if it is a view of an input."""
        if not _is_plain(tensor) or any(tensor.untyped_storage() is given.untyped_storage() for given in inputs):
            return tensor
        old_storage = tensor.untyped_storage()
        size = old_storage.nbytes()
        alignment = _ALIGNMENT if tensor.is_cpu else _DEVICE_ALIGNMENT
        memory = self._allocate(size, str(tensor.device), alignment) if size else None
        if memory is None:
            return tensor
        start = int(memory.storage_offset())
        new_storage = memory.untyped_storage()[start : start + size]
        new_storage.copy_(old_storage)
        return tensor.new_empty(0).set_(new_storage, tensor.storage_offset(), tensor.shape, tensor.stride())


# A kernel may use `torch.compile` inside, and that must not trace the mode.
set_code_exec_strategy(
    _MovingMode.__torch_dispatch__.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
)


def _is_plain(value: object) -> bool:
    """Return whether the value is an ordinary strided tensor, whose elements are all in its storage."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not isinstance(value, torch.Tensor):
        return False
    is_special = value.is_meta or value.is_nested or value.is_quantized or value.is_conj() or value.is_neg()
    return value.layout == torch.strided and not is_special
