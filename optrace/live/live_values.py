"""Reading, copying and comparing the values of *live* tensors, which are a framework's own objects.

An *adapter* is a module with the functions for one framework. Some of those functions are optional, so `hasattr` tests
for them, and `cast` names the protocol that declares them.
"""

from typing import Any, cast

import numpy as np

from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.protocols import Adapter, Copyable, DeviceWatching, StreamWaiting
from optrace.runtime import adapters


def adapter_for(live: Any) -> Adapter:
    return adapters.load(adapters.describe(live).framework)


def allows_raw_access(framework: str | None) -> bool:
    """Return whether the framework's tensors on the host may be read and written through their addresses."""
    # Exactly those frameworks have adapters that can make a second tensor for the same memory.
    return hasattr(adapters.load(framework), "new_view")


def read_values(live: Any) -> Array:
    """Return the elements as a NumPy array, which may share the tensor's memory.

    Raises `Unsupported` if they cannot be read.
    """
    return adapter_for(live).read(live)


def copy_values(live: Any) -> Any:
    """Return a copy of the elements as they now are in memory. If possible, the copy is on the same device.

    Raises `Unsupported` if they cannot be read.
    """
    tensor = adapters.describe(live)
    adapter = adapters.load(tensor.framework)
    # These flags mean that the values are the conjugates or the negatives of what the memory holds. A framework's own
    # copy would conjugate or negate the elements.
    has_conj_or_neg_flag = "conj" in tensor.traits or "neg" in tensor.traits
    _, address = adapter.locate(live)  # The address is 0 for a tensor without memory. `read` raises for that.
    if has_conj_or_neg_flag or not address or not hasattr(adapter, "copy_of"):
        return np.array(adapter.read(live))
    copyable = cast("Copyable", adapter)
    return copyable.copy_of(copyable.new_view(live))


def have_same_values(first: Any, second: Any) -> bool:
    """Return whether two tensors have the same dtype, shape and bits, or one of them can no longer be read.

    JAX deletes an input whose memory it reuses for a result. Another kernel need not delete it, so that is no
    difference.
    """
    tensor, other = adapters.describe(first), adapters.describe(second)
    if (tensor.dtype, tensor.shape) != (other.dtype, other.shape):
        return False
    adapter = adapters.load(tensor.framework)
    try:
        if tensor.device == other.device != "cpu" and hasattr(adapter, "have_same_bits"):
            return cast("DeviceWatching", adapter).have_same_bits(first, second)
        bits_dtype = np.dtype(f"u{tensor.itemsize}") if tensor.itemsize <= 8 else np.dtype((np.void, tensor.itemsize))
        return bool((read_values(first).view(bits_dtype) == read_values(second).view(bits_dtype)).all())
    except Unsupported:
        return True


def wait_for_device(live: Any) -> None:
    """Wait for the work that this thread has queued on the tensor's device. Raises `RuntimeError` after a fault."""
    adapter = adapter_for(live)
    if hasattr(adapter, "wait_for_stream"):
        cast("StreamWaiting", adapter).wait_for_stream(live)
    else:
        adapter.sync(live)
