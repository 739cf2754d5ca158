"""`--hook torch`: every op that passes the dispatcher, through a dispatch mode."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._C import DispatchKey, _dispatch_tls_set_dispatch_key_excluded
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from optrace.model.protocols import Recorder

from .origin import origin
from .schemas import op_of, randomness_switches

# A mode runs with these switched off, so kernels that make lazy views inside (complex `pinv`) would be wrong.
_LAZY_VIEWS = (DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)
_AUTOCAST = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}
_is_grad_enabled = torch.is_grad_enabled
_META = torch.device("meta")


class _Overload:
    def __init__(self, func: OpOverload) -> None:
        self.func = func  # kept alive, since it is known by its id
        self.switches = randomness_switches(func)
        self.exact = op_of(func, random=False)
        self.random = self.exact if self.switches is None else op_of(func, random=True)
        self.is_custom = func.namespace not in ("aten", "prim", "prims")


_overloads: dict[int, _Overload] = {}


class _Mode(TorchDispatchMode):
    """It holds its recorders itself, since autograd's threads inherit the mode but no context variable."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorders: list[Recorder] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # its wrapper would import Dynamo and slow each op; the code is marked instead, below

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        overload = _overloads.get(id(func))
        if overload is None:
            if not isinstance(func, OpOverload):  # a higher-order op, such as `torch.cond`
                return func(*args, **kwargs)
            overload = _overloads[id(func)] = _Overload(func)
        for key in _LAZY_VIEWS:
            _dispatch_tls_set_dispatch_key_excluded(key, False)
        if overload.is_custom:
            _resume_autocast()
        op = overload.random
        for position, name, default in overload.switches or ():
            if (args[position] if position < len(args) else kwargs.get(name, default)) == 0:
                op = overload.exact
        # Half of a model's calls are views. Only autograd needs to know which module made them.
        is_idle = not self.recorders or (op.on_request and not (_is_grad_enabled() or self.recorders[-1].wants(op)))
        if is_idle or _is_on_meta(args, kwargs):
            return func._op(*args, **kwargs)
        return self.recorders[-1].call(op, func._op, args, kwargs, *origin(sys._getframe().f_back))


set_code_exec_strategy(_Mode.__torch_dispatch__.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def _is_on_meta(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Libraries lay a model out on the meta device before they load it. That computes nothing."""
    return bool(args and getattr(args[0], "is_meta", False)) or ("device" in kwargs and kwargs["device"] == _META)


def _resume_autocast() -> None:
    """Without a mode, the ops inside a custom op would be autocast."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        enabled = [key for device, key in _AUTOCAST.items() if torch.is_autocast_enabled(device)]
    for key in enabled:
        _dispatch_tls_set_dispatch_key_excluded(key, False)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.mode = _Mode()


_thread = _Thread()


@contextmanager
def attach(recorder: Recorder, everywhere: bool) -> Iterator[None]:
    with ExitStack() as attached:
        attached.enter_context(_in_this_thread(recorder))
        if everywhere:
            attached.enter_context(_in_later_threads(recorder))
        yield


@contextmanager
def _in_this_thread(recorder: Recorder) -> Iterator[None]:
    """`with mode:` would set global flags, which overlapping threads leave stuck."""
    mode = _thread.mode
    mode.recorders.append(recorder)
    if len(mode.recorders) == 1:
        torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        mode.recorders.remove(recorder)
        depth = torch._C._len_torch_dispatch_stack()
        if not mode.recorders and depth and torch._C._get_dispatch_stack_at(depth - 1) is mode:
            torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def _in_later_threads(recorder: Recorder) -> Iterator[None]:
    thread: Any = threading.Thread
    start: Callable[[threading.Thread], None] = thread._bootstrap_inner

    def start_hooked(self: threading.Thread) -> None:
        with _in_this_thread(recorder):
            start(self)

    thread._bootstrap_inner = start_hooked
    try:
        yield
    finally:
        thread._bootstrap_inner = start
