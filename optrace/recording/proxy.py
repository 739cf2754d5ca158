"""Ops that are not plain functions, such as ufuncs and jitted functions, whose attributes must stay usable."""

import sys
from collections.abc import Callable
from functools import reduce
from types import MethodType
from typing import Any

import wrapt

from optrace.model.op import Op
from optrace.recording.recorder import Tap
from optrace.runtime import stack


class OpProxy(wrapt.BaseObjectProxy[Any]):
    def __init__(self, function: Callable[..., Any], spec: Op, tap: Tap) -> None:
        super().__init__(function)
        self._self_spec = spec
        self._self_tap = tap

    @property
    def __optrace_op__(self) -> Op:
        return self._self_spec

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not stack.is_capture_on:
            return self.__wrapped__(*args, **kwargs)
        return self._self_tap.call(self._self_spec, self.__wrapped__, args, kwargs, sys._getframe().f_back)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """In a class, it becomes a method exactly if the callable itself would."""
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if binds and not isinstance(self.__wrapped__, MethodType) else self

    def __copy__(self) -> "OpProxy":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "OpProxy":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """By name if it has taken the callable's place in its module, where the callable can no longer be found."""
        path = getattr(self, "__qualname__", "")
        home: Any = sys.modules.get(getattr(self, "__module__", ""))
        if reduce(lambda found, name: getattr(found, name, None), path.split("."), home) is self:
            return path
        return OpProxy, (self.__wrapped__, self._self_spec, self._self_tap)
