"""The op of the stored case beside this file. Running it recorded that case, with format 2."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import optrace


@optrace.op
def double(x):
    return x + x


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    sharding = NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec("x"))
    with optrace.capture(2):
        double(jax.device_put(jnp.arange(8.0), sharding))
