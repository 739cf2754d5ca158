"""Recording the subclasses of `torch.Tensor` that wrap one rank's data. A case has that data, as a plain tensor."""

from collections.abc import Callable
from typing import Any


def wrapper_packer(cls: type) -> Callable[[Any], tuple[str, Any]] | None:
    """Return a function that gives a wrapper's kind and the tensor inside it, or None for any other class.

    A wrapper is a `DTensor` or an `AsyncCollectiveTensor`. Its kind is the name under which a case has it.

    The classes are known by name, because importing them is slow.
    """
    if not str(cls.__module__).startswith("torch.distributed."):
        return None
    if cls.__name__ == "DTensor":
        return lambda tensor: ("dtensor", tensor._local_tensor)
    if cls.__name__ == "AsyncCollectiveTensor":  # A collective may still be filling it.
        return lambda tensor: ("awaited", tensor.trigger_wait())
    return None
