"""PyTorch's built-in ops, which replay without a module of the user's.

Recognising such an op takes only its name. So PyTorch is imported only by the functions that need the op itself. A
`Record` is the content of a case. The names that are imported as `x as x` are further functions of this entry point.
"""

from collections.abc import Callable, Mapping
from types import ModuleType

from optrace.model.protocols import Array, Function, PortedOp, Record

from .devices.results import free_results as free_results
from .devices.results import unused_arguments as unused_arguments
from .namespaces import BUILTIN_NAMESPACES, COLLECTIVE_NAMESPACES, namespace_of
from .watching.coarse_sums import sums_coarsely_on_cpu as sums_coarsely_on_cpu


def owns(op: str) -> bool:
    """Return whether this is a built-in op. Its name has three parts: the namespace, the op and the overload."""
    return op.count(".") == 2 and namespace_of(op) in BUILTIN_NAMESPACES


def is_collective(op: str) -> bool:
    """Return whether the op's result also depends on the inputs of other ranks."""
    return namespace_of(op) in COLLECTIVE_NAMESPACES


def function(op: str) -> Function:
    """Return the function that runs a built-in op. Raises `Unsupported` for an op that a case may not run."""
    from . import aten

    return aten.function(op)


def port(record: Record, device: str | None) -> PortedOp:
    """Return what runs a built-in op on this device, or on the recorded one. Raises `Unsupported` if nothing can.

    The `PortedOp` has the function to call, and a note for the user if other ops stand in for one that the device
    lacks.
    """
    from . import aten

    return aten.port(record, device)


def defined_by(op: str, module: ModuleType) -> Function | None:
    """Return the function that runs a custom op, if this module of the user's registers or exports the op."""
    from . import aten

    return None if owns(op) else aten.defined_by(op, module)


def prepare(record: Record) -> Record:
    """Return the record of a built-in op, made ready for replay."""
    from . import aten

    return aten.prepare(record)


def promises_new_tensors(op: str) -> bool:
    """Return whether the op has a schema, and that schema lets no result share memory with an input."""
    from . import aten

    return aten.promises_new_tensors(op)


def custom_ops() -> Mapping[str, object]:
    """Return the ops of `torch.library.custom_op`. Defining one again silently replaces the first definition."""
    from torch._library.custom_ops import OPDEFS

    return dict(OPDEFS)


def nearest_equivalent(
    record: Record, inputs: Callable[[str], Array], actual: list[Array], expected: list[Array]
) -> list[Array]:
    """Return the kernel's results, changed towards the expected ones in ways that keep a right answer right.

    An example is flipping the signs of eigenvectors. `inputs` returns the values of an input, given its name.
    """
    from . import equivalents

    return equivalents.nearest(record, inputs, actual, expected) if owns(record.op) else actual
