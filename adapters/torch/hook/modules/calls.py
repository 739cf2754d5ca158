"""Recording each call of an `nn.Module`, for the option `--hook modules`.

The calls go to a *recorder*: the object of optrace that runs a call and records it. The recorder stores each call under
an *op*, which is a name with a description of the arguments. Each class of modules has three ops: one for its
`forward`, one for the gradients of its outputs, and one for a result that its forward hooks have replaced.

While a recorder is attached, `Module._call_impl` is replaced. The modules themselves get no hook and no attribute, so
they pickle and copy as before, and PyTorch's fast paths stay on.

What is recorded is `forward`, inside the module's own PyTorch hooks. Those hooks may gather its weights or reduce its
result. So a kernel that stands in for the module must get the arguments of `forward`, and must not replace the hooks.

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
from .ops import recorded_ops_for
from .places import find_caller_and_path


class _Attachment(NamedTuple):
    """A recorder, and the id of the thread whose calls it gets. The id is None if it gets those of all threads."""

    recorder: Recorder
    thread: int | None


_attachments: list[_Attachment] = []
_original_call: Any = Module._call_impl
_latest_forward = threading.local()  # Its `result_id` is the id of what this thread's latest `forward` returned.


@contextmanager
def attach(recorder: Recorder, everywhere: bool) -> Iterator[None]:
    """Within the `with` block, pass this thread's module calls to the recorder. `everywhere` means all threads."""
    attachment = _Attachment(recorder, None if everywhere else threading.get_ident())
    _attachments.append(attachment)
    Module._optrace_forward = _record_forward  # type: ignore[attr-defined]
    Module._call_impl = _call_module  # type: ignore[assignment]
    try:
        # Modules in code that was compiled before this point cannot be recorded. The user is told if such code runs.
        with reporting_earlier_compiled_modules():
            yield
    finally:
        _attachments.remove(attachment)
        if not _attachments:
            Module._call_impl = _original_call  # type: ignore[method-assign]


def _current_recorder() -> Recorder | None:
    """Return the recorder that was attached last for this thread, or None.

    A backward pass may run on one of autograd's own threads. So during a backward pass, any thread's recorder counts.
    """
    for recorder, thread in _attachments[::-1]:
        if thread in (None, threading.get_ident()) or torch._C._current_autograd_node() is not None:
            return recorder
    return None


def _call_module(self: Module, /, *args: Any, **kwargs: Any) -> Any:
    # This replaces `Module._call_impl`, and takes its name and its docstring.
    __tracebackhide__ = True  # pytest leaves this frame out of tracebacks.
    # Nothing is recorded under `torch.compile`. The first test is true while Dynamo traces. The second is true in the
    # parts of a compiled function that run as plain Python, where Dynamo would try to compile optrace's recording code.
    if torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None:
        _report_unrecorded_module(self)
        return _original_call(self, *args, **kwargs)
    recorder = _current_recorder()
    if recorder is None or _is_call_without_values(args):
        return _original_call(self, *args, **kwargs)
    # This module is the wrapper that `torch.compile` makes. Its code may have been compiled before recording began, and
    # would then not report the wrapped module.
    if "dynamo_ctx" in vars(self):
        _report_unrecorded_module(self._modules.get("_orig_mod", self))
    result = _call_with_recorded_forward(self, *args, **kwargs)
    if self._forward_hooks and id(result) != getattr(_latest_forward, "result_id", None):
        _record_replaced_result(recorder, self, result, sys._getframe())
    return result


def _report_unrecorded_module(module: object) -> None:
    """Make the summary that optrace prints at exit say that this module ran in compiled code, and was not recorded."""
    report_compiled_op(type(module).__name__)


def _tell_dynamo_the_original_call(dynamo_utilities: ModuleType) -> None:
    """Tell Dynamo which function is PyTorch's original `_call_impl`.

    Dynamo takes the `_call_impl` that it finds when it is imported to be the original, and traces `forward` directly in
    place of that function. If it found `_call_module` there, it would skip `_call_module`, and compiled modules would
    not be reported.
    """
    vars(dynamo_utilities)["unpatched_nn_module_call_impl"] = _original_call


wrapt.register_post_import_hook(_tell_dynamo_the_original_call, "torch._dynamo.utils")
# Dynamo must not compile these two functions by themselves. It still traces them as part of the program's functions.
set_code_exec_strategy(_call_module.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))
set_code_exec_strategy(_report_unrecorded_module.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def _is_call_without_values(args: tuple[Any, ...]) -> bool:
    """Return whether a call only builds a graph or works out shapes: under a tracer, or on fake or meta tensors."""
    if torch._C._is_tracing() or torch.fx._symbolic_trace._is_fx_tracing_flag:  # TorchScript's tracer, or FX's
        return True
    is_on_meta = bool(args) and type(args[0]) is torch.Tensor and args[0].is_meta
    return is_on_meta or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _copy_with_recorded_forward(call: Any) -> Any:
    """Return a copy of PyTorch's `_call_impl` that calls the method `_optrace_forward` in place of `forward`.

    In this way PyTorch's own code still runs the module's hooks, whichever kinds of hook this version of PyTorch has.
    """
    names = tuple("_optrace_forward" if name == "forward" else name for name in call.__code__.co_names)
    return FunctionType(call.__code__.replace(co_names=names), call.__globals__)


def _record_forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Return the result of the module's `forward`. Record the call, and later the gradients of its outputs."""
    __tracebackhide__ = True
    recorder = _current_recorder()
    ops = recorded_ops_for(module)
    # A recorder wants the ops that the user has selected for recording.
    if recorder is None or not (recorder.wants(ops.forward) or recorder.wants(ops.gradient)):
        result = module.forward(*args, **kwargs)
    else:
        # These are the frame of the user's code, and the module's place in the model, such as "layers.0.mlp".
        caller, path = find_caller_and_path(sys._getframe())
        # Autograd numbers the nodes of its graph. Those that this call makes are numbered from here on.
        first_node_number = torch._C._autograd._get_sequence_nr()
        # `_run_forward` sets this flag. It is reset here, because the recorder may run a kernel of the user's instead.
        ops.forward.latest_call.has_drawn_random_numbers = False
        op = ops.forward_op_for(module)  # If dropout is on, this op says that the results are random.
        result = recorder.call(op, _run_forward, (module, *args), kwargs, caller, path)
        if torch.is_grad_enabled() and recorder.wants(ops.gradient):
            GradientHooks(recorder, ops.gradient, caller, path).add_to(result, first_node_number)
    _latest_forward.result_id = id(result)
    return result


def _run_forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Return the result of the module's `forward`. Note on its class's op whether the call drew random numbers."""
    __tracebackhide__ = True
    states_before = random_states()
    try:
        return module.forward(*args, **kwargs)
    finally:
        recorded_ops_for(module).forward.latest_call.has_drawn_random_numbers = random_states() != states_before


def _record_replaced_result(recorder: Recorder, module: Module, result: Any, frame: FrameType) -> None:
    """Record the result that the module's forward hooks have returned in place of the result of `forward`.

    The program goes on with that value. It is recorded as a call of a function that only returns its argument.
    """
    op = recorded_ops_for(module).replaced_result
    if recorder.wants(op):
        caller, path = find_caller_and_path(frame)
        recorder.call(op, return_unchanged, (result,), {}, caller, path)


update_wrapper(_call_module, _original_call)
_call_with_recorded_forward = _copy_with_recorded_forward(_original_call)
