"""The functions by which optrace describes, reads and rebuilds JAX's arrays.

The protocols in `optrace.model.protocols` fix their names. The names that are imported as `x as x` are more such
functions. JAX's arrays are immutable, and have no strides or aliasing that a program could see.

A `Tensor` is optrace's description of a JAX array, and an `Array` is a NumPy array. A *tracer* is the object without
values that replaces an array under `jax.jit`. A *mesh* is a grid of devices, and a *sharding* says how an array is
spread over a mesh. Raising `Unsupported` makes optrace skip an array or a call, with that reason.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src.array import ArrayImpl
from jax._src.lax.lax import _convert_element_type  # The public function cannot make a weak type.
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from optrace import Unsupported
from optrace.adapter_api import DTYPES, dtype_named, view_elements
from optrace.model.protocols import Array, DescriptionKey, Function, Sharding, Tensor

from .callbacks import forget_compiled_code as forget_compiled_code
from .callbacks import keep_calls_out_of_exports as keep_calls_out_of_exports
from .callbacks import send_when_run as send_when_run
from .callbacks import wait_for_sent_values as wait_for_sent_values
from .devices import (
    build_sharding,
    describe_sharding,
    device_name,
    find_device,
    mesh_from_json,
    mesh_to_json,
    platform_of,
)
from .gradients import differentiate as differentiate
from .reducing import computing_on as computing_on
from .settings import compute_dtype as compute_dtype
from .settings import restore as restore
from .settings import snapshot as snapshot
from .settings import state as state
from .widening import with_every_step_in_double as with_every_step_in_double


def recognises(cls: type) -> bool:
    """Return whether instances of this class are JAX's arrays or tracers."""
    return issubclass(cls, ArrayImpl | jax.core.Tracer)


def locate(array: Any) -> tuple[DescriptionKey, int]:
    """Return a hashable summary of the array, and 0 as its address. Getting the real address waits for the device."""
    if type(array) is ArrayImpl:
        # The abstract value has the dtype, the shape and the weak type. Each property of the array would fetch it anew.
        abstract = array.aval
        return (ArrayImpl, abstract.dtype, abstract.shape, abstract.weak_type, array.sharding, array._committed), 0
    return (type(array), array.dtype, array.shape, getattr(array, "weak_type", False)), 0


def describe(array: Any) -> Tensor:
    """Return the description of an array or a tracer, without reading its values."""
    has_static_shape = all(isinstance(size, int) for size in array.shape)
    if array.dtype.name not in DTYPES or not has_static_shape:
        return Tensor("uint8", framework="jax", unsupported=f"a {array.aval}")
    device, sharding = _placement_of(array)
    return Tensor(
        dtype=array.dtype.name,
        shape=array.shape,
        device=device,
        sharding=sharding,
        framework="jax",
        # A weak type, like a Python scalar's, adapts to the dtype of the other operand.
        traits=("weak_type",) if getattr(array, "weak_type", False) else (),
    )


def _placement_of(array: Any) -> tuple[str, Sharding | None]:
    """Return the name of the array's device, and its sharding. An array on a mesh gets the name of the platform.

    An array that the program has not committed to a device goes wherever JAX needs it. It is described as lying on the
    first device of its platform.
    """
    if type(array) is not ArrayImpl:
        return "cpu", None  # A tracer has no device.
    sharding = array.sharding
    if isinstance(sharding, NamedSharding):
        return platform_of(sharding.mesh), describe_sharding(sharding.mesh, sharding.spec)
    device = min(sharding.device_set, key=lambda device: device.id)
    return device_name(device if array.committed else find_device(device.platform)), None


def is_tracer(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def read(array: Any) -> Array:
    """Return the array's values on the host. Raises `Unsupported` if they cannot be read."""
    if is_tracer(array):
        raise Unsupported("a JAX tracer has no values")
    if array.is_deleted() or not array.is_fully_addressable:
        raise Unsupported("its buffer was donated, or lies with another process")
    return np.asarray(array)


def read_rows(array: Any, indices: Array) -> Array:
    """Return a host copy of these rows of the array's first dimension. They are gathered on the array's devices."""
    if is_tracer(array) or array.is_deleted() or not array.is_fully_addressable:
        return read(array)  # This raises, with the reason.
    sharding = array.sharding
    if len(sharding.device_set) == 1 and next(iter(sharding.device_set)).platform == "cpu":
        return read(array)[indices]  # On the CPU `read` makes no copy, whereas a gather must be compiled.
    # A mesh with explicit axes needs to be told how the gathered rows are spread.
    is_explicit = isinstance(sharding, NamedSharding) and describe_sharding(sharding.mesh).explicit_axes
    options = {"out_sharding": NamedSharding(sharding.mesh, PartitionSpec())} if is_explicit else {}
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        return np.asarray(array.at[indices].get(**options))


def upload(memory: Array, device: str, shared: bool) -> Array:
    """Return these bytes as the `storage` for `view`. They stay on the host, since `view` copies them to a device."""
    return memory


def view(storage: Any, description: Tensor, start: int) -> Any:
    """Return an array that fits the description, with a copy of the elements from byte `start` of `storage` on."""
    # `view_elements` gives a NumPy view of the bytes, with the described dtype, shape and strides.
    values = view_elements(np.asarray(storage), description, start)
    with jax.enable_x64(True):  # Without this, float64 would silently become float32.
        # `rows` is set for a huge array of which only some rows were recorded. Its memory is never written again, so it
        # needs no copy.
        array = jax.device_put(values if description.rows else values.copy(), _destination_of(description))
        if "weak_type" in description.traits:
            return _convert_element_type(array, array.dtype, weak_type=True)
        return array


def _destination_of(description: Tensor) -> Any:
    """Return the sharding or the device for an array, or None for JAX's default device.

    With None, the array is not committed to a device, so one call may combine it with arrays on other devices.
    """
    # A device with an index, such as "gpu:0", puts the whole array on that one device.
    if description.sharding and ":" not in description.device:
        return build_sharding(description.sharding, description.device, description.shape)
    device = find_device(description.device)
    return None if device == jax.devices()[0] else device


def sync(array: Any) -> None:
    """Wait until the array has been computed."""
    if type(array) is ArrayImpl and not array.is_deleted():
        array.block_until_ready()


def packer(cls: type) -> Callable[[Any], tuple[str, Any] | None] | None:
    """Return the function that turns an instance into a kind's name and plain data, or None for other classes.

    This is how values that are not arrays get recorded, such as random keys, dtypes, devices and meshes.
    """
    if cls.__name__ == "PRNGKeyArray":
        return lambda key: ("key", [str(jax.random.key_impl(key)), jax.random.key_data(key)])
    if cls is type(jax.numpy.float32):
        return lambda scalar_type: ("dtype", scalar_type.dtype.name)
    if issubclass(cls, jax.Device):
        return lambda device: ("device", device_name(device))
    if cls is Mesh:
        return lambda mesh: ("mesh", mesh_to_json(mesh))
    if cls is PartitionSpec:
        return lambda spec: ("spec", list(spec))
    if cls is NamedSharding:
        return lambda sharding: ("sharding", [sharding.mesh, sharding.spec])
    return None


def unpack(kind: str, tree: Any) -> Any:
    """Rebuild a value from what `packer`'s function returned: the name of its kind, and its plain data in `tree`."""
    match kind:
        case "key":
            generator_name, key_data = tree
            return jax.random.wrap_key_data(key_data, impl=generator_name)
        case "dtype":
            return getattr(jax.numpy, dtype_named(tree).name)
        case "device":
            return find_device(tree)
        case "mesh":
            return mesh_from_json(tree)
        case "spec":
            return PartitionSpec(*tree)
        case "sharding":
            return NamedSharding(*tree)
    raise Unsupported(f"JAX has no {kind}")


def vouches_for(value: Any) -> bool:
    """Return whether a class or a function is harmless, so that a recorded call may name it. None of JAX's may be."""
    return False


def compile(function: Function) -> Function:
    """Return the function under `jax.jit`.

    Only arrays are traced. All other arguments become constants of the compiled code, so the result must always be
    called with the same values for those.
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
