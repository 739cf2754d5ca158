"""The wrapper that `@optrace.op` puts around a callable object, such as a NumPy ufunc, whose attributes must work."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

import wrapt

from optrace.model.op import Op
from optrace.recording.dispatcher import Dispatcher
from optrace.recording.wrapping import compiled_sites
from optrace.recording.wrapping.calls import call_under_torch_compile, call_with_inside_jit
from optrace.recording.wrapping.compiled_ops import is_being_compiled, report_if_compiler_looks_up_op
from optrace.runtime import stack


class OpProxy(wrapt.BaseObjectProxy[Any]):
    """A callable that records its calls, and passes all other uses on to the callable that it wraps.

    `op` describes the op, and `dispatcher` runs and records each call. The base class forwards each attribute to the
    wrapped callable, unless its name starts with `_self_`.
    """

    def __init__(self, function: Callable[..., Any], op: Op, dispatcher: Dispatcher) -> None:
        super().__init__(function)
        self._self_op = op
        self._self_dispatcher = dispatcher

    @property
    def __optrace_op__(self) -> Op:
        """The op's description. This attribute is how optrace recognises a callable that is an op."""
        return self._self_op

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not stack.is_capture_on:
            return self.__wrapped__(*args, **kwargs)
        if is_being_compiled():
            return call_under_torch_compile(self._self_op, self.__wrapped__, args, kwargs)
        caller = sys._getframe().f_back
        if compiled_sites.records_ops_inside_jit:  # The user has asked to record ops under `jax.jit` too.
            return call_with_inside_jit(self._self_dispatcher, self._self_op, self.__wrapped__, args, kwargs, caller)
        return self._self_dispatcher.call(self._self_op, self.__wrapped__, args, kwargs, caller)

    def __hash__(self) -> int:
        """Return the hash of the wrapped callable.

        `torch.compile` hashes each callable that it traces, and its compiled code may then bypass the proxy. So if the
        compiler is the caller, the user is told that the op's calls are missing.
        """
        if stack.is_capture_on:
            report_if_compiler_looks_up_op(self._self_op.name, sys._getframe(1))
        return hash(self.__wrapped__)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Return a bound method where the wrapped callable would give one, and else the proxy itself."""
        can_bind = hasattr(type(self.__wrapped__), "__get__") and not isinstance(self.__wrapped__, MethodType)
        return MethodType(self, instance) if instance is not None and can_bind else self

    def __copy__(self) -> "OpProxy":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "OpProxy":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the proxy by name if that name leads to the proxy. Otherwise pickle the constructor's arguments."""
        qualified_name = getattr(self, "__qualname__", "")
        named_object: Any = sys.modules.get(getattr(self, "__module__", ""))
        for name in qualified_name.split("."):
            named_object = getattr(named_object, name, None)
        if named_object is self:
            return qualified_name
        return type(self), (self.__wrapped__, self._self_op, self._self_dispatcher)


class PartialProxy(OpProxy):
    """The proxy of a `functools.partial`. `torch.compile` calls a partial's `func` directly, so that is wrapped."""

    def __init__(self, function: partial[Any], op: Op, dispatcher: Dispatcher) -> None:
        super().__init__(function, op, dispatcher)
        self._self_func = _traceable_func_of(function, op)

    @property
    def func(self) -> Callable[..., Any]:
        return self._self_func


def _traceable_func_of(function: partial[Any], op: Op) -> Callable[..., Any]:
    """Return a stand-in for the partial's `func`, which acts as a call of the op when `torch.compile` traces it."""
    inner_function = function.func
    bound_count = len(function.args)

    @wraps(inner_function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (stack.is_capture_on and is_being_compiled()):
            return inner_function(*args, **kwargs)
        bound_function = partial(inner_function, *args[:bound_count])
        return call_under_torch_compile(op, bound_function, args[bound_count:], kwargs)

    return call
