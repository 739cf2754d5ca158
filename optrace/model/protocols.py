"""The protocols that an adapter implements, and the types in their signatures. This module is public.

An adapter teaches optrace one framework. It is any object, usually a module, behind an entry point of the group
`optrace.adapters`. The entry point of the `Adapter` itself is named after the framework's top-level module, such as
`torch`. The protocols from `Lender` to `Compiler` are optional additions to that object. `Hook`, `Builtins`, `Kernels`,
`WorkerSetup`, `Launcher` and `Collectives` have entry points of their own, such as `torch.hook`, and load only when
they are needed. optrace itself provides the `Recorder`.

A case is one recorded call, and a `Record` is its content. A `Tensor` is the description of a framework's tensor, and
an `Array` is a NumPy array. docs/adapters.md explains how to ship an adapter, and `optrace.adapter_api` has helpers.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import Context
from types import FrameType, ModuleType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from optrace.model.elements import Array as Array
from optrace.model.op import Op as Op
from optrace.model.record import Record as Record
from optrace.model.record import Sharding as Sharding
from optrace.model.record import Tensor as Tensor

Function: TypeAlias = Callable[..., Any]
Fingerprint: TypeAlias = tuple[Any, ...]  # a hashable summary of a tensor without its values, which is quick to make

# How one result of an op may differ between devices. An "unused" result may be anything. With "precision", it may be
# float32 on one device and have the inputs' narrower dtype on another.
ResultFreedom: TypeAlias = Literal["unused", "precision"]

BACKWARD_MARK = "(backward)"  # A hook ends the layer's path with this, for a call that is part of a backward pass.


class Adapter(Protocol):
    """The functions that every adapter has: they describe, read and rebuild the framework's tensors."""

    def recognises(self, cls: type) -> bool:
        """Return whether instances of this class are the framework's tensors."""

    def locate(self, tensor: Any) -> tuple[Fingerprint, int]:
        """Return the tensor's fingerprint, and the address of its first element or 0. This runs on every call.

        The fingerprint starts with the tensor's class. Tensors with equal fingerprints must have equal descriptions.
        """

    def describe(self, tensor: Any) -> Tensor:
        """Return the tensor's description without reading its values.

        Its `offset` is the first element's address modulo the alignment of the framework's allocations.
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
    """A framework whose new tensors can be put into memory that optrace provides, so that `stress` can guard them."""

    def allocating_from(self, allocate: Callable[[int, str, int], Any]) -> AbstractContextManager[object]:
        """Return a context manager within which new tensors get their memory from `allocate(size, device, alignment)`.

        That returns a tensor of `size` bytes, or None if the framework is to allocate as usual.
        """


class InPlaceWriting(Protocol):
    """A framework whose tensors can take new values in place, so that a call can be repeated in the same buffers."""

    def overwrite(self, storage: Any, memory: Array, views: list[Any]) -> None:
        """Copy these bytes into `storage`, which `upload` returned. That changes the tensors in `views`."""


class StreamWaiting(Protocol):
    """A framework that can wait for less than `sync` does. Capture waits this way before it reads a call's values."""

    def wait_for_stream(self, tensor: Any) -> None:
        """Wait for the work, copies included, that this thread has queued on the tensor's device.

        Raises `RuntimeError` if the device has faulted.
        """


class MemoryOwnership(Protocol):
    """A framework in which a device's addresses may be handles, so that separate tensors seem to overlap."""

    def allocation_of(self, tensor: Any) -> int | None:
        """Return a number that stands for the tensor's block of memory, or None if the tensor borrows its memory.

        Two tensors that have different numbers share no memory.
        """


class HelperThreads(Protocol):
    """A framework that runs the program's code on threads of its own, as PyTorch does in a device's backward pass."""

    def waiting_context(self) -> Context | None:
        """Return the context variables of the thread for which this one works, or None if it works for no other.

        Raises `LookupError` if this thread works for another one, and the framework cannot tell which.
        """


class Stateful(Protocol):
    """A framework with settings that change results, such as autocast."""

    def snapshot(self) -> Hashable:
        """Return a value that changes whenever the result of `state` does. This runs on every call."""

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


class Tracing(Protocol):
    """A framework that runs a function once on stand-ins for its tensors, called tracers, as `jax.jit` does."""

    def is_tracer(self, tensor: Any) -> bool:
        """Return whether the tensor is a tracer. The real calls then run later, where optrace cannot see them."""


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
    """A framework that can compile an implementation, for `--compile`."""

    def compile(self, function: Function) -> Function:
        """Return a function that is compiled on its first call. That call must raise rather than run uncompiled."""


class Recorder(Protocol):
    """The object to which a hook hands the calls that it sees. optrace provides it."""

    def wants(self, op: Op) -> bool:
        """Return whether the user's settings select this op for recording.

        If they do not, and the op calls no other op, a hook may run it without `call`.
        """

    def call(
        self,
        op: Op,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType | None = None,
        module: str = "",
        params: Mapping[str, Any] | None = None,
    ) -> Any:
        """Return `function(*args, **kwargs)`, and record it as a call of `op` if the user's settings select it.

        `caller` is the frame of the user's code that made the call; only its `f_code` and `f_lineno` are read. `module`
        is the path of the model's layer that is running. `params` add to the op's defaults, for this call alone.
        """


class Hook(Protocol):
    """The entry point `<framework>.hook`, which sees a framework's ops without decorators."""

    def attach(self, recorder: Recorder, everywhere: bool) -> AbstractContextManager[object]:
        """Return a context manager within which this thread's calls go to the recorder.

        With `everywhere`, so do the calls of threads that start within it.
        """


class Builtins(Protocol):
    """The entry point `<framework>.builtins`, with the ops that replay without a module of the user's.

    `owns` is asked about every op, so this object should not import its framework until another function is called.
    """

    def owns(self, op: str) -> bool:
        """Return whether the op's name is that of one of the framework's built-in ops."""

    def function(self, op: str) -> Function:
        """Return the function that runs a built-in op. Raises `Unsupported` for an op that a case may not run."""

    def defined_by(self, op: str, module: ModuleType) -> Function | None:
        """Return the function that runs a custom op, if this module of the user's registers or exports the op."""

    def prepare(self, record: Record) -> Record:
        """Return the record with what the framework knows of the op added: above all, how to generate valid inputs."""


class CollectiveNames(Protocol):
    """An optional addition to `Builtins`, which lets `diff` follow a difference from one rank to another."""

    def is_collective(self, op: str) -> bool:
        """Return whether the op's result also depends on the inputs of other ranks."""


class OpSemantics(Protocol):
    """An optional addition to `Builtins`, which tells replay how correct kernels of an op may differ."""

    def promises_new_tensors(self, op: str) -> bool:
        """Return whether the op's schema says that no result shares memory with an input."""

    def custom_ops(self) -> Mapping[str, object]:
        """Return the definition of each op that users have registered, by its name."""

    def nearest_equivalent(
        self, record: Record, inputs: Callable[[str], Array], actual: list[Array], expected: list[Array]
    ) -> list[Array]:
        """Return the kernel's results, changed towards the expected ones in ways that keep a right answer right.

        An example is flipping the signs of eigenvectors. `inputs` returns the values of an input, given its name.
        """


class PortedOp(NamedTuple):
    """What runs a built-in op on some device."""

    function: Function
    note: str = ""  # what the user should know about a pass, such as that other ops stood in for this one


class PortableOps(Protocol):
    """An optional addition to `Builtins`, for a framework whose ops are not the same on all devices."""

    def port(self, record: Record, device: str | None) -> PortedOp:
        """Return what runs the op on this device, or on the recorded one. Raises `Unsupported` if nothing can."""

    def free_results(self, record: Record) -> Mapping[int, ResultFreedom]:
        """Return how each result that depends on the device may differ, by its position among the results."""

    def unused_arguments(self, record: Record) -> tuple[str, ...]:
        """Return the names of the arguments through which this op gets an earlier op's "unused" results."""


class Kernels(Protocol):
    """The entry point `<framework>.kernels`, for kernels that are launched rather than called."""

    def recognises(self, kernel: Any) -> bool:
        """Return whether the object is one of the framework's kernels."""

    def function_of(self, kernel: Any) -> Function:
        """Return the Python function that the kernel was made from, which has the kernel's name and parameters."""

    def record(self, kernel: Any, op: Op, recorder: Recorder) -> Any:
        """Return what `@optrace.op` makes of the kernel: a kernel whose launches go to the recorder."""

    def launcher(self, kernel: Any) -> Function:
        """Return a function that launches the kernel. It takes a case's arguments, and all its params by keyword."""


class KernelLanguage(Protocol):
    """An optional addition to `Kernels`, for kernels that take functions of their language as arguments."""

    def vouches_for(self, value: Any) -> bool:
        """Return whether this is a function of the framework's kernel language, which a case may refer to by name."""


class WorkerSetup(Protocol):
    """The entry point `<framework>.workers`. It loads in each worker of replay, so it must not import its framework."""

    def variables(self, records: Sequence[Record]) -> Mapping[str, str]:
        """Return the environment variables to set in a worker that is about to run these cases."""


class Launcher(Protocol):
    """The entry point `<framework>.launcher`, for a program that starts a job's ranks, such as torchrun.

    This entry point loads as soon as capture is on, so it must import neither its framework nor NumPy.
    """

    def job_name(self) -> str | None:
        """Return a name that all the ranks of this job share, or None if the launcher did not start this process."""

    def launcher_id(self) -> str:
        """Return a name for the launcher's process on this machine. It tells apart two launches with one job name."""

    def world_size(self) -> int:
        """Return how many ranks the job has, on all machines together."""

    def restart_count(self) -> int:
        """Return how often the launcher has restarted the job."""


class Store(Protocol):
    """Keys and values that all processes of a launcher share, on however many machines."""

    def set(self, key: str, value: bytes, /) -> None: ...

    def get(self, key: str, /) -> bytes:
        """Return the key's value, and wait for it if it is not set yet."""

    def add(self, key: str, amount: int, /) -> int:
        """Add to a counter that starts at 0, and return its new value."""

    def check(self, keys: list[str], /) -> bool:
        """Return whether all the keys are set, without waiting."""


class Seat(NamedTuple):
    """One rank's place in a process group, and how it finds the other ranks."""

    rank: int
    world_size: int
    meeting: str  # unique to the group: a file's path if `is_local`, and else a name in the launcher's store
    is_local: bool  # all ranks are on this machine, and must not listen on any network


class Collectives(Protocol):
    """The entry point `<framework>.collectives`, with process groups for cases that several ranks run together."""

    def launcher_store(self) -> Store:
        """Return the store of the launcher that started this process."""

    def select(self, device: str) -> None:
        """Make `device` this process's current device. Raises `Unsupported` if there is no such device."""

    def join(self, seat: Seat, device: str, backend: str | None) -> None:
        """Set up the default process group. Raises `ConnectionError` if that fails."""

    def barrier(self) -> None:
        """Wait for the other ranks. Raises `ConnectionError` if one of them is gone."""

    def waits_in(self, file: str) -> bool:
        """Return whether a rank that is stuck in this source file is only waiting for other ranks."""
