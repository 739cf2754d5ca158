"""Telling optrace about the events by which it counts a PyTorch program's steps.

A *step* is one turn of the program's main loop. There are three events: an optimiser is made, an optimiser steps, and
an *outermost* module is called, which is an `nn.Module` that no other module has called. These events are followed even
in steps that are not recorded, so that must be cheap, and must not change what the program does.

*Capture is on* while optrace records the program. Dynamo is the part of `torch.compile` that traces code.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from types import FrameType
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from optrace.adapter_api import is_capture_on
from optrace.model.protocols import StepListener

from ..layers.module_tree import parameters_below

F = TypeVar("F", bound=Callable[..., Any])

_MODULE_CALL_CODE = torch.nn.Module._wrapped_call_impl.__code__  # A frame with this code is a call of a module.
# A frame with this code is a step of an optimiser. It is the code of the wrapper that PyTorch puts around any `step`.
_OPTIMISER_STEP_CODE = Optimizer.profile_hook_step(print).__code__

_live_optimisers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()  # by their ids
# the outermost modules that no live optimiser updates, by their ids. Checking again would go through all parameters.
_untrained_modules: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()


def report_steps(listener: StepListener) -> None:
    """Report the events of all threads to the listener, whenever capture is on."""
    for optimiser in _find_optimisers():
        _live_optimisers[id(optimiser)] = optimiser
    _report_new_optimisers(listener)
    _report_optimiser_steps(listener)
    _report_skipped_steps(listener)
    torch.nn.Module._compiled_call_impl = _ModuleCallProbe(listener)  # type: ignore[assignment]


def hide_from_dynamo(function: F) -> F:
    """Keep Dynamo from compiling a function that compiled code calls as plain Python. This adds no wrapper."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


class _ModuleCallProbe:
    """A descriptor that notices module calls. It replaces `Module._compiled_call_impl`, which each call reads first.

    Its value is None, like that of PyTorch's attribute. Wrapping the call instead would add a frame to tracebacks and
    change the lines that warnings name, and a global forward hook would affect PyTorch's compiler.
    """

    def __init__(self, listener: StepListener) -> None:
        self._listener = listener

    @hide_from_dynamo
    def __get__(self, module: Any, _owner: type | None = None) -> None:
        if not is_dynamo_compiling() and is_capture_on() and _is_outermost_call(sys._getframe(1)):
            self._report_call(module)

    def _report_call(self, module: torch.nn.Module) -> None:
        has_parameters = False
        # The listener counts steps by module calls until it learns of an optimiser or of a call of `optrace.step()`.
        if self._listener.counts_steps_by_module_calls:
            has_parameters = next(parameters_below(module), None) is not None
            for optimiser in _optimisers_of(module):  # It may have been made before capture began.
                self._listener.note_optimiser(_key_of(optimiser))
        self._listener.note_outermost_call(module, has_parameters)


def _is_outermost_call(frame: FrameType) -> bool:
    """Return whether the frame is a call of a module, and no other module has made that call.

    A call that activation checkpointing repeats in the backward pass does not count. Neither does a call on fake
    tensors, which only builds a graph.
    """
    if frame.f_code is not _MODULE_CALL_CODE or _is_called_from(frame, _MODULE_CALL_CODE):
        return False
    return not is_in_backward_pass() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None


def _is_called_from(frame: FrameType, code: object) -> bool:
    """Return whether any frame that encloses this one runs the code."""
    outer = frame.f_back
    while outer is not None and outer.f_code is not code:
        outer = outer.f_back
    return outer is not None


def _parameters_of(optimiser: Optimizer) -> Iterator[torch.Tensor]:
    for group in getattr(optimiser, "param_groups", ()):
        yield from group["params"]


def _key_of(optimiser: Optimizer) -> int:
    """Return a key for the optimiser: the id of its first parameter.

    So a wrapper around the optimiser has the same key, and so has a later optimiser with the same parameters.
    """
    return id(next(_parameters_of(optimiser), optimiser))


def _optimisers_of(module: torch.nn.Module) -> list[Optimizer]:
    """Return the optimisers that update any of the module's parameters."""
    optimisers = list(_live_optimisers.values())
    if not optimisers or id(module) in _untrained_modules:
        return []
    parameter_ids = set(map(id, parameters_below(module)))
    optimisers = [each for each in optimisers if not parameter_ids.isdisjoint(map(id, _parameters_of(each)))]
    if not optimisers:
        _untrained_modules[id(module)] = module
    return optimisers


def _find_optimisers() -> list[Optimizer]:
    """Return the optimisers that exist already. The slow search is made only if the program has ever made one."""
    # PyTorch marks a class's `step` as `hooked` when the first instance is made.
    used_classes = [cls for cls in _subclasses_of(Optimizer) if hasattr(cls.step, "hooked")]
    if not used_classes:
        return []
    return [referrer for referrer in gc.get_referrers(*used_classes) if issubclass(type(referrer), Optimizer)]


def _subclasses_of(cls: type[Optimizer]) -> Iterator[type[Optimizer]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses_of(subclass)


def _report_new_optimisers(listener: StepListener) -> None:
    initialise = Optimizer.__init__

    @wraps(initialise)
    def initialise_and_report(optimiser: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        initialise(optimiser, *args, **kwargs)
        if not is_dynamo_compiling():
            _live_optimisers[id(optimiser)] = optimiser
            _untrained_modules.clear()
            if is_capture_on():
                listener.note_optimiser(_key_of(optimiser))

    Optimizer.__init__ = initialise_and_report  # type: ignore[assignment]


def _report_optimiser_steps(listener: StepListener) -> None:
    # This must run as plain Python each time, even after a compiled step. Such a step has graph breaks anyway.
    @_disable_dynamo
    def report_step(optimiser: Optimizer, *_arguments: object) -> None:
        if is_capture_on() and not _is_inner_step(sys._getframe()):
            listener.note_optimiser_step(_key_of(optimiser))

    register_optimizer_step_post_hook(report_step)


def _is_inner_step(frame: FrameType | None) -> bool:
    """Return whether the optimiser step that has just ended ran inside another optimiser's `step`.

    The step of a base class does so, and so does the step of a wrapped optimiser.
    """
    while frame is not None and frame.f_code is not _OPTIMISER_STEP_CODE:
        frame = frame.f_back
    return frame is not None and _is_called_from(frame, _OPTIMISER_STEP_CODE)


def _report_skipped_steps(listener: StepListener) -> None:
    """Report the steps that a `GradScaler` skips because the gradients have overflowed."""
    step_unless_overflowed = torch.amp.GradScaler._maybe_opt_step

    @wraps(step_unless_overflowed)
    def step_or_report(scaler: Any, optimiser: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not is_capture_on():
            return step_unless_overflowed(scaler, optimiser, *args, **kwargs)
        steps_before = listener.optimiser_steps
        result = step_unless_overflowed(scaler, optimiser, *args, **kwargs)
        if listener.optimiser_steps == steps_before:
            listener.note_optimiser_step(_key_of(optimiser))
        return result

    torch.amp.GradScaler._maybe_opt_step = step_or_report  # type: ignore[assignment]
