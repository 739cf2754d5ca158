"""PyTorch tensors, on any device. This module is the adapter; its siblings hold the optional parts."""

import ctypes
from typing import Any

import numpy as np
import torch

from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.protocols import Fingerprint, Function
from optrace.model.record import Tensor, Trait

from .plain import packer as packer
from .plain import unpack as unpack
from .plain import vouches_for as vouches_for
from .state import restore as restore
from .state import snapshot as snapshot
from .state import state as state

ALIGNMENT = 64  # the CPU allocator's: any higher bit of an address is chance
_COPIED_BYTES = 16 << 20

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_NAMES = {getattr(torch, name): name for name in DTYPES if hasattr(torch, name) and "int4" not in name}
_BY_NAME = {name: dtype for dtype, name in _NAMES.items()} | {"int31": torch.int32}

_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
_has_storage = torch._C._has_storage

# Host memory from address 1 on. Reading through it leaves no trace, whereas `.numpy()` pins the storage's size.
_MEMORY = memoryview((ctypes.c_ubyte * (2**62)).from_address(1))


def recognises(cls: type) -> bool:
    return issubclass(cls, torch.Tensor)


def locate(t: torch.Tensor) -> tuple[Fingerprint, int]:
    cls = type(t)
    if cls in _ORDINARY:
        try:
            address, dtype, device = t.data_ptr(), t.dtype, t.is_cpu or t.device
            grad, conj = t.requires_grad and 1 + t.is_leaf, dtype.is_complex and t.is_conj()
            return (cls, dtype, t.shape, t.stride(), device, address % ALIGNMENT, grad, conj, t.is_neg()), address
        except RuntimeError:
            pass  # it has no storage, or no strides
    return (cls, describe(t)), 0


def describe(t: torch.Tensor) -> Tensor:
    if torch._C._is_tracing():
        raise Unsupported("torch.jit.trace is running, and would see the recorder's own work")
    with torch._C.DisableTorchFunctionSubclass():
        if reason := _unsupported(t):
            shape = () if t.is_nested else tuple(size if type(size) is int else 0 for size in t.shape)
            dtype = _NAMES.get(t.dtype, "uint8")
            return Tensor(dtype, shape, device=str(t.device), framework="torch", unsupported=reason)
        traits: dict[Trait, bool] = {
            "conj": t.is_complex() and t.is_conj(),
            "neg": t.is_neg(),
            "requires_grad": t.requires_grad,
            "non_leaf": not t.is_leaf,
            "parameter": type(t) is torch.nn.Parameter,
        }
        return Tensor(
            _NAMES[t.dtype],
            tuple(t.shape),
            t.stride(),
            0 if _is_wrapper(t) else t.data_ptr() % ALIGNMENT,
            str(t.device),
            framework="torch",
            traits=tuple(trait for trait, has in traits.items() if has),
        )


def _unsupported(t: torch.Tensor) -> str | None:
    if type(t) not in _ORDINARY:
        return f"a {type(t).__name__}"
    if t.is_nested or t.is_meta:
        return "a nested tensor" if t.is_nested else "a meta tensor"
    if t.layout != torch.strided:
        return f"a {t.layout} tensor"
    return None if t.dtype in _NAMES else f"a tensor of dtype {t.dtype}"


def _is_wrapper(t: torch.Tensor) -> bool:
    return _is_transformed(t) or not _has_storage(t)


def borrow(t: torch.Tensor, size: int) -> memoryview | None:
    try:
        start = t.data_ptr() - 1
    except RuntimeError:
        return None  # it has no storage
    is_there = start > 0 and t.storage_offset() * t.itemsize + size <= t.untyped_storage().nbytes()
    return _MEMORY[start : start + size] if is_there else None


def read(t: torch.Tensor) -> Array:
    if _is_wrapper(t):
        raise Unsupported("a tensor under vmap, grad or another transform has no memory of its own")
    dtype, shape = numpy_dtype(_NAMES[t.dtype]), t.shape
    if 0 in shape or t._is_zerotensor():
        return np.broadcast_to(np.zeros((), dtype), shape)
    storage, size = t.untyped_storage(), dtype.itemsize
    strides, count = None, t.numel()
    if not t.is_contiguous():
        strides = [stride * size for stride in t.stride()]
        count = 1 + sum([(length - 1) * stride for length, stride in zip(shape, t.stride(), strict=True)])
    if (t.storage_offset() + count) * size > storage.nbytes():
        raise Unsupported("its storage was freed")
    if not t.is_cpu:
        return _download(t)
    start = t.data_ptr() - 1
    borrowed = _Borrowed(shape, dtype, _MEMORY[start : start + count * size], 0, strides)
    borrowed.owner = storage
    return np.asarray(borrowed)


class _Borrowed(np.ndarray[Any, Any]):
    """A view that keeps the storage under it alive."""

    owner: Any


def _download(t: torch.Tensor) -> Array:
    """A copy on the current stream, so it waits for the work queued there and for no other."""
    if _is_capturing_graph(t):
        raise Unsupported("any read would break the graph that is being captured")
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        shape = [size if stride else 1 for size, stride in zip(t.shape, t.stride(), strict=True)]
        raw = torch.empty(0, dtype=t.dtype, device=t.device)
        raw.set_(t.untyped_storage(), t.storage_offset(), shape, t.stride())
        return np.broadcast_to(read(raw.cpu()), t.shape)


def _is_capturing_graph(t: torch.Tensor) -> bool:
    backend = getattr(torch, t.device.type, None)
    return bool(getattr(backend, "is_current_stream_capturing", bool)())


def sync(t: torch.Tensor) -> None:
    if not (t.is_cpu or t.is_meta or _is_capturing_graph(t)):
        torch.accelerator.synchronize(t.device)


def upload(memory: Array, device: str, shared: bool) -> torch.Tensor:
    storage = torch.from_numpy(memory)
    if device == "cpu":
        # Only memory from PyTorch's own allocator can be resized, as `out=` arguments are.
        return storage if shared or memory.size > _COPIED_BYTES else storage.clone()
    try:
        return storage.to(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise Unsupported(f"cannot use the device {device} ({cause}); choose one with --device") from error


def view(storage: torch.Tensor, tensor: Tensor, start: int) -> torch.Tensor:
    if tensor.dtype not in _BY_NAME:
        raise Unsupported(f"PyTorch has no dtype {tensor.dtype}")
    memory = storage.untyped_storage()
    offset, misaligned = divmod(int(storage.storage_offset()) * storage.itemsize + start, tensor.itemsize)
    t = torch.empty(0, dtype=_BY_NAME[tensor.dtype], device=storage.device)
    t.set_(memory[misaligned:] if misaligned else memory, offset, tensor.shape, tensor.element_strides)
    return _with_traits(t, tensor.traits) if tensor.traits else t


def _with_traits(t: torch.Tensor, traits: tuple[Trait, ...]) -> torch.Tensor:
    torch._C._set_conj(t, "conj" in traits)
    torch._C._set_neg(t, "neg" in traits)
    if "parameter" in traits:
        return torch.nn.Parameter(t, "requires_grad" in traits)
    if "non_leaf" in traits:
        with torch.enable_grad():
            _Derived.apply(t, torch.zeros((), requires_grad=True))  # type: ignore[no-untyped-call]
        return t
    return t.requires_grad_("requires_grad" in traits)


class _Derived(torch.autograd.Function):
    """Gives a tensor a history and leaves its memory alone. A leaf would refuse in-place ops."""

    @staticmethod
    def forward(ctx: Any, t: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(t)
        return t

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, None]:
        return None, None


def compile(function: Function) -> Function:
    """One whole graph, or an error. The reset keeps the ninth shape from silently running uncompiled."""
    torch.compiler.reset()
    graphs = []

    def backend(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor")(graph, inputs)

    whole = torch.compile(
        lambda *args, **kwargs: function(*args, **kwargs), backend=backend, fullgraph=True, dynamic=False
    )

    def compiled(*args: Any, **kwargs: Any) -> Any:
        if graphs:
            return whole(*args, **kwargs)
        with torch._dynamo.config.patch(suppress_errors=False):
            result = whole(*args, **kwargs)
        if not graphs:
            raise Unsupported("torch.compile found nothing to compile, or is disabled")
        return result

    return compiled
