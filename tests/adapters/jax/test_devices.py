"""JAX on four host devices. Their number is fixed when JAX starts, so each program runs in a subprocess."""

import json
from pathlib import Path

import pytest

import optrace
from support import cli, python, rows, statuses, write

pytest.importorskip("jax")

FOUR_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}

PROGRAM = """
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P

import optrace

warnings.simplefilter("ignore", DeprecationWarning)
devices = jax.devices()
line = Mesh(np.array(devices), ("x",))
square = Mesh(np.array(devices[::-1]).reshape(2, 2), ("rows", "columns"))
explicit = Mesh(np.array(devices), ("x",), axis_types=(AxisType.Explicit,))

def spread(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))

@optrace.op
def last_shard(x):
    shard = max(x.addressable_shards, key=lambda shard: shard.device.id)
    return np.asarray(shard.data)

@optrace.op
def add(a, b):
    return a + b

@optrace.op
def total(x):
    return jax.shard_map(lambda part: jax.lax.{collective}(part, "x"), mesh=line, in_specs=P("x"), out_specs=P())(x)

@optrace.op
def total_on_the_current_mesh(x):
    return jax.shard_map(lambda part: jax.lax.psum(part, "x"), in_specs=P("x"), out_specs=P())(x)

@optrace.op
@jax.jit
def constrained(x):
    return jax.lax.with_sharding_constraint(x * 2, P("x"))

@optrace.op
def moved(x, sharding, mesh, spec):
    return jax.device_put(x, sharding) + jax.device_put(x, NamedSharding(mesh, spec))

@optrace.op
def mapped(x):
    return jax.pmap(lambda part: jax.lax.psum(part, "i"), axis_name="i")(x)

@optrace.op
def noise(keys, weak):
    return jax.vmap(lambda key: jax.random.normal(key, dtype=jnp.bfloat16))(keys) * weak

if __name__ == "__main__":
    vector, matrix = jnp.arange(8.0), jnp.arange(16.0).reshape(4, 4)
    last_shard(spread(matrix, square, "columns", "rows"))
    last_shard(spread(matrix, square, None, ("rows", "columns")))
    add(jax.device_put(vector, devices[1]), vector)
    with jax.default_device(devices[2]):
        add(jax.device_put(vector, devices[1]), jnp.ones(8))
    add(spread(vector, line, "x"), vector)
    total(spread(vector, line, "x"))
    total(vector)
    with jax.set_mesh(explicit):
        total_on_the_current_mesh(spread(vector, explicit, "x"))
    with line:
        constrained(vector)
    moved(vector, NamedSharding(line, P("x")), line, P(None))
    mapped(mapped(matrix))
    noise(spread(jax.random.split(jax.random.key(0), 4), line, "x"), spread(jnp.asarray(2.0), line))
"""


def program(name="model.py", collective="psum"):
    return write(name, PROGRAM.format(collective=collective))


def test_replay_restores_devices_shardings_and_meshes_without_being_told_the_number_of_devices():
    python(program(), GEN_CASE=2, **FOUR_DEVICES)
    verdicts = rows("replay", "--impl", "model.py", JAX_PLATFORMS="cpu")
    assert [row["status"] for row in verdicts] == ["pass"] * 13
    wrong = rows("replay", "--impl", program("wrong.py", "pmax"), status=1, JAX_PLATFORMS="cpu")
    assert [row["op"] for row in wrong if row["status"] != "pass"] == ["total", "total"]


SHARDED_SUM = """
import jax
import optrace

@optrace.op
def add(a, b):
    return a + b

if __name__ == "__main__":
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
    add(jax.device_put(jax.numpy.arange(8.0), sharding), 1)
"""


def test_a_sharded_case_runs_on_one_device_only_if_asked_and_in_any_framework():
    python(write("model.py", SHARDED_SUM), GEN_CASE=2, **FOUR_DEVICES)
    (case,) = optrace.load()
    assert json.loads(case.path.read_text())["tensors"]["a"]["sharding"]["mesh"] == [["x", 4]]
    two_devices = FOUR_DEVICES | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    (row,) = rows("replay", "--impl", "model.py", status=2, **two_devices)
    assert "needs 4 cpu devices, and JAX has 2 here; --device cpu:0" in row["reason"]
    cli("replay", "--impl", "model.py", "--device", "cpu:0", **two_devices)
    write("plain.py", "import optrace\n@optrace.implements('add', framework='numpy')\ndef add(a, b): return a + b")
    cli("replay", "--impl", "plain.py")


@pytest.mark.parametrize(("users_setting", "in_worker"), [(None, "false"), ("true", "true")])
def test_a_worker_does_not_preallocate_the_gpu_unless_the_user_asks(monkeypatch, users_setting, in_worker):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    if users_setting:
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", users_setting)
    python(write("model.py", SHARDED_SUM), GEN_CASE=2, **FOUR_DEVICES)
    spy = "import os\nopen('seen', 'w').write(os.environ.get('XLA_PYTHON_CLIENT_PREALLOCATE', 'unset'))\n"
    cli("replay", "--impl", write("kernel.py", spy + SHARDED_SUM), JAX_PLATFORMS="cpu")
    assert Path("seen").read_text() == in_worker


PRODUCTS = """
import jax
import optrace

@optrace.op
def product(a, b):
    return a @ b

if __name__ == "__main__":
    for seed in range(8):
        product(*jax.random.normal(jax.random.key(seed), (2, 256, 256)))
"""


@pytest.mark.gpu
def test_two_workers_share_a_gpu_and_its_products_agree_with_numpy():
    frugal = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if python("-c", "import jax; print(jax.default_backend())", **frugal).stdout.strip() != "gpu":
        pytest.skip("needs JAX on a GPU")
    python(write("model.py", PRODUCTS), GEN_CASE=2, **frugal)
    write("plain.py", "import optrace\n@optrace.implements('product', framework='numpy')\ndef f(a, b): return a @ b")
    assert statuses("--impl", "model.py", "--ref", "plain.py", "--jobs", 2) == ["pass"] * 8
