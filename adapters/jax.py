"""JAX arrays. They are immutable and have no strides or aliasing that a program could see."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src.array import ArrayImpl
from jax._src.lax.lax import _convert_element_type  # the public one cannot make a weak type

from optrace.model import elements
from optrace.model.dtypes import DTYPES, dtype_named
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.protocols import Fingerprint, Function
from optrace.model.record import Tensor


def recognises(cls: type) -> bool:
    return issubclass(cls, ArrayImpl | jax.core.Tracer)


def locate(array: Any) -> tuple[Fingerprint, int]:
    # Asking for the buffer's address would wait for the device.
    sharding = array.sharding if type(array) is ArrayImpl else None
    return (type(array), array.dtype, array.shape, getattr(array, "weak_type", False), sharding), 0


def describe(array: Any) -> Tensor:
    known = array.dtype.name in DTYPES and all(isinstance(size, int) for size in array.shape)
    if not known:
        return Tensor("uint8", framework="jax", unsupported=f"a {array.aval}")
    return Tensor(
        array.dtype.name,
        array.shape,
        device=_name(min(array.sharding.device_set, key=lambda d: d.id)) if type(array) is ArrayImpl else "cpu",
        framework="jax",
        traits=("weak_type",) if getattr(array, "weak_type", False) else (),
    )


def read(array: Any) -> Array:
    if isinstance(array, jax.core.Tracer):
        raise Unsupported("a JAX tracer has no values")
    if array.is_deleted() or not array.is_fully_addressable:
        raise Unsupported("its buffer was donated, or lies with another process")
    return np.asarray(array)


def upload(memory: Array, device: str, shared: bool) -> Array:
    """Memory stays on the host, since each view is a copy."""
    return memory


def view(storage: Any, tensor: Tensor, start: int) -> Any:
    values = elements.view_elements(np.asarray(storage), tensor, start)
    with jax.enable_x64(True):  # or float64 would silently become float32
        array = jax.device_put(values.copy(), _device(tensor.device))
        return _convert_element_type(array, array.dtype, weak_type=True) if "weak_type" in tensor.traits else array


def sync(array: Any) -> None:
    if type(array) is ArrayImpl and not array.is_deleted():
        array.block_until_ready()


def _name(device: Any) -> str:
    index = jax.devices(device.platform).index(device)
    return "cpu" if (device.platform, index) == ("cpu", 0) else f"{device.platform}:{index}"


def _device(name: str) -> Any:
    platform, _, index = name.partition(":")
    try:
        return jax.devices(platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        raise Unsupported(f"JAX has no device {name} here; choose one with --device") from error


def snapshot() -> Hashable:
    return jax.enable_x64.value, jax.default_matmul_precision.value


def state() -> dict[str, Any]:
    settings = {"double": jax.enable_x64.value, "matmul_precision": jax.default_matmul_precision.value}
    return {name: value for name, value in settings.items() if value}


@contextmanager
def restore(state: Mapping[str, Any]) -> Iterator[None]:
    with jax.enable_x64(bool(state.get("double"))), jax.default_matmul_precision(state.get("matmul_precision")):
        yield


def packer(cls: type) -> Callable[[Any], tuple[str, Any] | None] | None:
    if cls.__name__ == "PRNGKeyArray":
        return lambda key: ("key", [str(jax.random.key_impl(key)), jax.random.key_data(key)])
    if cls is type(jax.numpy.float32):
        return lambda scalar_type: ("dtype", scalar_type.dtype.name)
    return (lambda device: ("device", _name(device))) if issubclass(cls, jax.Device) else None


def unpack(kind: str, tree: Any) -> Any:
    match kind:
        case "key":
            return jax.random.wrap_key_data(tree[1], impl=tree[0])
        case "dtype":
            return getattr(jax.numpy, dtype_named(tree).name)
        case "device":
            return _device(tree)
    raise Unsupported(f"JAX has no {kind}")


def vouches_for(value: Any) -> bool:
    return False


def compile(function: Function) -> Function:
    """Arrays are traced. All other arguments are constants, so the result serves one case."""
    constants: list[Any] = []

    @partial(jax.jit, static_argnums=0)
    def traced(tree: Any, arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(constants)])
        return function(*args, **kwargs)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        constants[:], tree = jax.tree.flatten((args, kwargs))
        return traced(tree, {i: leaf for i, leaf in enumerate(constants) if isinstance(leaf, jax.Array)})

    return compiled
