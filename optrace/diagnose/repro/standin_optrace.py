"""A stand-in for `optrace`, for a script that shows a kernel's failure where optrace is not installed.

The kernel's module may import `optrace`. So this has all the names with which a module declares an op or an
implementation. It records nothing.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from inspect import ismethod
from typing import Any

from optrace.model.descriptor import Descriptor as Descriptor
from optrace.model.descriptor import Quantisation as Quantisation
from optrace.model.errors import CaseError as CaseError
from optrace.model.errors import OptraceError as OptraceError
from optrace.model.errors import Unsupported as Unsupported
from optrace.model.errors import UsageError as UsageError
from optrace.model.op import Arg as Arg
from optrace.model.op import Op
from optrace.replay.binding.implements import implements as implements
from optrace.runtime.tensor_set import TensorSet as TensorSet
from optrace.runtime.types import register_type as register_type


def op(name: Any = None, **_: Any) -> Any:
    """Mark a function with the name of its op, by which the script finds it."""

    def mark(function: Any) -> Any:
        if isinstance(function, classmethod | staticmethod):
            return type(function)(mark(function.__func__))
        default_name = getattr(function, "__qualname__", "").rpartition("<locals>.")[2]
        # A callable that takes no attributes, such as a ufunc or a bound method, needs a wrapper to carry the mark.
        marked = function if hasattr(function, "__dict__") and not ismethod(function) else partial(function)
        # An `Op` describes an op. The real `optrace.op` leaves one in the same attribute.
        vars(marked)["__optrace_op__"] = Op(name if isinstance(name, str) else default_name)
        return marked

    return mark if name is None or isinstance(name, str) else mark(name)


def capture(mode: int, **_: Any) -> AbstractContextManager[None]:
    """Return a context manager that does nothing, because capture is always off in a script."""
    return nullcontext()


def set_mode(mode: int) -> None:
    """Do nothing, because capture is always off in a script."""
