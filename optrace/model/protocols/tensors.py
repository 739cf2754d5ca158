"""The `Adapter`, which teaches optrace one framework's tensors, and the optional methods that an adapter may add.

Each protocol after `Adapter` is one group of optional methods. A case is one recorded call, and a `Record` is its
content. To replay a case is to run its call again. A `Tensor` is the description of a framework's tensor, and an
`Array` is a NumPy array.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from contextvars import Context
from typing import Any, Protocol, TypeAlias

from optrace.model.elements import Array
from optrace.model.record import Record, Tensor

Function: TypeAlias = Callable[..., Any]
DescriptionKey: TypeAlias = tuple[Any, ...]  # a hashable summary of a tensor without its values, which is quick to make


class Adapter(Protocol):
    """The functions that every adapter has: they describe, read and rebuild the framework's tensors."""

    def recognises(self, cls: type) -> bool:
        """Return whether instances of this class are the framework's tensors."""

    def locate(self, tensor: Any) -> tuple[DescriptionKey, int]:
        """Return the tensor's description key, and the address of its first element, or 0 if it has no address.

        The description key starts with the tensor's class. Tensors with equal description keys must have equal
        descriptions. This runs on every recorded call, so it must be quick.
        """

    def describe(self, tensor: Any) -> Tensor:
        """Return the tensor's description without reading its values.

        The description's `offset` is the first element's address modulo the alignment of the framework's allocations.
        """

    def read(self, tensor: Any) -> Array:
        """Return the elements on the host, if possible without a copy. Raises `Unsupported` if they cannot be read."""

    def upload(self, memory: Array, device: str, shared: bool) -> Any:
        """Return a tensor of these bytes on the device. If `shared`, another framework views the same memory."""

    def view(self, storage: Any, tensor: Tensor, start: int) -> Any:
        """Return a tensor that fits the description, and whose first element is at byte `start` of `storage`.

        `storage` is a contiguous tensor, such as one that `upload` returned.
        """

    def sync(self, tensor: Any) -> None:
        """Wait until the work that is queued on the tensor's device is done."""


class Lender(Protocol):
    """A quicker way to a tensor's bytes than `read`, for a framework in which making a NumPy array is slow."""

    def borrow(self, tensor: Any, size: int) -> memoryview | None:
        """Return a view of the `size` bytes of a row-major host tensor, or None to have `read` called instead.

        The caller keeps the tensor alive while it uses the view.
        """


class Accelerated(Protocol):
    """A framework whose kernels run on a current device, and allocate memory there."""

    def using_device(self, device: str) -> AbstractContextManager[object]:
        """Return a context manager within which this is the current device."""

    def started_devices(self) -> list[str]:
        """Return the devices, other than the CPU, that this process has begun to use. Asking must start none."""

    def filling_allocations(self, device: str, byte: int) -> AbstractContextManager[object]:
        """Return a context manager within which uninitialised tensors on this kind of device are filled with `byte`."""


class Allocations(Protocol):
    """A framework whose new tensors can be put into memory that optrace provides, to catch out-of-bounds accesses."""

    def allocating_from(self, allocate: Callable[[int, str, int], Any]) -> AbstractContextManager[object]:
        """Return a context manager within which new tensors get their memory from `allocate(size, device, alignment)`.

        `allocate` returns a tensor of `size` bytes, or None if the framework is to allocate as usual.
        """


class InPlaceWriting(Protocol):
    """A framework whose tensors can take new values in place, so that a call can be repeated in the same buffers."""

    def overwrite(self, storage: Any, memory: Array, views: list[Any]) -> None:
        """Copy the bytes of `memory` into `storage`, which `upload` returned.

        The tensors in `views` lie in `storage`. They are given so that the framework can mark them as changed.
        """


class StreamWaiting(Protocol):
    """A framework that can wait for one thread's work alone. optrace does so before it reads a call's values.

    `Adapter.sync` would wait for all the work on the device.
    """

    def wait_for_stream(self, tensor: Any) -> None:
        """Wait for the work, copies included, that this thread has queued on the tensor's device.

        Raises `RuntimeError` if the device has faulted.
        """


class MemoryOwnership(Protocol):
    """A framework that can tell which allocation a tensor lies in.

    On some devices an address is only a handle, so separate tensors may seem to overlap if judged by their addresses.
    """

    def allocation_of(self, tensor: Any) -> int | None:
        """Return a number that stands for the tensor's block of memory, or None if the tensor borrows its memory.

        Two tensors that have different numbers share no memory.
        """


class HelperThreads(Protocol):
    """A framework that runs the program's code on threads of its own, as PyTorch does in a device's backward pass."""

    def waiting_context(self) -> Context | None:
        """Return the context variables of the program's thread that has handed work to the current thread.

        Return None if the current thread is not such a helper. Raises `LookupError` if it is one, and the framework
        cannot tell which thread it works for.
        """


class Stateful(Protocol):
    """A framework with settings that change results, such as autocast."""

    def snapshot(self) -> Hashable:
        """Return a value that changes whenever the result of `state` does. It is asked for on every op call."""

    def state(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults, as JSON."""

    def restore(self, state: Mapping[str, Any]) -> AbstractContextManager[object]:
        """Return a context manager that applies settings which `state` returned, and undoes that at its end.

        A setting that `state` left out gets its default, whatever the caller has set.
        """


class ReducedPrecision(Protocol):
    """A framework that may compute a float32 op at a lower precision, such as TF32."""

    def compute_dtype(self, record: Record, device: str) -> str | None:
        """Return the lower precision that the recorded settings allow for this call on this device, if there is one.

        It is the name of a dtype, or `tfloat32`.
        """


class Autocasting(Protocol):
    """A framework with a setting under which it casts the float32 factors of matrix products to 16 bits."""

    def autocast_dtype(self, record: Record) -> str | None:
        """Return that 16-bit dtype, if the call was recorded under the setting."""


class Widening(Protocol):
    """A framework that can rewrite a function, so that it computes in double precision whatever floats it asks for."""

    def with_every_step_in_double(self, function: Function, traced_dtype_of: Callable[[Any], str]) -> Function:
        """Return a function that takes tensors in double precision, and makes the steps of `function` in it.

        To find the steps, trace `function`. `traced_dtype_of(tensor)` gives the dtype to trace each argument with.
        """


class Tracing(Protocol):
    """A framework that runs a function once on stand-ins for its tensors, called tracers, as `jax.jit` does."""

    def is_tracer(self, tensor: Any) -> bool:
        """Return whether the tensor is a tracer. A call on tracers computes nothing: compiled code does that later."""


class PlainValues(Protocol):
    """A framework whose ops take values other than tensors, such as dtypes and devices.

    Such a value is recorded as a kind, which is a name that the adapter chooses, and a tree. The tree is anything
    that optrace can record, such as strings, lists and tensors.
    """

    def packer(self, cls: type) -> Callable[[Any], tuple[str, Any] | None] | None:
        """Return a function that gives an instance's kind and tree, or None if the class is not the framework's.

        The function may itself return None, for an instance that it cannot pack.
        """

    def unpack(self, kind: str, tree: Any) -> Any:
        """Return the value that was packed as `kind` and `tree`. Both come from a case file, so trust neither."""

    def vouches_for(self, value: Any) -> bool:
        """Return whether this is a harmless class or function of the framework.

        A case may refer to such a value by name, even if the user's module does not export it.
        """


class LayerRunning(Protocol):
    """A framework whose models are made of layers, such as PyTorch's modules, which replay can run.

    The adapter's `PlainValues.packer` gives a layer the kind "module". Its tree is a dict of the layer's attributes,
    with its class under the key "class".
    """

    def forward_of(self, cls: type, is_random: bool) -> Function:
        """Return the function that runs a layer of this class.

        `is_random` says that the recorded call drew random numbers. If it did not, and the new call does, the function
        should raise `Unsupported`, because no particular result can be expected.
        """


class Differentiable(Protocol):
    """A framework that can send gradients back through a function, so that replay can judge a backward pass."""

    def differentiate(
        self, function: Callable[[Mapping[str, Any]], Mapping[str, Any]], inputs: Mapping[str, Any]
    ) -> tuple[Mapping[str, Any], Callable[[Mapping[str, Any]], Mapping[str, Any]]]:
        """Call `function` once, on the inputs or on stand-ins for them. All the mappings have tensors by name.

        Return those of its outputs from which a gradient can be sent back, and a function that does so. That function
        takes gradients for some of these outputs, and returns the gradient of each input that gets one, in the input's
        dtype. It raises `NotImplementedError` if the backward pass does not exist.
        """


class Compiler(Protocol):
    """A framework that can compile the function under test, which the user asks for with `--compile`."""

    def compile(self, function: Function) -> Function:
        """Return a function that is compiled on its first call. That call must raise rather than run uncompiled."""
