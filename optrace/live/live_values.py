"""Reading, copying and comparing the values of live tensors, which are a framework's own objects, in any framework.

An *adapter* has the functions that know one framework. Only some adapters have those that are tested for here.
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
    return hasattr(adapters.load(framework), "new_view")


def read_values(live: Any) -> Array:
    """Return the elements on the host, which may be no copy. Raises `Unsupported` if they cannot be read."""
    return adapter_for(live).read(live)


def copy_values(live: Any) -> Any:
    """Return a live tensor with the raw elements that this one has now. If possible it stays on the same device.

    Raises `Unsupported` if they cannot be read.
    """
    tensor = adapters.describe(live)
    adapter = adapters.load(tensor.framework)
    # These flags mean that the values are the conjugates or the negatives of what the memory holds. A framework's own
    # copy would apply them.
    is_lazy = "conj" in tensor.traits or "neg" in tensor.traits
    _, address = adapter.locate(live)  # It is 0 for a tensor without memory, for which `read` raises.
    if is_lazy or not address or not hasattr(adapter, "copy_of"):
        return np.array(adapter.read(live))
    copyable = cast("Copyable", adapter)
    return copyable.copy_of(copyable.new_view(live))


def have_same_values(first: Any, second: Any) -> bool:
    """Return whether two tensors have the same shape and bits. One that can no longer be read counts as the same.

    JAX deletes an input whose memory it reuses for a result, but another kernel need not do the same.
    """
    tensor, other = adapters.describe(first), adapters.describe(second)
    if (tensor.dtype, tensor.shape) != (other.dtype, other.shape):
        return False
    adapter = adapters.load(tensor.framework)
    try:
        if tensor.device == other.device != "cpu" and hasattr(adapter, "have_same_bits"):
            return cast("DeviceWatching", adapter).have_same_bits(first, second)
        raw = np.dtype(f"u{tensor.itemsize}") if tensor.itemsize <= 8 else np.dtype((np.void, tensor.itemsize))
        return bool((read_values(first).view(raw) == read_values(second).view(raw)).all())
    except Unsupported:
        return True


def wait_for_device(live: Any) -> None:
    """Wait for the work that this thread has queued on the tensor's device. Raises `RuntimeError` after a fault."""
    adapter = adapter_for(live)
    if hasattr(adapter, "wait_for_stream"):
        cast("StreamWaiting", adapter).wait_for_stream(live)
    else:
        adapter.sync(live)
