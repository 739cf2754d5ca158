"""The functions by which optrace describes, reads and rebuilds PyTorch's tensors, on any device.

The protocols in `optrace.model.protocols` fix their names. The names that are imported as `x as x` are more such
functions, which optrace looks for in this module.

A `Tensor` is optrace's description of a `torch.Tensor`, whose `traits` are its flags. An `Array` is a NumPy array.
`DTYPES` has the dtypes that optrace knows, by name. Raising `Unsupported` makes optrace skip a tensor or a recorded
call, with that reason.
"""

import ctypes
from typing import Any

import numpy as np
import torch

from optrace import Unsupported
from optrace.adapter_api import DTYPES, MissingDtype, Trait, numpy_dtype
from optrace.model.protocols import Array, DescriptionKey, Tensor

from .allocation import allocating_from as allocating_from
from .compiler import compile as compile
from .devices.current import started_devices as started_devices
from .devices.current import using_device as using_device
from .devices.memory import allocation_of as allocation_of
from .devices.memory import has_own_memory
from .devices.poison import filling_allocations as filling_allocations
from .devices.reducing import computing_on as computing_on
from .devices.rows import read_rows as read_rows
from .devices.rows import write_rows as write_rows
from .devices.threads import waiting_context as waiting_context
from .devices.waiting import is_capturing_graph
from .devices.waiting import sync as sync
from .devices.waiting import wait_for_stream as wait_for_stream
from .gradients import differentiate as differentiate
from .layers.distributed import wrapper_packer
from .layers.forward import forward_of as forward_of
from .layers.graph_calls import graph_calls as graph_calls
from .plain_values import packer as packer
from .plain_values import unpack as unpack
from .plain_values import vouches_for as vouches_for
from .state import autocast_dtype as autocast_dtype
from .state import compute_dtype as compute_dtype
from .state import restore as restore
from .state import snapshot as snapshot
from .state import state as state
from .watching.concealing import call_below_autograd as call_below_autograd
from .watching.concealing import has_random_state as has_random_state
from .watching.concealing import hidden_from_program as hidden_from_program
from .watching.concealing import random_state as random_state
from .watching.concealing import set_random_state as set_random_state
from .watching.copying import bytes_around as bytes_around
from .watching.copying import copy_of as copy_of
from .watching.copying import have_same_bits as have_same_bits
from .watching.copying import new_bytes as new_bytes
from .watching.copying import new_view as new_view
from .watching.measuring import is_finite as is_finite
from .watching.measuring import largest_value as largest_value
from .watching.measuring import non_finite_figures as non_finite_figures
from .watching.measuring import relative_errors as relative_errors

ALIGNMENT = 64  # The CPU allocator aligns to this, so only an address modulo this is the same in every run.
_MPS_ALIGNMENT = 16  # On Apple's MPS, a storage's address is that of an object which `malloc` aligns only to this.
_MAX_COPIED_BYTES = 16 << 20  # `upload` does not copy larger host blocks, since that would touch all their pages.

_SUPPORTED_CLASSES = (torch.Tensor, torch.nn.Parameter)
# PyTorch's integers of fewer than 8 bits are only names, and do not say how a byte holds their values.
_NAME_BY_DTYPE = {getattr(torch, name): name for name in DTYPES if hasattr(torch, name) and DTYPES[name].bits >= 8}
# `int31` occurs in the test cases of the chip maker Cambricon, which optrace can read.
_DTYPE_BY_NAME = {name: dtype for dtype, name in _NAME_BY_DTYPE.items()} | {"int31": torch.int32}

# A view of all host memory, in which the byte at an address has the index `address - 1`. It starts at 1 because 0 is
# the null pointer. Reading through it changes nothing, whereas after `.numpy()` a storage can never be resized.
_HOST_MEMORY = memoryview((ctypes.c_ubyte * (2**62)).from_address(1))


def recognises(cls: type) -> bool:
    """Return whether instances of this class are PyTorch's tensors, and not wrappers such as `DTensor`."""
    # `wrapper_packer` returns a function for the class of a wrapper, and None for any other class.
    return issubclass(cls, torch.Tensor) and wrapper_packer(cls) is None


def locate(tensor: torch.Tensor) -> tuple[DescriptionKey, int]:
    """Return a hashable summary of all that `describe` reports, and the address of the first element or 0.

    This runs for every tensor of every call, and reading each attribute takes time. So it skips the attributes whose
    values follow from others, and makes no `torch.device` for the CPU.
    """
    cls = type(tensor)
    if cls in _SUPPORTED_CLASSES:
        try:
            address = tensor.data_ptr()
            dtype = tensor.dtype
            description_key = (
                cls,
                dtype,
                tensor.shape,
                tensor.stride(),
                None if tensor.is_cpu else tensor.device,
                address % ALIGNMENT,
                tensor.is_leaf if tensor.requires_grad else None,
                dtype.is_complex and tensor.is_conj(),
                tensor.is_neg(),
            )
            return description_key, address
        except RuntimeError:
            pass  # The tensor has no storage, or no strides.
    return (cls, describe(tensor)), 0


def describe(tensor: torch.Tensor) -> Tensor:
    """Return the tensor's description, without reading its values."""
    if torch._C._is_tracing():
        raise Unsupported("torch.jit.trace is running, and would see the recorder's own work")
    with torch._C.DisableTorchFunctionSubclass():
        if reason := _why_unsupported(tensor):
            return _describe_unsupported(tensor, reason)
        alignment = _MPS_ALIGNMENT if tensor.is_mps else ALIGNMENT
        return Tensor(
            dtype=_NAME_BY_DTYPE[tensor.dtype],
            shape=tuple(tensor.shape),
            strides=tensor.stride(),
            offset=tensor.data_ptr() % alignment if has_own_memory(tensor) else 0,
            device=str(tensor.device),
            framework="torch",
            traits=_traits_of(tensor),
        )


def _why_unsupported(tensor: torch.Tensor) -> str | None:
    """Return what kind of tensor this is, if it is a kind that cannot be rebuilt."""
    if type(tensor) not in _SUPPORTED_CLASSES:
        return f"a {type(tensor).__name__}"
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.is_meta:
        return "a meta tensor"
    if tensor.layout != torch.strided:
        return f"a {tensor.layout} tensor"
    if tensor.dtype not in _NAME_BY_DTYPE:
        return f"a tensor of dtype {tensor.dtype}"
    return None


def _describe_unsupported(tensor: torch.Tensor, reason: str) -> Tensor:
    """Describe a tensor that cannot be rebuilt. A symbolic size becomes 0, and an unknown dtype becomes uint8."""
    sizes = () if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested else tensor.shape
    shape = tuple(size if type(size) is int else 0 for size in sizes)
    dtype = _NAME_BY_DTYPE.get(tensor.dtype, "uint8")
    return Tensor(dtype, shape, device=str(tensor.device), framework="torch", unsupported=reason)


def _traits_of(tensor: torch.Tensor) -> tuple[Trait, ...]:
    """Return the names of the tensor's flags that are set, among the flags that a rebuilt tensor gets too."""
    flags: dict[Trait, bool] = {
        "conj": tensor.is_complex() and tensor.is_conj(),
        "neg": tensor.is_neg(),
        "requires_grad": tensor.requires_grad,
        "non_leaf": not tensor.is_leaf,
        "parameter": type(tensor) is torch.nn.Parameter,
    }
    return tuple(trait for trait, is_set in flags.items() if is_set)


def borrow(tensor: torch.Tensor, size: int) -> memoryview | None:
    """Return a view of the `size` bytes of a contiguous CPU tensor, or None if its storage does not have them."""
    try:
        start = tensor.data_ptr() - 1
    except RuntimeError:
        return None  # The tensor has no storage.
    is_in_storage = start > 0 and tensor.storage_offset() * tensor.itemsize + size <= tensor.untyped_storage().nbytes()
    return _HOST_MEMORY[start : start + size] if is_in_storage else None


def read(tensor: torch.Tensor) -> Array:
    """Return the elements as they are in memory, with no lazy conjugation or negation applied.

    The result is a view if the tensor is on the CPU, and otherwise a copy.
    """
    if not has_own_memory(tensor):
        raise Unsupported("a tensor under vmap, grad or another transform has no memory of its own")
    dtype = numpy_dtype(_NAME_BY_DTYPE[tensor.dtype])
    shape = tensor.shape
    if 0 in shape or tensor._is_zerotensor():
        return np.broadcast_to(np.zeros((), dtype), shape)
    storage = tensor.untyped_storage()
    span_bytes, byte_strides = _span_and_strides(tensor, dtype.itemsize)
    if tensor.storage_offset() * dtype.itemsize + span_bytes > storage.nbytes():
        raise Unsupported("its storage was freed")
    if not tensor.is_cpu:
        return _download(tensor)
    start = tensor.data_ptr() - 1
    array = _StorageArray(shape, dtype, _HOST_MEMORY[start : start + span_bytes], 0, byte_strides)
    array.storage = storage
    return np.asarray(array)


def _span_and_strides(tensor: torch.Tensor, itemsize: int) -> tuple[int, list[int] | None]:
    """Return the number of bytes from the first element to the end of the last, and the strides in bytes.

    The strides are None if the tensor is contiguous.
    """
    if tensor.is_contiguous():
        return tensor.numel() * itemsize, None
    byte_strides = [stride * itemsize for stride in tensor.stride()]
    last_element = sum([(size - 1) * stride for size, stride in zip(tensor.shape, byte_strides, strict=True)])
    return last_element + itemsize, byte_strides


class _StorageArray(np.ndarray[Any, Any]):
    """An array that views a tensor's storage, and keeps that storage alive."""

    storage: torch.UntypedStorage


def _download(tensor: torch.Tensor) -> Array:
    """Return a host copy of a device tensor. The copy waits for the work on the current stream, and for no other."""
    if is_capturing_graph(tensor):  # a CUDA graph, or another device's equivalent
        raise Unsupported("any read would break the graph that is being captured")
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        # Copy through a new view that has no conj or neg flag, and in which each broadcast axis has one element.
        shape = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        raw = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        raw.set_(tensor.untyped_storage(), tensor.storage_offset(), shape, tensor.stride())
        return np.broadcast_to(read(raw.cpu()), tensor.shape)


def upload(memory: Array, device: str, shared: bool) -> torch.Tensor:
    """Return a tensor of these bytes on the device.

    With `shared`, a tensor on the CPU uses this very memory, because something else views it too.
    """
    storage = torch.from_numpy(memory)
    if device == "cpu":
        # A copy is better where possible: an op may resize an `out=` argument, and PyTorch can resize only memory that
        # it has allocated.
        return storage if shared or memory.size > _MAX_COPIED_BYTES else storage.clone()
    try:
        return storage.to(device)
    except torch.OutOfMemoryError as error:
        raise Unsupported(f"{device} has no room for {memory.size:,} bytes") from MemoryError(error)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise Unsupported(f"cannot use the device {device} ({cause}); choose one with --device") from error


def overwrite(storage: torch.Tensor, memory: Array, views: list[torch.Tensor]) -> None:
    """Copy these bytes into `storage`, and tell autograd that each of its `views` was changed in place."""
    storage.copy_(torch.from_numpy(memory))
    for tensor in views:
        torch.autograd.graph.increment_version(tensor)


def view(storage: torch.Tensor, description: Tensor, start: int) -> torch.Tensor:
    """Return a view of `storage` that fits the description, and whose first element is at byte `start`."""
    if torch.is_inference_mode_enabled():  # A tensor that is made in the caller's inference mode works only there.
        with torch.inference_mode(False):
            return view(storage, description, start)
    if description.dtype not in _DTYPE_BY_NAME:
        raise Unsupported(f"PyTorch has no dtype {description.dtype}")
    memory = storage.untyped_storage()
    start_in_memory = int(storage.storage_offset()) * storage.itemsize + start
    offset, spare_bytes = divmod(start_in_memory, description.itemsize)
    if spare_bytes:
        memory = memory[spare_bytes:]  # PyTorch counts a view's offset in whole elements.
    try:
        tensor = storage.new_empty(0, dtype=_DTYPE_BY_NAME[description.dtype])
    except TypeError as error:  # MPS has no float64.
        raise MissingDtype(f"{storage.device} has no dtype {description.dtype}") from error
    tensor.set_(memory, offset, description.shape, description.element_strides)
    return _with_traits(tensor, description.traits) if description.traits else tensor


def _with_traits(tensor: torch.Tensor, traits: tuple[Trait, ...]) -> torch.Tensor:
    """Return the tensor with its recorded flags set: lazy conjugation and negation, and those of autograd."""
    torch._C._set_conj(tensor, "conj" in traits)
    torch._C._set_neg(tensor, "neg" in traits)
    if "parameter" in traits:
        return torch.nn.Parameter(tensor, "requires_grad" in traits)
    if "non_leaf" in traits:
        with torch.enable_grad():
            _MakeNonLeaf.apply(tensor, torch.zeros((), requires_grad=True))  # type: ignore[no-untyped-call]
        return tensor
    return tensor.requires_grad_("requires_grad" in traits)


class _MakeNonLeaf(torch.autograd.Function):
    """An op that gives a tensor an autograd history, and leaves its memory alone. A leaf would refuse in-place ops."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, needs_grad: torch.Tensor) -> torch.Tensor:
        """Mark the tensor as changed in place, and return it.

        `needs_grad` is there because autograd records an op only if one of its inputs requires a gradient.
        """
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, None]:
        return None, None
