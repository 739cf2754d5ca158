"""The ops that PyTorch brings itself. Telling them by name needs no PyTorch, so it is imported only to run one."""

from types import ModuleType

from optrace.model.protocols import Function, Record

# `torch_nn` has PyTorch's own ops that are written in Python.
_NAMESPACES = ("aten.", "torch_nn.")
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")


def owns(op: str) -> bool:
    """A dispatcher op's name has three parts: the namespace, the name and the overload."""
    return op.startswith(_NAMESPACES) and op.count(".") == 2


def is_collective(op: str) -> bool:
    return op.partition(".")[0] in COLLECTIVE_NAMESPACES


def function(op: str) -> Function:
    from . import aten

    return aten.function(op)


def defined_by(op: str, module: ModuleType) -> Function | None:
    from . import aten

    return None if owns(op) else aten.defined_by(op, module)


def prepare(record: Record) -> Record:
    from . import aten

    return aten.prepare(record)
