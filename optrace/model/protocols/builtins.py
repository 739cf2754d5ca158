"""The protocols through which optrace runs a framework's built-in ops, and knows what their results may be.

A framework implements them in a Python entry point, such as `torch.builtins`. A *case* is one recorded call, and a
`Record` is its content. To *replay* a case is to run its call again. An `Array` is a NumPy array.
"""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Literal, NamedTuple, Protocol, TypeAlias

from optrace.model.elements import Array
from optrace.model.protocols.tensors import Function
from optrace.model.record import Record

# How one result of an op may differ between devices. An "unused" result may be anything, since only the same device's
# backward op reads it, as with a workspace. With "precision", the result may be float32 on one device and have the
# inputs' narrower dtype on another.
ResultFreedom: TypeAlias = Literal["unused", "precision"]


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
    """An optional addition to `Builtins`, with facts about ops that replay needs in order to judge a kernel fairly."""

    def promises_new_tensors(self, op: str) -> bool:
        """Return whether the op's schema says that no result shares memory with an input."""

    def custom_ops(self) -> Mapping[str, object]:
        """Return, for each op that users have registered, any object that is replaced if the op is registered again.

        The keys are the ops' names. Replay compares these objects by identity, before and after it imports a user's
        module. So it notices if the kernel's module replaces the reference's op, which would compare the op with
        itself.
        """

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

    def device_dependent_results(self, record: Record) -> Mapping[int, ResultFreedom]:
        """Return how each result that depends on the device may differ. A key is a position among the results."""

    def unused_arguments(self, record: Record) -> tuple[str, ...]:
        """Return the names of the arguments through which this op gets an earlier op's "unused" results."""
