"""The adapter for JAX's arrays. They are immutable, and have no strides or aliasing that a program could see.

The functions are those of the protocols in `optrace.model.protocols`. A `Tensor` is optrace's description of a JAX
array, and an `Array` is a NumPy array. A tracer is the object without values that replaces an array under `jax.jit`.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src.array import ArrayImpl
from jax._src.lax.lax import _convert_element_type  # the public one cannot make a weak type

from optrace import Unsupported
from optrace.adapter_api import DTYPES, dtype_named, view_elements
from optrace.model.protocols import Array, Fingerprint, Function, Tensor


def recognises(cls: type) -> bool:
    """Return whether instances of this class are JAX's arrays or tracers."""
    return issubclass(cls, ArrayImpl | jax.core.Tracer)


def locate(array: Any) -> tuple[Fingerprint, int]:
    """Return a hashable summary of the array, and the address 0. Asking for the real one would wait for the device."""
    sharding = array.sharding if type(array) is ArrayImpl else None
    return (type(array), array.dtype, array.shape, getattr(array, "weak_type", False), sharding), 0


def describe(array: Any) -> Tensor:
    """Return the description of an array or a tracer, without reading its values."""
    has_static_shape = all(isinstance(size, int) for size in array.shape)
    if array.dtype.name not in DTYPES or not has_static_shape:
        return Tensor("uint8", framework="jax", unsupported=f"a {array.aval}")
    return Tensor(
        dtype=array.dtype.name,
        shape=array.shape,
        device=_first_device_name(array),
        framework="jax",
        traits=("weak_type",) if getattr(array, "weak_type", False) else (),
    )


def _first_device_name(array: Any) -> str:
    """Return the name of the first of the devices that hold the array. A tracer has no device, and gets "cpu"."""
    if type(array) is not ArrayImpl:
        return "cpu"
    return _device_name(min(array.sharding.device_set, key=lambda device: device.id))


def is_tracer(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def read(array: Any) -> Array:
    """Return the array's values on the host. Raises `Unsupported` if they cannot be read."""
    if is_tracer(array):
        raise Unsupported("a JAX tracer has no values")
    if array.is_deleted() or not array.is_fully_addressable:
        raise Unsupported("its buffer was donated, or lies with another process")
    return np.asarray(array)


def upload(memory: Array, device: str, shared: bool) -> Array:
    """Return the memory as it is, because `view` copies each array to its device."""
    return memory


def view(storage: Any, description: Tensor, start: int) -> Any:
    """Return an array that fits the description, with a copy of the elements from byte `start` of `storage` on."""
    values = view_elements(np.asarray(storage), description, start)
    with jax.enable_x64(True):  # or float64 would silently become float32
        array = jax.device_put(values.copy(), _find_device(description.device))
        if "weak_type" in description.traits:
            return _convert_element_type(array, array.dtype, weak_type=True)
        return array


def sync(array: Any) -> None:
    """Wait until the array has been computed."""
    if type(array) is ArrayImpl and not array.is_deleted():
        array.block_until_ready()


def _device_name(device: Any) -> str:
    index = jax.devices(device.platform).index(device)
    return "cpu" if (device.platform, index) == ("cpu", 0) else f"{device.platform}:{index}"


def _find_device(name: str) -> Any:
    platform, _, index = name.partition(":")
    try:
        return jax.devices(platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        raise Unsupported(f"JAX has no device {name} here; choose one with --device") from error


def snapshot() -> Hashable:
    """Return a value that changes whenever the result of `state` does."""
    return jax.enable_x64.value, jax.default_matmul_precision.value


def state() -> dict[str, Any]:
    """Return the settings that change results, if they differ from their defaults."""
    settings = {"double": jax.enable_x64.value, "matmul_precision": jax.default_matmul_precision.value}
    return {name: value for name, value in settings.items() if value}


@contextmanager
def restore(state: Mapping[str, Any]) -> Iterator[None]:
    """Apply recorded settings within the `with` block."""
    with jax.enable_x64(bool(state.get("double"))), jax.default_matmul_precision(state.get("matmul_precision")):
        yield


def packer(cls: type) -> Callable[[Any], tuple[str, Any] | None] | None:
    """Return the function that turns a random key, a dtype or a device into a kind's name and plain data."""
    if cls.__name__ == "PRNGKeyArray":
        return lambda key: ("key", [str(jax.random.key_impl(key)), jax.random.key_data(key)])
    if cls is type(jax.numpy.float32):
        return lambda scalar_type: ("dtype", scalar_type.dtype.name)
    if issubclass(cls, jax.Device):
        return lambda device: ("device", _device_name(device))
    return None


def unpack(kind: str, tree: Any) -> Any:
    """Rebuild a value from what `packer`'s function returned: the name of its kind, and its data in `tree`."""
    match kind:
        case "key":
            generator_name, key_data = tree
            return jax.random.wrap_key_data(key_data, impl=generator_name)
        case "dtype":
            return getattr(jax.numpy, dtype_named(tree).name)
        case "device":
            return _find_device(tree)
    raise Unsupported(f"JAX has no {kind}")


def vouches_for(value: Any) -> bool:
    """Return whether a case may refer to this class or function by name. None of JAX's is allowed."""
    return False


def compile(function: Function) -> Function:
    """Return the function under `jax.jit`.

    Only arrays are traced. All other arguments become constants of the compiled code, so it serves a single case.
    """
    leaves: list[Any] = []  # the flattened arguments of the current call

    @partial(jax.jit, static_argnums=0)
    def traced(structure: Any, tracers: dict[int, Any]) -> Any:
        traced_leaves = [tracers.get(position, leaf) for position, leaf in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(structure, traced_leaves)
        return function(*args, **kwargs)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        nonlocal leaves
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {position: leaf for position, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        return traced(structure, arrays)

    return compiled
