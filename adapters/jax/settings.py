"""Recording and restoring JAX's settings that change results: 64-bit mode, the precision of products, and the mesh.

A *mesh* is a grid of devices with named axes. A program makes one current with `jax.set_mesh`, or with `with mesh:`. A
`Record` describes one recorded call, and its `state` has each framework's settings during that call.
"""

import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
from jax._src import config, xla_bridge  # The public equivalents raise under `jax.jit`, or start the devices.

from optrace.model.protocols import Record

from .devices import mesh_from_json, mesh_to_json

_CONVOLUTION = re.compile(r"conv(?!ert|ex)", re.IGNORECASE)

# For each value of `jax.default_matmul_precision`, the dtype to which float32 operands may be rounded, on a GPU and on
# a TPU. With "high", a TPU multiplies three pairs of bfloat16 parts, which is no worse than tfloat32.
_OPERAND_DTYPES = {
    None: {"gpu": "tfloat32", "tpu": "bfloat16"},
    "default": {"gpu": "tfloat32", "tpu": "bfloat16"},
    "bfloat16": {"gpu": "tfloat32", "tpu": "bfloat16"},
    "high": {"gpu": "tfloat32", "tpu": "tfloat32"},
    "tensorfloat32": {"gpu": "tfloat32", "tpu": "tfloat32"},
}
# The setting's other values name an algorithm, which rounds alike on every platform. An algorithm that is not listed
# here keeps float32's precision.
_ALGORITHM_DTYPES = {
    "F16_F16_F16": "float16",
    "F16_F16_F32": "float16",
    "BF16_BF16_BF16": "bfloat16",
    "BF16_BF16_F32": "bfloat16",
    "BF16_BF16_F32_X3": "tfloat32",
    "TF32_TF32_F32": "tfloat32",
}
_PLATFORM_ALIASES = {"cuda": "gpu", "rocm": "gpu"}


def snapshot() -> Hashable:
    """Return a value that is quick to get, and that changes whenever the result of `state` does."""
    return (
        jax.enable_x64.value,
        jax.default_matmul_precision.value,
        config.device_context.value,
        config.mesh_context_manager.value,
    )


def state() -> dict[str, Any]:
    """Return the settings that change results, if they differ from their defaults."""
    settings: dict[str, Any] = {}
    if jax.enable_x64.value:
        settings["double"] = True
    if jax.default_matmul_precision.value:
        settings["matmul_precision"] = jax.default_matmul_precision.value
    if xla_bridge.backends_are_initialized() and jax.device_count() > 1:
        settings["device_count"] = jax.device_count()  # At replay, JAX gets this many host devices.
    mesh = config.device_context.value  # from `jax.set_mesh`
    if mesh is not None and not mesh.empty:
        settings["mesh"] = mesh_to_json(mesh)
    if entered_meshes := config.mesh_context_manager.value:  # from `with mesh:`
        settings["entered_mesh"] = mesh_to_json(entered_meshes[-1])
    return settings


@contextmanager
def restore(state: Mapping[str, Any]) -> Iterator[None]:
    """Apply recorded settings within the `with` block. If no mesh was recorded, the current one stays."""
    with ExitStack() as undo:
        undo.enter_context(jax.enable_x64(bool(state.get("double"))))
        undo.enter_context(jax.default_matmul_precision(state.get("matmul_precision")))
        if "mesh" in state:
            undo.enter_context(jax.set_mesh(mesh_from_json(state["mesh"])))
        if "entered_mesh" in state:
            undo.enter_context(mesh_from_json(state["entered_mesh"]))
        yield


def compute_dtype(record: Record, device: str) -> str | None:
    """Return the dtype to which this device may round the float32 operands of the call's matrix products.

    Return None if they keep their precision, or if the call has no such product. A call is assumed to have one if two
    of its inputs have two or more axes, or if its name suggests a convolution.
    """
    matrix_count = sum(len(tensor.shape) >= 2 for tensor in record.tensors.values())
    if matrix_count < 2 and not _CONVOLUTION.search(record.op):
        return None
    precision = record.state.get("jax", {}).get("matmul_precision")
    if precision in _ALGORITHM_DTYPES:
        return _ALGORITHM_DTYPES[precision]
    platform = device.partition(":")[0]
    return _OPERAND_DTYPES.get(precision, {}).get(_PLATFORM_ALIASES.get(platform, platform))
