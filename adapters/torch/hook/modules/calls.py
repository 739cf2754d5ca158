"""Passing the calls of modules to the recorder, which is the object of optrace that runs a call and records it.

While the hook is attached, `Module._call_impl` is replaced. The modules themselves get no hook and no attribute, so
they pickle and copy as before, and PyTorch's fast paths stay on.

What is recorded is `forward`, inside the module's own hooks. Those hooks may gather its weights or reduce its result,
so a kernel that stands in for the module must see the same arguments as `forward`, and must not replace the hooks.

Dynamo is the part of `torch.compile` that traces code.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import update_wrapper
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import wrapt
from torch._C._dynamo.eval_frame import (
    _FrameAction,
    _FrameExecStrategy,
    get_eval_frame_callback,
    set_code_exec_strategy,
)
from torch.nn import Module

from optrace.adapter_api import report_compiled_op, return_unchanged
from optrace.model.protocols import Recorder

from ...layers.random_draws import random_states
from .compiled_earlier import reporting_earlier_compiled_modules
from .gradients import GradientHooks
from .ops import ops_of
from .places import caller_and_path_of_module


class _Attachment(NamedTuple):
    """A recorder, and the thread whose calls it gets. None stands for all threads."""

    recorder: Recorder
    thread: int | None


_attachments: list[_Attachment] = []
_original_call: Any = Module._call_impl
_latest_forward = threading.local()  # Its `result_id` is the id of what this thread's latest `forward` returned.


@contextmanager
def attach(recorder: Recorder, everywhere: bool) -> Iterator[None]:
    """Hand this thread's calls of modules to the recorder, or with `everywhere` those of all threads."""
    attachment = _Attachment(recorder, None if everywhere else threading.get_ident())
    _attachments.append(attachment)
    Module._optrace_forward = _record_forward  # type: ignore[attr-defined]
    Module._call_impl = _call_module  # type: ignore[assignment]
    try:
        with reporting_earlier_compiled_modules():
            yield
    finally:
        _attachments.remove(attachment)
        if not _attachments:
            Module._call_impl = _original_call  # type: ignore[method-assign]


def _current_recorder() -> Recorder | None:
    """Return the latest recorder of this thread. A backward pass may run on a thread of autograd's, so it has any."""
    for recorder, thread in _attachments[::-1]:
        if thread in (None, threading.get_ident()) or torch._C._current_autograd_node() is not None:
            return recorder
    return None


def _call_module(self: Module, /, *args: Any, **kwargs: Any) -> Any:
    # This replaces `Module._call_impl`, and takes its name and its docstring.
    __tracebackhide__ = True  # pytest leaves this frame out of tracebacks.
    # The second test is true in code that `torch.compile` has left uncompiled, where it would compile optrace's own.
    if torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None:
        _note_compiled_module(self)
        return _original_call(self, *args, **kwargs)
    recorder = _current_recorder()
    if recorder is None or _has_no_values(args):
        return _original_call(self, *args, **kwargs)
    if "dynamo_ctx" in vars(self):  # `torch.compile` made this module. Its code may be older than the hook.
        _note_compiled_module(self._modules.get("_orig_mod", self))
    result = _call_with_recorded_forward(self, *args, **kwargs)
    if self._forward_hooks and id(result) != getattr(_latest_forward, "result_id", None):
        _record_replaced_result(recorder, self, result, sys._getframe())
    return result


def _note_compiled_module(module: object) -> None:
    """Have the module named among the calls that were not recorded, in the summary that optrace prints at exit."""
    report_compiled_op(type(module).__name__)


def _restore_original_call(dynamo_utilities: ModuleType) -> None:
    """Tell Dynamo, which is the compiler, that `_call_module` is not PyTorch's own, or it would skip that function."""
    vars(dynamo_utilities)["unpatched_nn_module_call_impl"] = _original_call


wrapt.register_post_import_hook(_restore_original_call, "torch._dynamo.utils")
# Dynamo compiles neither function as a frame of its own. It still traces them as part of the program's functions.
set_code_exec_strategy(_call_module.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))
set_code_exec_strategy(_note_compiled_module.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def _has_no_values(args: tuple[Any, ...]) -> bool:
    """Return whether a call only builds a graph or works out shapes: under a tracer, or on fake or meta tensors."""
    if torch._C._is_tracing() or torch.fx._symbolic_trace._is_fx_tracing_flag:  # TorchScript's tracer, or FX's
        return True
    is_on_meta = bool(args) and type(args[0]) is torch.Tensor and args[0].is_meta
    return is_on_meta or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _copy_with_recorded_forward(call: Any) -> Any:
    """Return a copy of PyTorch's `_call_impl` that calls the method `_optrace_forward` in place of `forward`.

    So PyTorch's own code still runs the module's hooks, whichever kinds of hook this version has.
    """
    names = tuple("_optrace_forward" if name == "forward" else name for name in call.__code__.co_names)
    return FunctionType(call.__code__.replace(co_names=names), call.__globals__)


def _record_forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Return the result of the module's `forward`. Record the call, and later the gradients of its outputs."""
    __tracebackhide__ = True
    recorder = _current_recorder()
    ops = ops_of(module)
    if recorder is None or not (recorder.wants(ops.forward) or recorder.wants(ops.gradient)):
        result = module.forward(*args, **kwargs)
    else:
        caller, path = caller_and_path_of_module(sys._getframe())
        first_node_number = torch._C._autograd._get_sequence_nr()
        # `watch --swap` may run a kernel in place of `_run_forward`.
        ops.forward.latest_call.has_drawn_random_numbers = False
        result = recorder.call(ops.for_call_of(module), _run_forward, (module, *args), kwargs, caller, path)
        if torch.is_grad_enabled() and recorder.wants(ops.gradient):
            GradientHooks(recorder, ops.gradient, caller, path).add_to(result, first_node_number)
    _latest_forward.result_id = id(result)
    return result


def _run_forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Return the result of the module's `forward`, and note on its op whether it has drawn random numbers."""
    __tracebackhide__ = True
    states_before = random_states()
    try:
        return module.forward(*args, **kwargs)
    finally:
        ops_of(module).forward.latest_call.has_drawn_random_numbers = random_states() != states_before


def _record_replaced_result(recorder: Recorder, module: Module, result: Any, frame: FrameType) -> None:
    """Record what the module's forward hooks have made of its result, since that is what the program goes on with."""
    op = ops_of(module).replaced_result
    if recorder.wants(op):
        caller, path = caller_and_path_of_module(frame)
        recorder.call(op, return_unchanged, (result,), {}, caller, path)


update_wrapper(_call_module, _original_call)
_call_with_recorded_forward = _copy_with_recorded_forward(_original_call)
