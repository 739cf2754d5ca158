"""The protocols through which optrace records and launches kernels that are written in a language such as Triton.

A framework implements them in a Python entry point, such as `triton.kernels`. A *case* is one recorded call. Its
*params* are extra values that are recorded beside the call's arguments, such as the launch's grid. An `Op` has an op's
name, its signature, and hints such as which arguments it writes. A `Recorder` runs a call and records it.
"""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from optrace.model.op import Op
from optrace.model.protocols.hooks import Recorder
from optrace.model.protocols.tensors import Function


class Kernels(Protocol):
    """The entry point `<framework>.kernels`, for kernels that are launched on a grid, as Triton's are."""

    def recognises(self, kernel: Any) -> bool:
        """Return whether the object is one of the framework's kernels."""

    def function_of(self, kernel: Any) -> Function:
        """Return the Python function that the kernel was made from, which has the kernel's name and parameters."""

    def record(self, kernel: Any, op: Op, recorder: Recorder) -> Any:
        """Return a kernel like this one whose launches go to the recorder. `@optrace.op` returns that kernel."""

    def launcher(self, kernel: Any) -> Function:
        """Return a function that launches the kernel. It takes a case's arguments, and all its params by keyword."""


class LaunchPrecision(Protocol):
    """An optional addition to `Kernels`, for a language whose kernels may compute float32 at a lower precision."""

    def noting_compute_dtypes(self, dtypes: set[str]) -> AbstractContextManager[None]:
        """Return a context manager within which each launch adds to `dtypes` any lower precision that it uses.

        An example of such a precision is `tfloat32`.
        """

    def compute_dtypes_so_far(self) -> set[str]:
        """Return the lower precisions of all the kernels that this process has compiled."""


class KernelLanguage(Protocol):
    """An optional addition to `Kernels`, for kernels that take functions of their language as arguments."""

    def vouches_for(self, value: Any) -> bool:
        """Return whether this is a function of the framework's kernel language, which a case may refer to by name."""
