"""What an adapter provides. docs/adapters.md explains how to ship one.

An adapter is any object, usually a module, behind an entry point of the group `optrace.adapters`. The entry
point of the `Adapter` itself is named after the framework's top-level module, such as `torch`. `Lender`,
`Stateful`, `PlainValues` and `Compiler` are optional additions to it. The other protocols have entry points of their
own, such as `torch.hook`, and load only when they are needed.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from types import FrameType, ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

from optrace.model.elements import Array as Array
from optrace.model.op import Op as Op
from optrace.model.record import Record as Record
from optrace.model.record import Tensor as Tensor

Function: TypeAlias = Callable[..., Any]
Fingerprint: TypeAlias = tuple[Any, ...]  # hashable


class Adapter(Protocol):
    def recognises(self, cls: type) -> bool:
        """Whether instances of this class are the framework's tensors."""

    def locate(self, tensor: Any) -> tuple[Fingerprint, int]:
        """A fingerprint, and the address of the first element, or 0. This runs on every call.

        The fingerprint starts with the tensor's class. Tensors with equal fingerprints have equal descriptions.
        """

    def describe(self, tensor: Any) -> Tensor:
        """Without reading values. `offset` is the address modulo the alignment that allocations have."""

    def read(self, tensor: Any) -> Array:
        """The elements on the host, best without a copy. Raises `Unsupported` if they cannot be had."""

    def upload(self, memory: Array, device: str, shared: bool) -> Any:
        """A tensor of these bytes on the device. If `shared`, another framework views the same memory."""

    def view(self, storage: Any, tensor: Tensor, start: int) -> Any:
        """A tensor like `tensor`, whose first element is at byte `start` of the tensor `storage`."""

    def sync(self, tensor: Any) -> None:
        """Wait until the work that is queued on the tensor's device is done."""


class Lender(Protocol):
    """A shortcut past `read`, for a framework in which making an array is slow."""

    def borrow(self, tensor: Any, size: int) -> memoryview | None:
        """The `size` bytes of a row-major host tensor, if they are plainly there. The caller keeps the tensor alive."""


class Stateful(Protocol):
    """A framework with settings that change results, such as autocast."""

    def snapshot(self) -> Hashable:
        """Changes whenever `state` does. This runs on every call."""

    def state(self) -> dict[str, Any]:
        """The settings that differ from their defaults, as JSON."""

    def restore(self, state: Mapping[str, Any]) -> AbstractContextManager[object]: ...


class PlainValues(Protocol):
    """A framework whose ops take values other than tensors, such as dtypes and devices."""

    def packer(self, cls: type) -> Callable[[Any], tuple[str, Any] | None] | None:
        """A function from an instance to its kind and an argument tree, for a class of this framework."""

    def unpack(self, kind: str, tree: Any) -> Any:
        """The value again. `kind` and `tree` come from a case file, so trust neither."""

    def vouches_for(self, value: Any) -> bool:
        """Whether a case may refer to this class or function, though the user's module does not export it."""


class Compiler(Protocol):
    def compile(self, function: Function) -> Function:
        """The function, compiled on its first call. It raises where it would fall back to eager code."""


class Recorder(Protocol):
    """What a hook is handed."""

    def wants(self, op: Op) -> bool:
        """Whether the mode and the mask select it. If not, and it calls no other op, a hook may just run it."""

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
        """Return `function(*args, **kwargs)`, and record it if the mode, the mask and the stack say so.

        `module` is the place in the model. `params` add to the op's defaults, for this call alone.
        """


class Hook(Protocol):
    """`<framework>.hook`: sees a framework's ops without decorators."""

    def attach(self, recorder: Recorder, everywhere: bool) -> AbstractContextManager[object]:
        """Hand this thread's calls to the recorder; with `everywhere`, those of later threads too."""


class Builtins(Protocol):
    """`<framework>.builtins`: ops that replay without a module of the user's.

    `owns` is asked about every op, so this part should not import its framework until another function is called.
    """

    def owns(self, op: str) -> bool: ...

    def function(self, op: str) -> Function:
        """The op itself. Raises `Unsupported` for one that a case may not run."""

    def defined_by(self, op: str, module: ModuleType) -> Function | None:
        """A custom op, if this module of the user's registers or exports it."""

    def prepare(self, record: Record) -> Record:
        """The record with what the framework knows added: above all, how to generate valid inputs."""


class CollectiveNames(Protocol):
    """An optional addition to `Builtins`, which lets `diff` follow a difference from one rank to another."""

    def is_collective(self, op: str) -> bool:
        """Return whether the op's result also depends on the inputs of other ranks."""


class Kernels(Protocol):
    """`<framework>.kernels`: kernels that are launched rather than called."""

    def recognises(self, kernel: Any) -> bool: ...

    def function_of(self, kernel: Any) -> Function:
        """The Python function that it was made from, which has its name and parameters."""

    def record(self, kernel: Any, op: Op, recorder: Recorder) -> Any:
        """What `@optrace.op` returns for the kernel."""

    def launcher(self, kernel: Any) -> Function:
        """A function that launches it with a case's arguments."""


class Launcher(Protocol):
    """`<framework>.launcher`: a program that starts a job's ranks, such as torchrun.

    This part loads as soon as capture is on, so it must import neither its framework nor NumPy.
    """

    def job_name(self) -> str | None:
        """Return a name that all the ranks of this job share, or None if the launcher did not start this process."""

    def restart_count(self) -> int:
        """Return how often the launcher has restarted the job."""


class Store(Protocol):
    """Keys and values that all processes of a launcher share, on however many machines."""

    def set(self, key: str, value: bytes, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...

    def add(self, key: str, amount: int, /) -> int: ...

    def check(self, keys: list[str], /) -> bool:
        """Whether all of them are set. It does not wait."""


class Seat(NamedTuple):
    """One rank's place in a process group."""

    rank: int
    world_size: int
    meeting: str  # a file, if `is_local`; else a name in the launcher's store. No other group has the same.
    is_local: bool  # all ranks are on this machine, and must not listen on any network


class Collectives(Protocol):
    """`<framework>.collectives`: process groups, for cases that several ranks run together."""

    def launcher_store(self) -> Store:
        """The store of the launcher that started this process."""

    def select(self, device: str) -> None:
        """Make it this process's current device. Raises `Unsupported` if there is no such device."""

    def join(self, seat: Seat, device: str, backend: str | None) -> None:
        """Set up the default process group. Raises `ConnectionError` if that fails."""

    def barrier(self) -> None:
        """Wait for the other ranks. Raises `ConnectionError` if one of them is gone."""

    def waits_in(self, file: str) -> bool:
        """Whether a rank that is stuck in this source file is only waiting for others."""
