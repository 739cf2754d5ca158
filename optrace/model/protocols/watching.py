"""Optional methods with which `optrace watch` quickly compares a kernel with a reference, inside the running program.

They belong to a framework's adapter, which is the object that teaches optrace that framework. Without them, tensors are
copied and compared through NumPy arrays on the host.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from optrace.model.protocols.tensors import Function


class RelativeErrors(NamedTuple):
    """How far a tensor is from the expected one.

    An element's *relative error* is its error divided by its expected magnitude, or by the typical magnitude around it
    if that is larger. The *typical magnitude* is a cautious average of the expected magnitudes, which is lower where
    the element's row or column has small values. It keeps an element near zero from getting a huge relative error. If
    only one tensor has a NaN or an Inf at some place, no field is finite.
    """

    largest_relative_error: float
    mean_relative_error: float
    largest_error: float


class NonFiniteFigures(NamedTuple):
    """A float tensor's counts of NaN and Inf, and other numbers that show whether it is an attention mask."""

    nan: int
    plus_inf: int
    minus_inf: int
    zeros: int
    rows_of_minus_inf: int  # how many rows along the last axis have nothing but -Inf
    lowest: float  # the lowest finite value, or 0 if none is negative
    lowest_count: int  # how many elements equal `lowest`


class Copyable(Protocol):
    """A framework that can view and copy its tensors.

    By having these methods, the adapter also promises that the address of a tensor on the host is a real pointer.
    optrace then reads and writes the tensor's memory through it.
    """

    def new_view(self, tensor: Any) -> Any:
        """Return another object for the same elements. What is done to that object is hidden from autograd."""

    def copy_of(self, tensor: Any) -> Any:
        """Return a copy on the same device, through which gradients flow back to the tensor."""


class DeviceWatching(Protocol):
    """A framework that can copy and compare tensors on their device, so that only a few numbers cross to the host.

    Each function raises `optrace.Unsupported` for a tensor whose elements cannot be read.
    """

    def bytes_around(self, tensor: Any, start: int, size: int) -> Any:
        """Return a tensor of bytes that views `size` bytes of memory, from `start` bytes past the first element."""

    def new_bytes(self, device: str, size: int, value: int) -> Any:
        """Return a new tensor of bytes that all have this value. It must support slices, and assigning to them."""

    def have_same_bits(self, first: Any, second: Any) -> bool:
        """Return whether two tensors of one dtype, shape and device have the same bits in each element."""

    def relative_errors(self, actual: Any, expected: Any) -> RelativeErrors:
        """Compare two tensors of one real float dtype, shape and device."""

    def is_finite(self, tensor: Any) -> bool:
        """Return whether a tensor of any dtype has no NaN and no Inf. This runs for every result."""

    def largest_value(self, tensor: Any) -> float:
        """Return the largest value of a float or complex tensor that has elements, or NaN if it has a NaN."""

    def non_finite_figures(self, tensor: Any) -> NonFiniteFigures:
        """Count the values of a float or complex tensor that are not finite."""


class CoarseSums(Protocol):
    """A framework that can say which of its built-in ops sum imprecisely.

    Unlike the others here, this method belongs to the object that finds the framework's built-in ops by their names.
    That object is registered beside the adapter, as a Python entry point such as `torch.builtins`.
    """

    def sums_coarsely_on_cpu(self, op: str) -> bool:
        """Return whether the framework's CPU kernel for the op rounds each partial sum of 16-bit inputs to 16 bits."""


class Concealing(Protocol):
    """A framework that can hide from the program the extra calls that `optrace watch` makes."""

    def hidden_from_program(self) -> AbstractContextManager[object]:
        """Return a context manager within which the program's hooks and caches see none of this thread's ops."""

    def random_state(self, devices: Sequence[str]) -> Any:
        """Return the state of the default random generators of the host and of these devices."""

    def has_random_state(self, state: Any, /) -> bool:
        """Return whether the generators still have a state that `random_state` returned."""

    def set_random_state(self, state: Any, /) -> None:
        """Give the generators a state that `random_state` returned."""

    def call_below_autograd(self, function: Function, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """Call `function`, the user's kernel, in place of a built-in op for which autograd has already been set up.

        The framework supplies the built-in op's backward pass. Return the kernel's result, and whether the kernel has a
        backward pass of its own, which goes unused.
        """
