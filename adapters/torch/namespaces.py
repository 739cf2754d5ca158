"""The namespaces of PyTorch's own ops. An op's name starts with its namespace, as in `aten.add.Tensor`.

This module does not import PyTorch.
"""

# PyTorch's own ops that are written in Python. It registers them only when their module is imported.
PYTHON_NAMESPACE = "torch_nn"

# The ops that a case may run without a module of the user's.
BUILTIN_NAMESPACES = ("aten", PYTHON_NAMESPACE)

# The ops that exchange data between ranks.
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")


def namespace_of(op: str) -> str:
    return op.partition(".")[0]
