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

_CPU_ALIGNMENT = 64  # in bytes, as PyTorch's allocator promises on the CPU
_DEVICE_ALIGNMENT = 512  # in bytes, as PyTorch's allocator promises on a GPU

# Takes a size in bytes, a device and an alignment. Returns a tensor of that many bytes, or None to decline.
_Allocate: TypeAlias = Callable[[int, str, int], torch.Tensor | None]


def allocating_from(allocate: _Allocate) -> Any:
    """Return a context manager within which each new tensor is moved into memory that `allocate` returns."""
    return _MovingMode(allocate)


class _MovingMode(TorchDispatchMode):
    """A dispatch mode, to which PyTorch hands each op. It runs the op, and then moves the op's new results."""

    def __init__(self, allocate: _Allocate) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._allocate = allocate

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False. Otherwise PyTorch would import its compiler, Dynamo, for this mode, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if _is_movable(leaf)]
        if func.namespace != "aten" and inputs:
            # A custom op allocates its buffers inside, so the mode stays on while its body runs.
            keys_below_modes = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
            with self:
                return func.redispatch(keys_below_modes & torch._C._dispatch_keys(inputs[0]), *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        return tree_map_only(torch.Tensor, partial(self._move_if_new, inputs), result)

    def _move_if_new(self, inputs: list[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of the tensor in memory from `allocate`.

        Return the tensor itself if it is a view of an input or cannot be moved, or if `allocate` declines.
        """
        if not _is_movable(tensor) or any(tensor.untyped_storage() is given.untyped_storage() for given in inputs):
            return tensor
        old_storage = tensor.untyped_storage()
        size = old_storage.nbytes()
        alignment = _CPU_ALIGNMENT if tensor.is_cpu else _DEVICE_ALIGNMENT
        memory = self._allocate(size, str(tensor.device), alignment) if size else None
        if memory is None:
            return tensor
        start = int(memory.storage_offset())
        new_storage = memory.untyped_storage()[start : start + size]
        new_storage.copy_(old_storage)
        return tensor.new_empty(0).set_(new_storage, tensor.storage_offset(), tensor.shape, tensor.stride())


# A kernel may use `torch.compile` inside. This tells the compiler to skip the mode's code, and all that it calls.
set_code_exec_strategy(
    _MovingMode.__torch_dispatch__.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
)


def _is_movable(value: object) -> bool:
    """Return whether the value is an ordinary strided tensor, which can be moved by copying its storage."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not isinstance(value, torch.Tensor):
        return False
    is_special = value.is_meta or value.is_nested or value.is_quantized or value.is_conj() or value.is_neg()
    return value.layout == torch.strided and not is_special
