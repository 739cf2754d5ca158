"""The helpers that an adapter may use, besides `optrace`'s top-level names and `optrace.model.protocols`.

An adapter is a module that teaches optrace the tensors of one framework. *Capture* is the recording of calls.

This module is public. The adapters that ship with optrace use nothing else, so any other adapter can do all that they
do. Importing this module imports NumPy.
"""

from msgspec.structs import replace

from optrace.model.distributions import Constant, Gaussian, Uniform
from optrace.model.dtypes import DTYPES, DType, dtype_named, numpy_dtype
from optrace.model.elements import view_elements
from optrace.model.errors import MissingDtype
from optrace.model.inline import with_inline_values
from optrace.model.nodes import find_tagged
from optrace.model.op import Op
from optrace.model.record import JsonNode, Trait
from optrace.runtime import stack
from optrace.runtime.bounded_cache import BoundedCache
from optrace.runtime.functions import op_of_function
from optrace.runtime.layers import LayerOp, TapOp, return_unchanged
from optrace.runtime.layers.compiled import report_compiled_op
from optrace.runtime.stack import paused

__all__ = [
    "DTYPES",  # the dtypes that optrace knows, by name
    "BoundedCache",  # a dict that is emptied when it is full
    "Constant",  # With `Gaussian` and `Uniform`, it says how the values of a tensor are generated.
    "DType",
    "Gaussian",
    "JsonNode",  # one argument, in the JSON form that a case stores
    "LayerOp",  # an `Op` for a class of layers, such as an `nn.Module`, whose inner ops are recorded too
    "MissingDtype",  # the error that an adapter raises if its device lacks a dtype
    "Op",  # an operator's name and parameters, and hints about its arguments
    "TapOp",  # an `Op` that computes nothing, and only records one value
    "Trait",  # a flag in the description of a tensor, such as "readonly"
    "Uniform",
    "dtype_named",  # finds the `DType` for a spelling such as "fp16"
    "is_capture_on",
    "is_keeping_values",
    "numpy_dtype",  # finds NumPy's dtype for the name of a `DType`
    "op_of_function",  # makes an `Op` with the parameters of a Python function
    "paused",  # a `with` block in which this thread records nothing
    "replace",  # copies the description of a tensor or of a call, with some fields changed
    "report_compiled_op",  # counts an op as missed, because a compiler is tracing it
    "report_missed_calls",
    "return_unchanged",  # the function that is recorded as the call of a `TapOp`
    "tensor_names",
    "view_elements",  # views raw bytes as a NumPy array with the dtype, shape and strides of a tensor's description
    "with_inline_values",  # copies a tensor's description, and puts a small array's values into the copy
]


def is_capture_on() -> bool:
    """Return whether any thread of this process may be recording. If not, a wrapper can just call its op."""
    return stack.is_capture_on


def is_keeping_values() -> bool:
    """Return whether optrace reads the values of this thread's calls. If so, an adapter may wait for a device."""
    # The session is the recording that gets this thread's calls. In mode 2 it keeps the values of tensors. It has an
    # interceptor under `optrace watch`, which reads the values to judge a kernel while the program runs.
    session = stack.current_session()
    return session is not None and (session.settings.mode == 2 or session.interceptor is not None)


def report_missed_calls(what: str) -> None:
    """Count one call that ran where optrace cannot see it, so that the user learns that the capture is incomplete.

    The count is printed when the program exits, and saved in the folder of cases. `what` is a noun phrase, such as
    "the ops inside torch.cond". Nothing is counted while capture is off or paused.
    """
    session = stack.current_session()
    if session is not None:
        session.report_missed_calls(what)


def tensor_names(argument: JsonNode) -> list[str]:
    """Return the names of the tensors in one argument, which is given in the JSON form that a case stores."""
    return find_tagged(argument, "tensor")
