"""The operations with which optrace summarises an array on its own devices, for the option `--stats`.

That option logs a few numbers for each result, such as its norm and a hash. An `Array` is a NumPy array.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import SingleDeviceSharding

from optrace import Unsupported
from optrace.model.protocols import Array


class JaxMath:
    """The array operations that each framework spells differently. Each runs on the devices of its operands."""

    # how many values to work on at once. The temporary arrays for that many take about 100 MB.
    piece_size = 1 << 22
    dtype_for_integer_sums = "float32"  # A TPU has no float64.

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def bits_of(self, floats: Any) -> Any:
        """Return the bits of the floats, as signed integers of the same size."""
        return jax.lax.bitcast_convert_type(floats, jnp.int32 if floats.itemsize == 4 else jnp.int64)

    def pad(self, vector: Any, before: int, after: int) -> Any:
        """Return the vector with this many zeros before it and after it."""
        return jnp.pad(vector, (before, after))

    def dot(self, array: Any, vector: Any) -> Any:
        return (array * vector).sum(-1)  # A matrix product could run at a lower precision.

    def where(self, condition: Any, array: Any, otherwise: float) -> Any:
        return jnp.where(condition, array, otherwise)

    def count(self, flags: Any) -> Any:
        return flags.sum()

    def join(self, arrays: Sequence[Any]) -> Any:
        """Return the scalars and vectors as one vector."""
        return jnp.hstack(arrays)

    def upload(self, array: Array) -> Any:
        """Return a NumPy array in a form that can be combined with the arrays on a device."""
        return array  # JAX copies it to the devices of whichever array it is combined with.

    def download(self, arrays: Sequence[Any]) -> Array:
        """Return the scalars and vectors as one NumPy vector on the host."""
        return np.asarray(self.join(arrays))


_JAX_MATH = JaxMath()


@contextmanager
def computing_on(array: Any) -> Iterator[tuple[JaxMath, Any]]:
    """Yield the operations, and the array's values on one device. A complex value becomes two real ones.

    Within the `with` block, the program's JAX settings that could change or forbid the computation are turned off.
    Raises `Unsupported` if the array cannot be read.
    """
    if array.is_deleted() or not array.is_fully_addressable:
        raise Unsupported("its buffer was donated, or lies with another process")
    with (
        jax.core.eval_context(),
        jax.enable_x64(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.set_mesh(None),
    ):
        # Slices of a sharded array may not divide among its devices, so it is gathered on one of them.
        values = jax.device_put(array, min(array.devices(), key=lambda device: device.id)).addressable_data(0)
        values = jax.make_array_from_single_device_arrays(values.shape, SingleDeviceSharding(values.device), [values])
        yield _JAX_MATH, jnp.stack([values.real, values.imag], -1) if jnp.iscomplexobj(values) else values
