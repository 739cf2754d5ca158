"""The protocols through which optrace records and runs a framework's ops.

A framework implements them in Python entry points, such as `torch.hook`. A *hook* intercepts the framework's op calls.
A *case* is one recorded call, and a `Record` is its content. To *replay* a case is to run its call again. A case's
*params* are extra arguments, which go only to a kernel that has parameters with those names.

An `Op` has an op's name, its parameters, and hints such as which arguments it writes. An `Array` is a NumPy array.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from types import FrameType, ModuleType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from optrace.model.elements import Array
from optrace.model.op import Op
from optrace.model.protocols.tensors import Function
from optrace.model.record import Record

# How one result of an op may differ between devices. An "unused" result may be anything. With "precision", it may be
# float32 on one device and have the inputs' narrower dtype on another.
ResultFreedom: TypeAlias = Literal["unused", "precision"]


class Recorder(Protocol):
    """The object to which a hook hands the calls that it sees. optrace provides it."""

    def wants(self, op: Op) -> bool:
        """Return whether the user's settings select this op for recording.

        If they do not, and the op calls no other op, a hook may run the op directly, and not through `call`.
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
        is the path of the model's layer that is running, such as `layers.0.mlp`. `params` are added to the params of
        this call's case.
        """


class Hook(Protocol):
    """The entry point `<framework>.hook`, which sees a framework's ops without decorators."""

    def attach(self, recorder: Recorder, everywhere: bool) -> AbstractContextManager[object]:
        """Return a context manager within which this thread's calls go to the recorder.

        With `everywhere`, so do the calls of threads that start within it.
        """


class StepListener(Protocol):
    """The object that counts a program's steps, which are the turns of its main loop. optrace provides it."""

    optimiser_steps: int  # how often `note_optimiser_step` has been called

    @property
    def counts_steps_by_module_calls(self) -> bool:
        """Whether each call of the outermost module still counts as a step.

        That ends once an optimiser or the program's calls of `optrace.step()` mark the steps. From then on, the caller
        of `note_outermost_call` need not work out `has_parameters`.
        """

    def note_optimiser(self, key: Hashable) -> None:
        """Note that the program has an optimiser. `key` stands for the parameters that it updates."""

    def note_optimiser_step(self, key: Hashable) -> None:
        """Note that the optimiser with this key has made a step, or has skipped one."""

    def note_outermost_call(self, module: object, has_parameters: bool) -> None:
        """Note that a module, which is a model or a layer, is about to run, and that no other module has called it.

        `has_parameters` says that the module has weights, unlike an activation or a loss.
        """


class StepReporting(Protocol):
    """Optional methods of a `Hook`, with which optrace records only the steps and layers that the user chose.

    The user chooses them with `--steps` and `--modules`.
    """

    def report_steps(self, listener: StepListener) -> None:
        """Report optimisers and outermost modules to the listener while optrace records.

        This must also work if the hook is not attached.
        """

    def switch(self, is_on: bool) -> None:
        """Send this thread's ops to the attached hook if `is_on`. Otherwise let them bypass the hook."""

    def unhooked_threads(self) -> list[int]:
        """Return the ids of the running threads whose ops bypass the attached hook."""

    def running_module(self, caller: FrameType | None) -> str:
        """Return the path of the layer inside which this frame calls an `@optrace.op` function, or "" if none."""


class Builtins(Protocol):
    """The entry point `<framework>.builtins`, with the framework's built-in ops, which replay without user code.

    `owns` is asked about every op, so this object should not import its framework until another method is called.
    """

    def owns(self, op: str) -> bool:
        """Return whether the op's name is that of one of the framework's built-in ops."""

    def function(self, op: str) -> Function:
        """Return the function that runs a built-in op.

        A case may come from a stranger, so this raises `Unsupported` for an unsafe op, such as one that touches files.
        """

    def defined_by(self, op: str, module: ModuleType) -> Function | None:
        """Return the function that runs a custom op, if this module of the user's registers or exports the op."""

    def prepare(self, record: Record) -> Record:
        """Return the record, with added hints from the framework, above all on how to generate valid inputs."""


class CollectiveNames(Protocol):
    """An optional addition to `Builtins`, with which `optrace diff` follows a difference from process to process."""

    def is_collective(self, op: str) -> bool:
        """Return whether the op's result also depends on the inputs of other processes, as with an all-reduce."""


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
    """The function that runs a built-in op on some device."""

    function: Function
    note: str = ""  # shown to the user if the case passes; it may say that other ops were run in place of this one


class PortableOps(Protocol):
    """An optional addition to `Builtins`, for a framework whose ops are not the same on all devices."""

    def port(self, record: Record, device: str | None) -> PortedOp:
        """Return the function that runs the op on `device`, or on the recorded device if that is None.

        Raises `Unsupported` if the op cannot run there.
        """

    def free_results(self, record: Record) -> Mapping[int, ResultFreedom]:
        """Return how each result that depends on the device may differ. A key is a position among the results."""

    def unused_arguments(self, record: Record) -> tuple[str, ...]:
        """Return the names of the arguments through which this op gets an earlier op's "unused" results."""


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
