"""Recording arguments of Triton's own types: dtypes, constants, jitted functions and reinterpreted tensors.

`register_type` takes a class, a function that turns an instance into values that optrace can record, a function that
turns those values back, and the name that the class has in recordings.
"""

from types import FunctionType
from typing import Any

import triton.language as tl
import triton.tools.tensor_descriptor  # noqa: F401  (optrace rebuilds only classes whose module is imported)
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITCallable, KernelInterface, TensorWrapper

from optrace import register_type


def register_argument_types() -> None:
    """Teach optrace to record and to rebuild Triton's values."""
    register_type(tl.dtype, lambda dtype: dtype.name, tl.dtype, "triton.dtype")
    register_type(tl.constexpr, lambda constant: constant.value, tl.constexpr, "triton.constexpr")
    register_type(
        TensorWrapper,
        lambda wrapper: {"base": wrapper.base, "dtype": wrapper.dtype},
        lambda fields: TensorWrapper(**fields),
        "triton.reinterpret",
    )
    # A jitted function is recorded as the name of its Python function. At replay, looking that name up gives the jitted
    # function, so nothing has to be turned back.
    for cls in (InterpretedFunction, *_with_subclasses(JITCallable)):
        register_type(cls, lambda jitted: jitted.fn, lambda jitted: jitted, "triton.function")


def _with_subclasses(cls: Any) -> list[type]:
    classes = [cls]
    for subclass in cls.__subclasses__():
        classes += _with_subclasses(subclass)
    return classes


def vouches_for(value: Any) -> bool:
    """Return whether the value is harmless, so that a recorded launch may name it.

    Only the functions of `triton.language`, such as `tl.exp`, count as harmless.
    """
    if issubclass(type(value), KernelInterface):
        return bool(value.fn.__module__.startswith("triton.language."))
    return type(value) is FunctionType and tl.core.is_builtin(value)
