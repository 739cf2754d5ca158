"""What optrace knows of PyTorch's built-in ops, whose recorded calls it can replay without any code from the user.

The protocol `Builtins` in `optrace.model.protocols` fixes the names of the functions. The names that are imported as `x
as x` are more such functions. Recognising an op takes only its name, so PyTorch is imported only by the functions that
need the op itself.

A `Record` describes one recorded call. Raising `Unsupported` makes optrace skip that call, with that reason.
"""

from collections.abc import Callable, Mapping
from types import ModuleType

from optrace.model.protocols import Array, Function, PortedOp, Record

from .devices.results import device_dependent_results as device_dependent_results
from .devices.results import unused_arguments as unused_arguments
from .namespaces import BUILTIN_NAMESPACES, COLLECTIVE_NAMESPACES, namespace_of
from .watching.coarse_sums import sums_coarsely_on_cpu as sums_coarsely_on_cpu


def owns(op: str) -> bool:
    """Return whether this is the name of a built-in op, such as `aten.add.Tensor`: a namespace, op and overload."""
    return op.count(".") == 2 and namespace_of(op) in BUILTIN_NAMESPACES


def is_collective(op: str) -> bool:
    """Return whether the op's result also depends on the inputs of other ranks."""
    return namespace_of(op) in COLLECTIVE_NAMESPACES


def function(op: str) -> Function:
    """Return the function that runs a built-in op. Raises `Unsupported` for an op that is unsafe to replay."""
    from . import aten

    return aten.function(op)


def port(record: Record, device: str | None) -> PortedOp:
    """Return a way to run a built-in op on this device, or on the recorded device if `device` is None.

    The `PortedOp` has the function to call. If the device lacks the op, so that other ops compute its result, it also
    has a note for the user. Raises `Unsupported` if there is no way.
    """
    from . import aten

    return aten.port(record, device)


def defined_by(op: str, module: ModuleType) -> Function | None:
    """Return the function that runs a custom op, if this module, which the user has named, registers or exports it."""
    from . import aten

    return None if owns(op) else aten.defined_by(op, module)


def prepare(record: Record) -> Record:
    """Return the record of a built-in op ready for replay, with rules for generating inputs that were not recorded."""
    from . import aten

    return aten.prepare(record)


def promises_new_tensors(op: str) -> bool:
    """Return whether the op has a schema, and that schema lets no result share memory with an input."""
    from . import aten

    return aten.promises_new_tensors(op)


def custom_ops() -> Mapping[str, object]:
    """Return the current definition of each op that was made with `torch.library.custom_op`, by its name.

    Defining such an op again silently replaces the first definition.
    """
    from torch._library.custom_ops import OPDEFS

    return dict(OPDEFS)


def nearest_equivalent(
    record: Record, inputs: Callable[[str], Array], actual: list[Array], expected: list[Array]
) -> list[Array]:
    """Return a kernel's results, `actual`, changed to the equally correct form that is nearest to `expected`.

    Some ops have several right answers. For example, the signs of eigenvectors may be flipped. `inputs` returns the
    values of an input, given its name.
    """
    from . import equivalents

    return equivalents.nearest(record, inputs, actual, expected) if owns(record.op) else actual
