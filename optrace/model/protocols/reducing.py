"""Optional methods with which `--stats` sums up a tensor on its device, so that it need not be copied to the host.

`--stats` logs a few numbers, such as sums, for each result. The methods belong to a framework's adapter, which is the
object that teaches optrace that framework. An `Array` is a NumPy array. All other arrays here are the framework's, and
lie on one device.
"""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from optrace.model.elements import Array


class ArrayMath(Hashable, Protocol):
    """The operations on one device's arrays that frameworks spell differently.

    The arrays themselves must have Python's operators, slicing, `shape`, `T`, `reshape`, `min`, `max` and `sum`.
    """

    @property
    def piece_size(self) -> int:
        """How many values of a large tensor to work on at once."""

    @property
    def dtype_for_integer_sums(self) -> str:
        """The float dtype in which integers are added up: "float64", or "float32" if the device may lack that."""

    def cast(self, array: Any, dtype: str, /) -> Any:
        """Return the values as "float32", "float64" or "int64"."""

    def bits_of(self, floats: Any, /) -> Any:
        """Return the bits of the floats, as signed integers of the same size."""

    def pad(self, vector: Any, before: int, after: int, /) -> Any:
        """Return the vector with this many zeros before it and after it."""

    def dot(self, array: Any, vector: Any, /) -> Any:
        """Return `array @ vector` at the dtype's full precision, whatever the settings. Integers wrap around."""

    def where(self, condition: Any, array: Any, otherwise: float, /) -> Any:
        """Return the array, with `otherwise` wherever the condition is false."""

    def count(self, flags: Any, /) -> Any:
        """Return, as a scalar on the device, how many of the flags are true."""

    def join(self, arrays: Sequence[Any], /) -> Any:
        """Return one vector with the values of these vectors and scalars."""

    def upload(self, array: Array, /) -> Any:
        """Return a copy on the device."""

    def download(self, arrays: Sequence[Any], /) -> Array:
        """Return the values of these vectors and scalars as one vector on the host."""


class DeviceReducing(Protocol):
    """A framework that can compute on a device's tensors without the program noticing."""

    def computing_on(self, tensor: Any) -> AbstractContextManager[tuple[ArrayMath, Any]]:
        """Return a context manager that gives the operations for the tensor's device, and the tensor as real numbers.

        A complex tensor gets a last axis of size 2, for its two parts. The program's hooks and autograd must not see
        the work inside the `with` block. Raises `Unsupported` if the tensor cannot be read, or if the device cannot do
        that work.
        """
