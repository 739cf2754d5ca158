"""The dispatch mode that passes PyTorch's ops to a recorder.

A *dispatch mode* is an object, on a stack of each thread, to which PyTorch's dispatcher hands each op. An *overload* is
one signature of an op, such as `aten.add.Tensor`. A `Recorder` is the object of optrace that runs a call and records
it.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._C import DispatchKey, _dispatch_tls_set_dispatch_key_excluded
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor

from optrace.adapter_api import report_missed_calls
from optrace.model.protocols import Op, Recorder

from ..modes import UntracedMode
from ..schemas import op_of, randomness_switches
from .origin import find_caller_and_module
from .unseen import patch_compiled_kernel_runners

# These dispatch keys handle lazy views, such as a tensor that is only flagged as conjugated. PyTorch turns them off
# while a mode runs. Kernels that make such views inside, as complex `pinv` does, would then give wrong results.
_LAZY_VIEW_KEYS = (DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)
_META_DEVICE = torch.device("meta")

_is_grad_enabled = torch.is_grad_enabled  # looked up once, because it is called for every view op


class _OverloadInfo:
    """What the mode needs to know about one overload, worked out on its first call."""

    def __init__(self, overload: OpOverload) -> None:
        self.overload = overload  # kept alive, because its id is the key in `_info_by_overload_id`
        self.is_custom = overload.namespace not in ("aten", "prim", "prims")
        # A view op calls no kernel, unless it is composed of other ops, as `reshape` is.
        is_composite = overload.is_view and overload.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
        self.may_call_kernels = self.is_custom or is_composite or not overload.is_view
        # These are the arguments that can turn the op's randomness off, or None if the op is never random.
        self.randomness_switches = randomness_switches(overload)
        # An `Op` is optrace's description of an operator. The outputs of a `random` one are not compared at replay.
        self.deterministic_op = op_of(overload, random=False)
        self.op = self.deterministic_op if self.randomness_switches is None else op_of(overload, random=True)

    def op_for_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        """Return the op for one call. It is not marked as random if an argument like `dropout_p=0` turns that off."""
        for position, name, default in self.randomness_switches or ():
            value = args[position] if position < len(args) else kwargs.get(name, default)
            if value == 0:
                return self.deterministic_op
        return self.op


_info_by_overload_id: dict[int, _OverloadInfo] = {}  # An id is quicker to hash than an overload.


class _RecordingMode(UntracedMode):
    """The dispatch mode that hands each op to the last of its `recorders`.

    The mode keeps the recorders itself, because autograd's threads inherit the mode but no context variable.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorders: list[Recorder] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Return True, so that compiled functions stay compiled while the mode is on."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        """Run the overload `func`, through the recorder if the call may be recorded."""
        kwargs = kwargs or {}
        if types:  # the subclasses of `torch.Tensor` among the arguments
            if any(map(_is_distributed_wrapper, types)):
                return NotImplemented  # The wrapper then calls ops on its local tensors, which come back here.
            if FakeTensor in types:  # PyTorch is only working out shapes.
                return func(*args, **kwargs)
        info = _info_by_overload_id.get(id(func))
        if info is None:
            # A higher-order op, such as `torch.cond`, is not an overload. The ops inside it run with no mode.
            if not isinstance(func, OpOverload):
                # This counts the call as not recorded, for the summary that optrace prints at exit.
                report_missed_calls(f"the ops inside PyTorch's {func.name()}")
                return func(*args, **kwargs)
            info = _info_by_overload_id[id(func)] = _OverloadInfo(func)
        if info.may_call_kernels:
            for key in _LAZY_VIEW_KEYS:
                _dispatch_tls_set_dispatch_key_excluded(key, False)
            if info.is_custom:
                _resume_autocast()
        op = info.op_for_call(args, kwargs) if info.randomness_switches else info.op
        # Half of a model's calls are views, which are recorded only if the user selects them by name (`on_request`). An
        # unwanted view skips `find_caller_and_module`, the slow search for the calling line and layer. But if gradients
        # are on, that search must run, because it also notes the line and the layer for the backward pass.
        is_unwanted = not self.recorders or (op.on_request and not (_is_grad_enabled() or self.recorders[-1].wants(op)))
        if is_unwanted or _is_on_meta(args, kwargs):
            return func._op(*args, **kwargs)  # `_op` is the C++ function behind the overload.
        caller, module_path = find_caller_and_module(sys._getframe().f_back)
        return self.recorders[-1].call(op, func._op, args, kwargs, caller, module_path)


def _is_distributed_wrapper(cls: type) -> bool:
    """Return whether a subclass of `torch.Tensor` wraps one rank's data, as `DTensor` does."""
    return cls.__module__.startswith("torch.distributed.") and hasattr(cls, "__tensor_flatten__")


def _is_on_meta(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call is on the meta device, which computes nothing. Libraries build empty models there."""
    if args and getattr(args[0], "is_meta", False):
        return True
    return "device" in kwargs and bool(kwargs["device"] == _META_DEVICE)


def _resume_autocast() -> None:
    """Turn the program's autocast back on, so that the ops inside a custom op run as they would without the mode."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        device_types = list(filter(torch.is_autocast_enabled, torch._C._autocast_supported_devices()))
    for device_type in device_types:
        torch.set_autocast_enabled(device_type, True)


class _ThreadMode(threading.local):
    """Gives each thread a dispatch mode of its own."""

    def __init__(self) -> None:
        self.mode = _RecordingMode()


_this_thread = _ThreadMode()


def mode_of_thread() -> _RecordingMode:
    """Return this thread's recording mode, whether or not it is on the stack."""
    return _this_thread.mode


def _is_mode_on() -> bool:
    """Return whether any recording mode is on this thread's stack. On autograd's threads it is another thread's."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(isinstance(mode, _RecordingMode) for mode in modes)


# Compiled kernels bypass the dispatcher. While the mode is on, the summary at exit counts them as not recorded.
patch_compiled_kernel_runners(_is_mode_on)


@contextmanager
def attach(recorder: Recorder, everywhere: bool) -> Iterator[None]:
    """Within the `with` block, pass this thread's ops to the recorder. `everywhere` adds threads that start later."""
    with ExitStack() as attached:
        attached.enter_context(_attach_to_this_thread(recorder))
        if everywhere:
            attached.enter_context(_attach_to_new_threads(recorder))
        yield


@contextmanager
def _attach_to_this_thread(recorder: Recorder) -> Iterator[None]:
    mode = _this_thread.mode
    mode.recorders.append(recorder)
    if len(mode.recorders) == 1:
        # `with mode:` would also set global flags, which are never reset if the blocks of two threads overlap.
        torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        mode.recorders.remove(recorder)
        if not mode.recorders and _is_innermost(mode):
            torch._C._pop_torch_dispatch_stack(None)


def _is_innermost(mode: _RecordingMode) -> bool:
    depth = torch._C._len_torch_dispatch_stack()
    return depth > 0 and torch._C._get_dispatch_stack_at(depth - 1) is mode


@contextmanager
def _attach_to_new_threads(recorder: Recorder) -> Iterator[None]:
    """Patch the method that each new thread runs first, because a thread does not inherit dispatch modes."""
    thread_class: Any = threading.Thread
    run_thread: Callable[[threading.Thread], None] = thread_class._bootstrap_inner

    def run_thread_with_mode(thread: threading.Thread) -> None:
        with _attach_to_this_thread(recorder):
            run_thread(thread)

    thread_class._bootstrap_inner = run_thread_with_mode
    try:
        yield
    finally:
        thread_class._bootstrap_inner = run_thread
