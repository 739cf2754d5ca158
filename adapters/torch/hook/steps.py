"""Telling optrace about the events by which it counts a PyTorch program's steps.

A step is one turn of the program's main loop. The events are that an optimiser is made, that it steps, and that an
outermost module is called: one that no other module has called. They are followed in every step, so that must cost next
to nothing, and must not be noticed by the program. Dynamo is the part of `torch.compile` that traces code.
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

_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__  # a frame with this code is a call of a module
_OPTIMISER_STEP = Optimizer.profile_hook_step(print).__code__  # a frame with this code is a step of an optimiser

_live_optimisers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()  # by their ids
# The outermost modules that none of those updates, by their ids. Looking again would go through all their parameters.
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
    """Keep PyTorch's compiler from compiling a function that runs between two graphs. This adds no wrapper."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


class _ModuleCallProbe:
    """A descriptor for `Module._compiled_call_impl`, which PyTorch reads as each call of a module begins.

    Its value is None, as PyTorch's is. A wrapper would add a frame to tracebacks and move the lines of warnings, and
    a global forward hook would be noticed by PyTorch's compiler.
    """

    def __init__(self, listener: StepListener) -> None:
        self._listener = listener

    @hide_from_dynamo
    def __get__(self, module: Any, _owner: type | None = None) -> None:
        if not is_dynamo_compiling() and is_capture_on() and _is_outermost_call(sys._getframe(1)):
            self._report_call(module)

    def _report_call(self, module: torch.nn.Module) -> None:
        has_parameters = False
        if self._listener.counts_modules:  # It has seen neither an optimiser nor a call of `optrace.step()`.
            has_parameters = next(parameters_below(module), None) is not None
            for optimiser in _optimisers_of(module):  # They were made before capture began.
                self._listener.note_optimiser(_key_of(optimiser))
        self._listener.note_outermost_call(module, has_parameters)


def _is_outermost_call(frame: FrameType) -> bool:
    """Return whether the frame is the call of a module by no other module.

    A checkpoint's second call does not count, and neither does a call that only builds a graph, on fake tensors.
    """
    if frame.f_code is not _MODULE_CALL or _is_called_from(frame, _MODULE_CALL):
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
    """Return a key that an optimiser shares with its wrappers, and with a successor that has the same parameters."""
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
    @_disable_dynamo  # A compiled step must be counted each time that it runs. It has breaks in its graph anyway.
    def report_step(optimiser: Optimizer, *_arguments: object) -> None:
        if is_capture_on() and not _is_inner_step(sys._getframe()):
            listener.note_optimiser_step(_key_of(optimiser))

    register_optimizer_step_post_hook(report_step)


def _is_inner_step(frame: FrameType | None) -> bool:
    """Return whether the step that has ended is part of another, as that of a base class or a wrapped optimiser is."""
    while frame is not None and frame.f_code is not _OPTIMISER_STEP:
        frame = frame.f_back
    return frame is not None and _is_called_from(frame, _OPTIMISER_STEP)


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
