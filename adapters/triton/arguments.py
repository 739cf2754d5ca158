"""Recording the arguments that are Triton's own: dtypes, constants, jitted functions and reinterpreted tensors.

`register_type` takes a class, a function that turns an instance into values that optrace can record, a function that
turns those back, and the name by which cases know the class.
"""

from types import FunctionType
from typing import Any

import triton.language as tl
import triton.tools.tensor_descriptor  # noqa: F401  (a case can rebuild only classes whose module is imported)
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
    # A jitted function is recorded as the name of its Python function. At replay, that name finds the jitted one.
    for cls in (InterpretedFunction, *_with_subclasses(JITCallable)):
        register_type(cls, lambda jitted: jitted.fn, lambda jitted: jitted, "triton.function")


def _with_subclasses(cls: Any) -> list[type]:
    classes = [cls]
    for subclass in cls.__subclasses__():
        classes += _with_subclasses(subclass)
    return classes


def vouches_for(value: Any) -> bool:
    """Return whether the value is a function of `triton.language`, such as `tl.exp`, which a case may name."""
    if issubclass(type(value), KernelInterface):
        return bool(value.fn.__module__.startswith("triton.language."))
    return type(value) is FunctionType and tl.core.is_builtin(value)
