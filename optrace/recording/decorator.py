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
    also be a function of the call's arguments that returns such a mapping. `criteria` are limits on the error, which
    judge the op's cases in place of the default. A `random` op's outputs are not compared. `meta` has notes to save
    in each case.
    """
    if unknown:
        raise UsageError(f"op() takes args, criteria, random and meta, not {', '.join(unknown)}")
    thresholds = parse_criteria(criteria)

    @deferring_signals_and_forks
    def decorate(function: Any) -> Any:
        if isinstance(function, classmethod | staticmethod):
            return type(function)(decorate(function.__func__))
        try:
            # This is the adapter's part that can launch `function`, if that is a kernel object such as Triton's.
            kernels = None if isinstance(function, FunctionType) else adapters.kernels_of(function)
        except FrameworkTooOld as error:
            notices.warn_once(f"{error}, so its kernels are not recorded")
            return function
        if not (kernels or callable(function)) or isinstance(function, type):
            raise UsageError(f"@optrace.op needs a function, not {function!r}")
        source = kernels.function_of(function) if kernels else function
        # `spec` is an `Op`: the description of the op, with its name, its parameters and these options.
        spec = op_of_function(source, name if isinstance(name, str) else None)
        spec.hints = args or {}
        spec.criteria = thresholds
        spec.random = random
        spec.meta = meta or {}
        _check_hints(spec, source)
        return kernels.record(function, spec, dispatcher) if kernels else _wrap(function, spec)

    if name is None or isinstance(name, str):
        return decorate
    return decorate(name)  # `@optrace.op` without parentheses passes the function in place of a name


def _wrap(function: Any, spec: Op) -> Any:
    """Return a closure around a plain function, since compilers can trace one, or a proxy around another callable."""
    if isinstance(function, FunctionType):
        return wrap_in_closure(function, spec, dispatcher)
    from optrace.recording.wrapping.proxy import OpProxy, PartialProxy  # Only this needs wrapt, which it imports.

    if isinstance(function, partial):
        return PartialProxy(function, spec, dispatcher)
    return OpProxy(function, spec, dispatcher)


def _check_hints(spec: Op, function: Any) -> None:
    """Raise `UsageError` if a hint is not an `Arg`, or is for a parameter that the function does not have."""
    if callable(spec.hints) or not spec.hints:
        return
    parameters = parameters_of(function)
    is_variadic = any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters.values())
    takes_any_name = is_variadic or not parameters
    for path, hint in spec.hints.items():
        name = path.replace("[", ".").partition(".")[0]
        if not isinstance(hint, Arg):
            raise UsageError(f"{spec.name}: the hint for {path} must be an optrace.Arg, not {hint!r}")
        if not takes_any_name and name != "result" and name not in parameters:
            raise UsageError(f"{spec.name} has no parameter {name!r}{did_you_mean(name, parameters)}")
