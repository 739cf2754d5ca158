"""The namespaces of PyTorch's own ops. An op's name starts with its namespace, as in `aten.add.Tensor`.

This module does not import PyTorch.
"""

# The namespace of the built-in ops that are written in Python. They are registered only when their module is imported.
PYTHON_NAMESPACE = "torch_nn"

# The namespaces of the ops whose recorded calls optrace can replay without any code from the user.
BUILTIN_NAMESPACES = ("aten", PYTHON_NAMESPACE)

# The namespaces of the ops that exchange data between ranks.
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")


def namespace_of(op: str) -> str:
    return op.partition(".")[0]
