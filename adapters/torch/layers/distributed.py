"""Recording the subclasses of `torch.Tensor` that wrap one rank's data. Only the plain tensor inside is recorded."""

from collections.abc import Callable
from typing import Any


def wrapper_packer(cls: type) -> Callable[[Any], tuple[str, Any]] | None:
    """Return the function that unwraps an instance of this class, or None if the class is not such a wrapper.

    That function returns a label for the kind of wrapper, which is recorded too, and the tensor inside. The wrappers
    are `DTensor` and `AsyncCollectiveTensor`. They are recognised by name, because importing them is slow.
    """
    if not str(cls.__module__).startswith("torch.distributed."):
        return None
    if cls.__name__ == "DTensor":
        return lambda tensor: ("dtensor", tensor._local_tensor)
    if cls.__name__ == "AsyncCollectiveTensor":  # A collective may still be filling it, so wait for that.
        return lambda tensor: ("awaited", tensor.trigger_wait())
    return None
