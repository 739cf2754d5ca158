"""The decorator `@optrace.op`, which wraps a function so that its calls can be recorded."""

from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any, TypeVar, overload

from optrace.model.criteria import parse_criteria
from optrace.model.errors import UsageError, did_you_mean
from optrace.model.op import Arg, Hints, Op
from optrace.recording import notices
from optrace.recording.dispatcher import Dispatcher
from optrace.recording.isolation.deferring import deferring_signals_and_forks
from optrace.recording.wrapping.closures import wrap_in_closure
from optrace.runtime import adapters
from optrace.runtime.adapters.loading import FrameworkTooOld
from optrace.runtime.functions import op_of_function, parameters_of

F = TypeVar("F")

dispatcher = Dispatcher()  # runs and records the calls of all decorated functions


@overload
def op(
    name: str | None = None,
    *,
    args: Hints | Callable[..., Hints] | None = None,
    criteria: str | Mapping[str, float] | None = None,
    random: bool = False,
    meta: Mapping[str, Any] | None = None,
) -> Callable[[F], F]: ...
@overload
def op(name: F, **options: Any) -> F: ...
def op(
    name: Any = None,
    *,
    args: Hints | Callable[..., Hints] | None = None,
    criteria: str | Mapping[str, float] | None = None,
    random: bool = False,
    meta: Mapping[str, Any] | None = None,
    **unknown: Any,
) -> Any:
    """Mark a function as an op, whose calls are recorded while capture is on.

    `args` maps parameter names to hints: `Arg` objects that say, for example, that the op writes an argument. It may
    also be a function of the call's arguments that returns such a mapping. `criteria` are limits on the error of the
    op's results, as in `{"diff1": 3e-3}`. Replay then uses them in place of its default comparison. Set `random` if the
    op draws random numbers, so that replay does not compare its output values. `meta` has notes to save in each case.
    """
    if unknown:
        raise UsageError(f"op() takes args, criteria, random and meta, not {', '.join(unknown)}")
    thresholds = parse_criteria(criteria)

    @deferring_signals_and_forks
    def decorate(function: Any) -> Any:
        if isinstance(function, classmethod | staticmethod):
            return type(function)(decorate(function.__func__))
        try:
            # If `function` is a kernel object such as Triton's, this is the code that knows how to record its launches.
            kernel_adapter = None if isinstance(function, FunctionType) else adapters.kernel_adapter_for(function)
        except FrameworkTooOld as error:
            notices.warn_once(f"{error}, so its kernels are not recorded")
            return function
        if not (kernel_adapter or callable(function)) or isinstance(function, type):
            raise UsageError(f"@optrace.op needs a function, not {function!r}")
        python_function = kernel_adapter.function_of(function) if kernel_adapter else function
        description = op_of_function(python_function, name if isinstance(name, str) else None)
        description.hints = args or {}
        description.criteria = thresholds
        description.random = random
        description.meta = meta or {}
        _check_hints(description, python_function)
        if kernel_adapter:
            return kernel_adapter.record(function, description, dispatcher)
        return _wrap(function, description)

    if name is None or isinstance(name, str):
        return decorate
    return decorate(name)  # `@optrace.op` without parentheses passes the function in place of a name


def _wrap(function: Any, description: Op) -> Any:
    """Return a wrapper that records the calls of `function`.

    A plain function gets a closure, since compilers can trace one. Any other callable gets a proxy object, which keeps
    the callable's attributes usable.
    """
    if isinstance(function, FunctionType):
        return wrap_in_closure(function, description, dispatcher)
    from optrace.recording.wrapping.proxy import OpProxy, PartialProxy  # imports wrapt, which is slow to load

    if isinstance(function, partial):
        return PartialProxy(function, description, dispatcher)
    return OpProxy(function, description, dispatcher)


def _check_hints(description: Op, function: Any) -> None:
    """Raise `UsageError` if a hint is not an `Arg`, or is for a parameter that the function does not have."""
    if callable(description.hints) or not description.hints:
        return
    parameters = parameters_of(function)
    is_variadic = any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters.values())
    takes_any_name = is_variadic or not parameters
    for path, hint in description.hints.items():
        # A hint may be for a part of an argument, as in `xs[0]` or `batch.ids`, or for the "result".
        name = path.replace("[", ".").partition(".")[0]
        if not isinstance(hint, Arg):
            raise UsageError(f"{description.name}: the hint for {path} must be an optrace.Arg, not {hint!r}")
        if not takes_any_name and name != "result" and name not in parameters:
            raise UsageError(f"{description.name} has no parameter {name!r}{did_you_mean(name, parameters)}")
