"""The operations with which optrace reduces an array on its devices, for `--stats`.

That option logs a few numbers for each result, such as its norm and a hash. `DeviceReducing` and `ArrayMath` in
`optrace.model.protocols` specify the operations. An `Array` is a NumPy array.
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
    """The operations on JAX's arrays. Each runs on the devices that its operands lie on."""

    piece_size = 1 << 22  # The temporary arrays of such a piece take about 100 MB.
    dtype_for_integer_sums = "float32"  # A TPU has no float64.

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def bits_of(self, floats: Any) -> Any:
        return jax.lax.bitcast_convert_type(floats, jnp.int32 if floats.itemsize == 4 else jnp.int64)

    def pad(self, vector: Any, before: int, after: int) -> Any:
        return jnp.pad(vector, (before, after))

    def dot(self, array: Any, vector: Any) -> Any:
        return (array * vector).sum(-1)  # A matrix product could run at a lower precision.

    def where(self, condition: Any, array: Any, otherwise: float) -> Any:
        return jnp.where(condition, array, otherwise)

    def count(self, flags: Any) -> Any:
        return flags.sum()

    def join(self, arrays: Sequence[Any]) -> Any:
        return jnp.hstack(arrays)

    def upload(self, array: Array) -> Any:
        return array  # JAX copies it to the devices of whichever array it is combined with.

    def download(self, arrays: Sequence[Any]) -> Array:
        return np.asarray(self.join(arrays))


_JAX_MATH = JaxMath()


@contextmanager
def computing_on(array: Any) -> Iterator[tuple[JaxMath, Any]]:
    """Give JAX's operations and the array's real values, and set aside the settings that could change the work."""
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
